"""Additive attention over the places of an image."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captionrl.features import Level
from captionrl.networks.first_order import refuse_second_derivative
from captionrl.networks.rows import ActiveCaptions
from captionrl.networks.stepwise import StepLinear


class Attended(NamedTuple):
    """A level made ready for attention, once per image."""

    level: Level
    keys: Tensor  # (B, K, A)


class AdditiveAttention(nn.Module):
    """softmax_k(w · tanh(W·v_k + U·h))."""

    def __init__(self, width: int, attention_width: int) -> None:
        super().__init__()
        self.key = nn.Linear(width, attention_width)
        self.query = StepLinear(width, attention_width, bias=False)
        self.score = nn.Parameter(torch.randn(attention_width) * attention_width**-0.5)

    def prepare(self, level: Level) -> Attended:
        return Attended(level, 2 * self.key(level.vectors))

    def weights(self, attended: Attended, rows: ActiveCaptions, hidden: Tensor) -> Tensor:  # (N, K)
        # tanh(x) = 2·sigmoid(2x) − 1, and the softmax cancels the constant.
        query, vector = 2 * self.query(hidden), 2 * self.score.to(attended.keys.dtype)
        scores: Tensor = _Scores.apply(attended.keys, rows.image, query, vector)
        if attended.level.mask is not None:
            scores = scores.masked_fill(~rows.of(attended.level.mask), -torch.inf)
        return scores.softmax(1)

    def forward(self, attended: Attended, rows: ActiveCaptions, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The context (N, H) and the weights (N, K)."""
        weights = self.weights(attended, rows, hidden)
        return weighted_sum(attended.level.vectors, rows, weights), weights


def weighted_sum(vectors: Tensor, rows: ActiveCaptions, weights: Tensor) -> Tensor:
    return rows.from_images(rows.to_images(weights, len(vectors)) @ vectors)


class _Scores(torch.autograd.Function):
    """vector · sigmoid(keys[image] + query). Making the (N, K, A) sigmoid again is as fast as keeping every step's."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, image: Tensor, query: Tensor, vector: Tensor) -> Tensor:
        ctx.save_for_backward(keys, image, query, vector)
        return _squashed(keys, image, query) @ vector

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        keys, image, query, vector = ctx.saved_tensors
        squashed = _squashed(keys, image, query)
        of_vector = (gradient[:, None] @ squashed).sum((0, 1))
        slopes = squashed.addcmul_(squashed, squashed, value=-1).mul_(gradient[..., None])
        return torch.zeros_like(keys).index_add_(0, image, slopes).mul_(vector), None, slopes.sum(1) * vector, of_vector


def _squashed(keys: Tensor, image: Tensor, query: Tensor) -> Tensor:
    return keys.index_select(0, image).add_(query[:, None]).sigmoid_()
