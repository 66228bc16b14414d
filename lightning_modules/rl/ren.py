"""REN as a credit part, trained by the exact gradient of its objective, which is the reward after the update.

To first order, a word's weight changes that reward by A·⟨u, ∇ log π(w)⟩, where u is the direction in which the reward
rises. The policy's recent movement gives u, from other batches. The inner product is then log π(w) now, less log π(w)
under a trailing average of the weights. docs/methods/ren.md compares this with the paper's Eq. 18.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from captionrl.networks.base import evaluating
from captionrl.networks.ren import RevaluationNetwork
from captionrl.policies import Distribution, Policy
from captionrl.runtime.ranks import sum_over_ranks
from lightning_modules.rl.credit_settings import RenSettings
from rewards.credit.base import Credit, CreditPart, spread_and_mean
from rewards.mix import Rewards
from rewards.rollout import Rollout


class RenCredit(CreditPart):
    def __init__(self, ren: RevaluationNetwork, settings: RenSettings, policy: Policy, sampling: Distribution) -> None:
        self.ren, self.settings, self.policy, self.sampling = ren.requires_grad_(True), settings, policy, sampling
        self.trailing = policy.frozen()

    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        mask = rollout.mask
        logits = self.ren(rollout.tokenizer.reader_ids(rollout.policy_tokens))  # μ, and 0 for padding
        raw = logits.sigmoid()
        weights = normalised(raw, mask)
        loss = ren_loss(weights, advantages * self._recent_change(rollout), mask)
        loss = loss + self.settings.shrinkage * logits.square().sum(-1).mean()
        spread, mean = spread_and_mean(raw.detach(), mask)
        return Credit(advantages * weights.detach(), {"ren": loss}, {"ren/weight": mean, "ren/spread": spread})

    @torch.no_grad()
    def _recent_change(self, rollout: Rollout) -> Tensor:
        """(B, S, T). Dropout is off, since its noise favoured the words that were drawn."""
        scored, now = (rollout.features, rollout.policy_tokens, self.sampling), rollout.log_probs
        has_dropout = self.policy.training
        with evaluating(self.policy, self.trailing):
            return (self.policy.score(*scored) if has_dropout or now is None else now) - self.trailing.score(*scored)

    def parameter_groups(self) -> Iterator[dict[str, Any]]:
        """Adam cancels a factor on the loss, so γ scales the rate."""
        yield {"params": list(self.ren.parameters()), "lr": self.settings.gamma * self.settings.lr}

    def kept_modules(self) -> Iterator[nn.Module]:
        yield self.trailing

    @torch.no_grad()
    def after_update(self, _: Any) -> dict[str, Tensor]:
        for average, weight in zip(self.trailing.parameters(), self.policy.parameters(), strict=True):
            if weight.requires_grad:
                average.lerp_(weight, 1 - self.settings.decay)
        return {}


def normalised(weights: Tensor, mask: Tensor) -> Tensor:
    """With a mean of 1 in each caption, and 0 for padding. Otherwise all would just grow, as a higher rate does."""
    weights = weights.clamp_min(1e-6) * mask
    return weights * mask.sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)


def ren_loss(weights: Tensor, gains: Tensor, mask: Tensor) -> Tensor:
    """−Σ_t (W_t − 1)·g_t, averaged over the captions: what the weights gain over even credit.

    The gains are scaled to a root mean square of 1, so that REN's pace does not depend on the policy's rate.
    """
    squares, tokens = sum_over_ranks(torch.stack([(gains * mask).square().sum(), mask.sum()]))
    return -((weights - 1) * gains * mask).sum(-1).mean() / (squares / tokens).sqrt().clamp_min(1e-8)
