"""The objective seam: from a rollout's advantages and log-probabilities to the policy's loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed, is_users, make_part, part_name
from captionrl.runtime.settings import require_range
from rewards.mix import Rewards
from rewards.rollout import Rollout


@dataclass
class Experience:
    """B is images, S samples per image and T the policy's tokens. Log-probabilities are 0 for padding."""

    rollout: Rollout
    rewards: Rewards
    advantages: Tensor  # (B, S, T), without a gradient
    log_probs: Tensor  # (B, S, T), of each sampled token under the current policy, with their gradient
    starting_log_probs: Callable[[], Tensor]  # the same under the model that the stage started from

    @property
    def old_log_probs(self) -> Tensor:
        """(B, S, T), under the policy that drew the samples. They differ from `log_probs` after its first update."""
        assert self.rollout.log_probs is not None
        return self.rollout.log_probs.detach()

    @property
    def mask(self) -> Tensor:
        """(B, S, T), false for padding."""
        return self.rollout.mask


def reinforce(experience: Experience) -> Tensor:
    return policy_loss(experience.log_probs, experience.advantages)


def policy_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """−Σ_t A_t·log π(w_t), averaged over the captions. No gradient goes to A."""
    return -(advantages.detach() * log_probs).sum(-1).mean()


@dataclass
class Ppo:
    """Schulman et al. 2017, on each token. With the group-normalised baseline, it is GRPO.

    Tokens are summed and not averaged, so the first update on a rollout is REINFORCE's.
    """

    clip: float = 0.2
    epochs: int = 2  # updates on each rollout

    def __post_init__(self) -> None:
        require_range(self, "clip", low=0)

    def __call__(self, experience: Experience) -> Tensor:
        ratios, advantages = (experience.log_probs - experience.old_log_probs).exp(), experience.advantages
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - self.clip, 1 + self.clip) * advantages)
        return -(gains * experience.mask).sum(-1).mean()


@dataclass
class Dpo:
    """Rafailov et al. 2023, on each image's best and worst sample. An image whose samples all tie adds nothing."""

    beta: float = 0.1  # more keeps the policy nearer to its start
    epochs: int = 1

    def __post_init__(self) -> None:
        require_range(self, "beta", low=1e-6)

    def __call__(self, experience: Experience) -> Tensor:
        log_ratios = (experience.log_probs - experience.starting_log_probs()).sum(-1)  # (B, S)
        best, worst = experience.rewards.total.max(1, keepdim=True), experience.rewards.total.min(1, keepdim=True)
        margins = log_ratios.gather(1, best.indices) - log_ratios.gather(1, worst.indices)
        return -(F.logsigmoid(self.beta * margins) * (best.values > worst.values)).mean()


DPO = "dpo"
OBJECTIVES: dict[str, Callable[..., Any]] = {"reinforce": reinforce, "ppo": Ppo, DPO: Dpo}


class Objective:
    """The stage's objective, with a check of what it returns."""

    def __init__(self, use: str, options: Mapping[str, Any]) -> None:
        self.use, self.function = use, make_part("objective", use, OBJECTIVES, options)
        self.epochs = getattr(self.function, "epochs", 1)  # updates on each rollout
        if not (isinstance(self.epochs, int) and self.epochs >= 1):
            raise UserError(f"objective.epochs must be a whole number from 1 up, not {self.epochs!r}.")

    def __call__(self, experience: Experience) -> Tensor:
        with blamed(f"The objective '{part_name(self.use)}'") if is_users(self.use) else nullcontext():
            loss = self.function(experience)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UserError(
                f"The objective '{part_name(self.use)}' must return a tensor of one number, "
                "computed from experience.log_probs."
            )
        return loss
