"""Replays a function's kernels from a CUDA graph. A decoder's are so small that launching them takes most of the time.

`torch.cuda.make_graphed_callables` hands out its own buffers as results and gradients, which the next call overwrites.
It also has to be called before DDP wraps the network, when the shapes are not yet known.
"""

import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

DEVICE = "cuda"
SWITCH = "CAPTIONRL_CUDA_GRAPHS"  # 1 in the environment turns them on
PLAIN_CALLS = 2  # before a capture, which takes as long as several calls
MOST_SIGNATURES = 16  # for each owner, since every graph keeps its own memory

_known: weakref.WeakKeyDictionary[Any, dict[Hashable, int | _Graph]] = weakref.WeakKeyDictionary()


def replayed[T](function: Callable[..., T], owner: Any, *arguments: Any) -> T:
    """`function(owner, *arguments)`, from a graph once it has been called a few times with these shapes and settings.

    The function must not wait for the device or change anything, and must return only tensors. Gradients go to the
    networks among its arguments. A network opts out with `is_capturable = False`. The graphs end with their `owner`.
    """
    if torch.compiler.is_compiling() or os.environ.get(SWITCH) != "1":
        return function(owner, *arguments)
    leaves, structure = tree_flatten((owner, *arguments))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    networks = [leaf for leaf in leaves if isinstance(leaf, nn.Module)]
    if not _can_capture(tensors, networks):
        return function(owner, *arguments)

    known, call = _known.setdefault(owner, {}), _Call(function, networks, structure)
    signature = function, structure, _modes(), *map(_describe, leaves)
    if signature not in known and len(known) == MOST_SIGNATURES:
        return function(owner, *arguments)
    graph = known.setdefault(signature, 0)
    if isinstance(graph, int):
        if graph < PLAIN_CALLS or not _has_spare_memory(tensors[0].device):
            known[signature] = graph + 1
            return function(owner, *arguments)
        graph = known[signature] = _Graph(call, leaves)
    if graph.awaits_backward():  # a replay would overwrite what that pass needs
        return function(owner, *arguments)
    result: T = graph.replay(tensors, list(call.trained_weights().values()))
    return result


def _can_capture(tensors: Sequence[Tensor], networks: Sequence[nn.Module]) -> bool:
    return (
        all(tensor.device.type == DEVICE and not tensor.requires_grad for tensor in tensors)
        and all(getattr(network, "is_capturable", True) for network in networks)
        and not torch.cuda.is_current_stream_capturing()
    )


def _has_spare_memory(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return free > total / 2


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled(DEVICE) and torch.get_autocast_dtype(DEVICE)
    return autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _describe(leaf: Any) -> Hashable:
    """All that a graph takes for granted about an argument."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    if isinstance(leaf, nn.Module):
        modes = [(part.training, isinstance(part, nn.Dropout) and part.p) for part in leaf.modules()]
        memory = [(tensor.data_ptr(), tensor.requires_grad) for tensor in (*leaf.parameters(), *leaf.buffers())]
        return *modes, *memory
    return repr(leaf)


class _Call(nn.Module):
    """The function as a module, so that `functional_call` can stand other tensors in for its networks' weights."""

    def __init__(self, function: Callable[..., Any], networks: Sequence[nn.Module], structure: TreeSpec) -> None:
        super().__init__()
        self.function, self.networks, self.structure = function, nn.ModuleList(networks), structure

    def forward(self, leaves: list[Any]) -> Any:
        return self.function(*tree_unflatten(leaves, self.structure))

    def trained_weights(self) -> dict[str, Tensor]:
        weights = self.named_parameters() if torch.is_grad_enabled() else ()
        return {name: weight for name, weight in weights if weight.requires_grad}


class _Turn:
    """One replay, which lives as long as a gradient can be asked of it."""

    has_run_backward = False


class _Graph:
    """The forward and the backward pass, and the tensors that they read and write."""

    def __init__(self, call: _Call, leaves: list[Any]) -> None:
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.latest_turn: Callable[[], _Turn | None] = lambda: None
        device, pool = self.inputs[0].device, torch.cuda.graph_pool_handle()
        stream = _capture_stream(device)
        # Other threads, such as the loader's, may go on using the device.
        options: dict[str, Any] = {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.random.fork_rng(
            [device], device_type=device.type
        ):  # libraries set themselves up on a stream's first use
            self._run(call, leaves, torch.cuda.stream(stream), torch.cuda.stream(stream))
        self._run(call, leaves, torch.cuda.graph(self.forward, **options), torch.cuda.graph(self.backward, **options))

    def _run(self, call: _Call, leaves: list[Any], around_forward: Any, around_backward: Any) -> None:
        # The same memory as the weights, without their autograd nodes, which DDP has tied to another stream.
        weights = {name: weight.detach().requires_grad_() for name, weight in call.trained_weights().items()}
        with _fresh_casts(), around_forward:
            outputs, self.structure = tree_flatten(torch.func.functional_call(call, weights, (leaves,)))
        self.outputs = [output.detach() for output in outputs]
        differentiable = {place: output for place, output in enumerate(outputs) if output.requires_grad}
        self.output_gradients = {place: torch.empty_like(output) for place, output in differentiable.items()}
        if differentiable:
            with _fresh_casts(), torch.autocast(DEVICE, enabled=False), around_backward:
                self.gradients = torch.autograd.grad(
                    list(differentiable.values()),
                    list(weights.values()),
                    list(self.output_gradients.values()),
                    retain_graph=True,  # so that a second backward pass still finds what the forward pass saved
                    allow_unused=True,
                )

    def awaits_backward(self) -> bool:
        turn = self.latest_turn()
        return turn is not None and not turn.has_run_backward

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
        for kept, given in zip(self.inputs, inputs, strict=True):
            kept.copy_(given)
        self.forward.replay()
        outputs = _Replayed.apply(self, *weights) if self.output_gradients else [kept.clone() for kept in self.outputs]
        return tree_unflatten(outputs, self.structure)


class _Replayed(torch.autograd.Function):
    """Joins a graph's outputs to the weights."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.graph, ctx.turn = graph, _Turn()
        graph.latest_turn = weakref.ref(ctx.turn)
        outputs = tuple(kept.clone() for kept in graph.outputs)
        ctx.mark_non_differentiable(*(out for place, out in enumerate(outputs) if place not in graph.output_gradients))
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        if graph.latest_turn() is not ctx.turn or torch.is_grad_enabled():
            raise RuntimeError(f"A CUDA graph gives only first derivatives of its latest call. Unset {SWITCH}.")
        for place, kept in graph.output_gradients.items():
            kept.copy_(output_gradients[place])
        graph.backward.replay()
        ctx.turn.has_run_backward = True
        return None, *(None if kept is None else kept.clone() for kept in graph.gradients)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _fresh_casts() -> Iterator[None]:
    """A cast that autocast had kept would be missing from the graph, which would then never see the weights change."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
