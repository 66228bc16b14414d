"""The objective seam: from a rollout's advantages and log-probabilities to the policy's loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed, is_users, make_part, part_name
from rewards.mix import Rewards
from rewards.rollout import Rollout


@dataclass
class Experience:
    """B is images, S samples per image and T the policy's tokens."""

    rollout: Rollout
    rewards: Rewards
    advantages: Tensor  # (B, S, T), without a gradient

    @property
    def log_probs(self) -> Tensor:
        """(B, S, T), of each sampled token under the current policy, with their gradient; 0 for padding."""
        assert self.rollout.log_probs is not None
        return self.rollout.log_probs

    @property
    def mask(self) -> Tensor:
        """(B, S, T), false for padding."""
        return self.rollout.mask


def reinforce(experience: Experience) -> Tensor:
    return policy_loss(experience.log_probs, experience.advantages)


def policy_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """−Σ_t A_t·log π(w_t), averaged over the captions. No gradient goes to A."""
    return -(advantages.detach() * log_probs).sum(-1).mean()


OBJECTIVES: dict[str, Callable[..., Tensor]] = {"reinforce": reinforce}


class Objective:
    """The stage's objective, with a check of what it returns."""

    def __init__(self, use: str, options: Mapping[str, Any]) -> None:
        self.use, self.function = use, make_part("objective", use, OBJECTIVES, options)

    def __call__(self, experience: Experience) -> Tensor:
        with blamed(f"The objective '{part_name(self.use)}'") if is_users(self.use) else nullcontext():
            loss = self.function(experience)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UserError(
                f"The objective '{part_name(self.use)}' must return a tensor of one number, "
                "computed from experience.log_probs."
            )
        return loss
