"""Layers that run once per word, but compute each weight's gradient in one matrix product over all the words.

Autograd would make a weight-sized gradient at every step and add them up, which is slow. Inside
`shared_weight_gradients`, a step's backward pass only records its input and its output's gradient. One autograd node
runs after all the steps and computes the weight's gradient from those records. Outside that context, these are plain
`nn.Linear` and `nn.Embedding`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captionrl.networks.first_order import refuse_second_derivative
from captionrl.runtime.products import compute_dtype, input_gradient, linear, pad_rows, padded_linear


class StepRecords:
    """Each step's input and the gradient of its output, in the backward pass that is running.

    A pass that fails, or that needs no gradient for this layer's weights, leaves records. The next pass drops them.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[Tensor, Tensor]] = []
        self.backward_pass = -1

    def add(self, inputs: Tensor, output_gradient: Tensor) -> None:
        refuse_second_derivative()
        current_pass = torch._C._current_graph_task_id()  # torch.utils.checkpoint tells passes apart in the same way
        if current_pass != self.backward_pass:
            self.steps, self.backward_pass = [], current_pass
        self.steps.append((inputs, output_gradient))

    def take(self) -> tuple[Tensor, Tensor]:
        inputs, output_gradients = zip(*self.steps, strict=True)
        self.steps = []
        return torch.cat(inputs), torch.cat(output_gradients)


class _Tape(NamedTuple):
    records: StepRecords
    link: Tensor  # an empty input of every step, so that autograd runs `_WeightGradients` after all of them
    weight: Tensor  # detached, and cast once for all steps
    bias: Tensor | None


class StepLinear(nn.Linear):
    """For (N, D) inputs."""

    tape: _Tape | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.tape is None:
            return (padded_linear if torch.is_grad_enabled() else linear)(inputs, self.weight, self.bias)
        return _LinearStep.apply(inputs.to(self.tape.weight.dtype), self.tape.link, self.tape)

    def open_tape(self) -> None:
        records = StepRecords()
        weight = self.weight.detach().to(compute_dtype(self.weight))
        bias = None if self.bias is None else self.bias.detach().to(weight.dtype)
        self.tape = _Tape(records, _WeightGradients.apply(self, records, self.weight, self.bias), weight, bias)

    def gradients(self, inputs: Tensor, output_gradients: Tensor) -> tuple[Tensor, Tensor | None]:
        return pad_rows(output_gradients).T @ pad_rows(inputs), None if self.bias is None else output_gradients.sum(0)


class StepEmbedding(nn.Embedding):
    """For (N,) word ids."""

    tape: _Tape | None = None

    def forward(self, words: Tensor) -> Tensor:
        if self.tape is None:
            return super().forward(words)
        return _EmbeddingStep.apply(words, self.tape.link, self.tape)

    def open_tape(self) -> None:
        records = StepRecords()
        self.tape = _Tape(records, _WeightGradients.apply(self, records, self.weight, None), self.weight.detach(), None)

    def gradients(self, words: Tensor, output_gradients: Tensor) -> tuple[Tensor, None]:
        return torch.zeros_like(self.weight).index_add_(0, words, output_gradients), None


@contextmanager
def shared_weight_gradients(network: nn.Module) -> Iterator[None]:
    is_needed = torch.is_grad_enabled() and not torch.compiler.is_compiling()  # the compiler cannot trace the records
    layers = [
        layer
        for layer in (network.modules() if is_needed else ())
        if isinstance(layer, StepLinear | StepEmbedding) and layer.weight.requires_grad
    ]
    try:
        for layer in layers:
            layer.open_tape()
        yield
    finally:
        for layer in layers:
            layer.tape = None


class _WeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Module, records: StepRecords, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.layer, ctx.records = layer, records
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.layer.gradients(*ctx.records.take())


class _LinearStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, link: Tensor, tape: _Tape) -> Tensor:
        ctx.records = tape.records
        ctx.save_for_backward(inputs, tape.weight)
        return linear(inputs, tape.weight, tape.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        inputs, weight = ctx.saved_tensors
        ctx.records.add(inputs.detach(), gradient)
        return input_gradient(gradient, weight) if ctx.needs_input_grad[0] else None, None, None


class _EmbeddingStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, words: Tensor, link: Tensor, tape: _Tape) -> Tensor:
        ctx.records = tape.records
        ctx.save_for_backward(words)
        return tape.weight.index_select(0, words)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.records.add(ctx.saved_tensors[0], gradient)
        return None, None, None
