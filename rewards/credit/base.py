"""The credit seam. Each token starts with its caption's advantage, and each part in turn may change that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from datamodules.batch import Batch
from rewards.mix import Rewards
from rewards.rollout import Rollout


class Rivals(Protocol):
    """The (B, 1) rewards of other captions for the same images. Each is decoded only when it is asked for."""

    def greedy(self) -> Tensor:
        """The current model's greedy caption."""

    def test_time(self) -> Tensor:
        """The current model's caption at test settings: with its beam and its lookahead."""

    def frozen(self) -> Tensor:
        """The greedy caption of the model that the stage started from."""


@dataclass
class Credit:
    advantages: Tensor  # (B, S, T)
    losses: dict[str, Tensor] = field(default_factory=dict)  # train the part's own weights, beside the policy's loss
    curves: dict[str, Tensor] = field(default_factory=dict)


class CreditPart:
    # The terms for which this part is the baseline, in place of the stage's.
    rewards_with_own_baseline: tuple[str, ...] = ()

    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        """`advantages` (B, S, T) are those of the parts before this one."""
        raise NotImplementedError

    def parameter_groups(self) -> Iterator[dict[str, Any]]:
        """What the stage's optimiser trains by this part's losses."""
        yield from ()

    def kept_modules(self) -> Iterator[nn.Module]:
        """Its other state, which moves to the device and is saved for a resume."""
        yield from ()

    def after_update(self, rivals_of: Callable[[Batch], Rivals]) -> dict[str, Tensor]:
        """For learning that needs the updated policy. Returns curves."""
        return {}


class CreditChain:
    """With no parts, this is even credit."""

    def __init__(self, parts: Sequence[CreditPart]) -> None:
        self.parts = parts
        self.rewards_with_own_baseline = [name for part in parts for name in part.rewards_with_own_baseline]

    def __call__(self, rollout: Rollout, rewards: Rewards, caption_advantages: Tensor) -> Credit:
        credit = Credit(caption_advantages[..., None].expand_as(rollout.policy_tokens))
        credit.curves["rl/advantage"] = caption_advantages.mean()
        for part in self.parts:
            changed = part(rollout, rewards, credit.advantages)
            credit = Credit(changed.advantages, credit.losses | changed.losses, credit.curves | changed.curves)
        return credit


def mean_over_tokens(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over each caption's tokens, and then over the captions."""
    return ((values * mask).sum(-1) / mask.sum(-1)).mean()


def spread_and_mean(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean over all tokens."""
    mean = (values * mask).sum() / mask.sum()
    return (((values - mean) * mask).square().sum() / mask.sum()).sqrt(), mean
