"""Word-level credit (Wu et al. Eq. 16 and 18): REN spreads any sentence reward unevenly over a caption's words."""

from typing import NamedTuple

import torch
from torch import Tensor

from captionrl.networks.ren import RevaluationNetwork

SIGMA = 0.5  # Eq. 18 needs a distribution over weights, which the paper does not give


class Credit(NamedTuple):
    draws: Tensor  # z ~ N(μ, σ²), (B, S, T)
    weights: Tensor  # W = sigmoid(z)
    means: Tensor  # μ


@torch.no_grad()
def draw_credit(ren: RevaluationNetwork, tokens: Tensor) -> Credit:
    means = ren(tokens)
    draws = means + SIGMA * torch.randn_like(means)
    return Credit(draws, draws.sigmoid(), means)


def word_advantages(advantage: Tensor, reward: Tensor, weights: Tensor, printed: bool = False) -> Tensor:
    """(R − b)·(1 + W_t). The printed R·W_t + R − b also rewards samples that are worse than the baseline."""
    return reward[..., None] * weights + advantage if printed else advantage * (1 + weights)


def draw_log_density(draws: Tensor, means: Tensor) -> Tensor:
    """log N(z; μ, σ²)."""
    return torch.distributions.Normal(means, SIGMA, validate_args=False).log_prob(draws)
