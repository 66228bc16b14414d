"""From a decoder's output to words. With a vocabulary of thousands, most of a step's time is spent here."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from captionrl.networks.first_order import refuse_second_derivative
from captionrl.policies import Distribution
from captionrl.runtime.products import compute_dtype, linear, pad_rows, padded_linear
from captionrl.text.special import BOS, PAD, UNK

ALIGNMENT = 16  # a product into rows that start on cache lines is a third faster
LOGITS_AT_ONCE = 2**24  # rows × vocabulary


class WordHead(nn.Linear):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__(width, vocabulary)
        ban = torch.zeros(vocabulary)
        ban[[PAD, BOS, UNK]] = -torch.inf
        self.ban = nn.Buffer(ban, persistent=False)

    @torch.no_grad()
    def start_at(self, counts: Tensor) -> None:
        """Begin at the words' frequencies, which a bias would take thousands of Adam's steps to reach."""
        self.bias.copy_(((counts + 1) / (counts + 1).sum()).log())

    @torch.no_grad()
    def logits(self, outputs: Tensor, ban: bool = True) -> Tensor:
        """(N, V), in full precision. `ban` rules out the tokens that are never generated."""
        return linear(outputs, self.weight, self.bias + self.ban if ban else self.bias).to(self.weight.dtype)

    def buffer(self, rows: int) -> Tensor:
        """Room for that many rows of `probabilities`. Not in fp16, whose range is too short for rare words."""
        if compute_dtype(self.weight) == torch.bfloat16:
            return self.weight.new_empty(rows, self.out_features, dtype=torch.bfloat16)
        return self.weight.new_empty(rows, self.out_features + -self.out_features % ALIGNMENT)

    @torch.no_grad()
    def probabilities(self, outputs: Tensor, buffer: Tensor, ban: bool = True, temperature: float = 1.0) -> Tensor:
        """The (N, V) softmax of `logits`, made in `buffer`."""
        bias, real = self.bias + self.ban if ban else self.bias, buffer[:, : self.out_features]
        if temperature != 1:
            outputs, bias = outputs / temperature, bias / temperature
        if buffer.dtype == torch.bfloat16:
            return torch.softmax(padded_linear(outputs, self.weight, bias), 1, out=buffer)
        linear(outputs, self.weight, bias, real)
        buffer[:, self.out_features :] = -torch.inf
        torch.softmax(buffer, 1, out=buffer)
        return real

    def log_prob(self, outputs: Tensor, words: Tensor, probabilities: Tensor, temperature: float = 1.0) -> Tensor:
        """log p(word) with its gradient, from the (N, V) softmax that the caller already has. That is overwritten."""
        if temperature != 1:  # the same logits, written so that autograd divides the gradients too
            return _LogProb.apply(outputs / temperature, self.weight, self.bias / temperature, words, probabilities)
        return _LogProb.apply(outputs, self.weight, self.bias, words, probabilities)

    def recomputed_log_prob(
        self, outputs: Tensor, words: Tensor, distribution: Distribution, ban: bool = True
    ) -> Tensor:
        """log p(word) with its gradient. It keeps no softmax: on a GPU, memory is dearer than a second product."""

        def of_part(outputs: Tensor, words: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            logits = F.linear(outputs, weight, bias).to(bias.dtype)
            return distribution.log_probs(logits, words).gather(1, words[:, None])[:, 0]

        # Cast here, since autocast may have kept a cast that sampling made without a gradient.
        weights = self.weight.to(compute_dtype(self.weight)), self.bias + (self.ban if ban else 0)
        rows = max(1, LOGITS_AT_ONCE // self.out_features)
        parts = zip(outputs.split(rows), words.split(rows), strict=True)
        return torch.cat(
            [checkpoint(of_part, *part, *weights, use_reentrant=False, preserve_rng_state=False) for part in parts]
        )

    def margin_over_mean(self, outputs: Tensor, words: Tensor) -> Tensor:
        """log p(word) − mean_v log p(v), which label smoothing needs, without a second (N, V) tensor."""
        weight, bias = self.weight.index_select(0, words) - self.weight.mean(0), self.bias[words] - self.bias.mean()
        return (outputs * weight).sum(1) + bias


class _LogProb(torch.autograd.Function):
    """d log p(word) / d logits = onehot − p. The incoming gradient scales the narrow side of each product."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weight: Tensor, bias: Tensor, words: Tensor, probs: Tensor) -> Tensor:
        chosen = probs.gather(1, words[:, None])
        ctx.dtype = compute_dtype(weight)
        ctx.save_for_backward(outputs, weight, probs.scatter_(1, words[:, None], chosen - 1))
        return chosen[:, 0].to(weight.dtype).clamp_min(torch.finfo(probs.dtype).tiny).log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        outputs, weight, residual = (tensor.to(ctx.dtype) for tensor in ctx.saved_tensors)
        scale, residual = -gradient.to(ctx.dtype)[:, None], pad_rows(residual)
        return (
            (residual @ weight)[: len(scale)] * scale,
            residual.T @ pad_rows(outputs * scale),
            (pad_rows(scale).T @ residual)[0],
            None,
            None,
        )
