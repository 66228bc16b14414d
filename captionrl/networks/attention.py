"""Additive attention over the regions of an image."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captionrl.features import Level
from captionrl.networks.first_order import refuse_second_derivative
from captionrl.networks.rows import ActiveCaptions
from captionrl.networks.stepwise import StepLinear


class Attended(NamedTuple):
    """One level of image features with its attention keys, which are computed once per image."""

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
        # Sigmoid is faster than tanh on a CPU, and tanh(x) = 2·sigmoid(2x) − 1. So the keys, the query and the score
        # vector are all doubled, and the softmax cancels the −1.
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
    """The attention scores, vector · sigmoid(keys[image] + query).

    The backward pass recomputes the (N, K, A) sigmoid. That saves memory, and is as fast as storing it for every step.
    """

    @staticmethod
    def forward(ctx: Any, keys: Tensor, image: Tensor, query: Tensor, vector: Tensor) -> Tensor:
        ctx.save_for_backward(keys, image, query, vector)
        return _activations(keys, image, query) @ vector

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        keys, image, query, vector = ctx.saved_tensors
        activations = _activations(keys, image, query)
        vector_gradient = (gradient[:, None] @ activations).sum((0, 1))
        # The derivative of a sigmoid s is s − s².
        slopes = activations.addcmul_(activations, activations, value=-1).mul_(gradient[..., None])
        keys_gradient = torch.zeros_like(keys).index_add_(0, image, slopes).mul_(vector)
        query_gradient = slopes.sum(1) * vector
        return keys_gradient, None, query_gradient, vector_gradient


def _activations(keys: Tensor, image: Tensor, query: Tensor) -> Tensor:
    return keys.index_select(0, image).add_(query[:, None]).sigmoid_()
