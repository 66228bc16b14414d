"""REN as its paper trains it (Wu et al. Eq. 16 and 18): it draws each word's weight, and learns from the update's gain.

Where it departs from the paper (docs/methods/ren.md gives the reasons in full):
- Eq. 16 would reward samples that are worse than the baseline, so a word gets (R − b)·(1 + W_t).
- Eq. 18 needs a distribution of the weights, which the paper does not give: W = sigmoid(z), z ~ N(μ, σ²).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from captionrl.networks.ren import RevaluationNetwork
from captionrl.runtime.ranks import sum_over_ranks
from datamodules.batch import Batch
from lightning_modules.rl.credit_settings import RenSettings
from lightning_modules.rl.objectives import policy_loss
from rewards.credit.base import Credit, CreditPart, Rivals, spread_and_mean
from rewards.mix import Rewards
from rewards.rollout import Rollout

SIGMA = 0.5


class Eq18RenCredit(CreditPart):
    """REN is frozen outside `after_update`, so Lightning and DDP see one optimiser and no unused parameters."""

    def __init__(self, ren: RevaluationNetwork, settings: RenSettings) -> None:
        self.ren, self.settings = ren.requires_grad_(False), settings
        self.pending: list[tuple[Rollout, Tensor]] = []  # each with its draws of z; several when gradients accumulate

    @torch.no_grad()
    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        means = self._means(rollout)
        draws = means + SIGMA * torch.randn_like(means)
        self.pending.append((rollout, draws))
        spread, mean = spread_and_mean(means.sigmoid(), rollout.mask)  # without the noise of the draw
        weighted = word_advantages(advantages, rewards.total, draws.sigmoid(), self.settings.printed)
        return Credit(weighted, curves={"ren/weight": mean, "ren/spread": spread})

    def _means(self, rollout: Rollout) -> Tensor:
        return self.ren(rollout.tokenizer.reader_ids(rollout.policy_tokens))

    def after_update(self, rivals_of: Callable[[Batch], Rivals]) -> dict[str, Tensor]:
        """One SGD step on the weights that were drawn since the last one."""
        pending, self.pending = self.pending, []
        all_rivals = [rivals_of(rollout.batch) for rollout, _ in pending]
        gains = [rivals.greedy() - rivals.frozen() for rivals in all_rivals]  # R⁺ − b: updated against frozen policy
        parameters = list(self.ren.requires_grad_(True).parameters())
        with torch.enable_grad(), torch.autocast(parameters[0].device.type, enabled=False):
            losses = [
                ren_loss(self._means(rollout), draws, rollout.mask, gain, self.settings.gamma)
                for (rollout, draws), gain in zip(pending, gains, strict=True)
            ]
            loss = torch.stack(losses).mean()
            batch = pending[0][0].batch
            gradients = torch.autograd.grad(loss * len(batch) / batch.global_size, parameters)
        self.ren.requires_grad_(False)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(sum_over_ranks(gradient), alpha=self.settings.lr)
        return {"loss/ren": loss.detach(), "ren/gain": torch.cat(gains).mean()}


def word_advantages(advantages: Tensor, reward: Tensor, weights: Tensor, printed: bool = False) -> Tensor:
    """(R − b)·(1 + W_t), or Eq. 16 as printed: R·W_t + R − b."""
    return reward[..., None] * weights + advantages if printed else advantages * (1 + weights)


def ren_loss(means: Tensor, draws: Tensor, mask: Tensor, gain: Tensor, gamma: float) -> Tensor:
    """Eq. 18: −γ·(R⁺ − b)·Σ_t log N(z_t; μ_t, σ²), where `gain` is R⁺ − b, as (B, 1)."""
    normal = torch.distributions.Normal(means, torch.full_like(means, SIGMA), validate_args=False)
    log_densities = normal.log_prob(draws)
    return policy_loss(log_densities * mask, gamma * gain[..., None])
