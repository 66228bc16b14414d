"""The baseline seam: from (B, S) rewards to (B, S) advantages."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed, is_users, make_part, part_name
from lightning_modules.rl.rivals import BatchRivals
from rewards.credit.base import Rivals
from rewards.mix import Rewards


def greedy(rewards: Tensor, rivals: Rivals) -> Tensor:
    """SCST's."""
    return rewards - rivals.greedy()


def at_test_time(rewards: Tensor, rivals: Rivals) -> Tensor:
    return rewards - rivals.test_time()


def frozen(rewards: Tensor, rivals: Rivals) -> Tensor:
    return rewards - rivals.frozen()


def leave_one_out(rewards: Tensor, _: Rivals) -> Tensor:
    """Against the mean of the image's other samples."""
    samples = rewards.shape[1]
    return _centred(rewards) * samples / (samples - 1)


def group_normalised(rewards: Tensor, _: Rivals) -> Tensor:
    """GRPO's: in standard deviations of the image's samples."""
    centred = _centred(rewards)
    return centred / (centred.std(1, keepdim=True) + 1e-4)


def no_baseline(rewards: Tensor, _: Rivals) -> Tensor:
    return rewards


def _centred(rewards: Tensor) -> Tensor:
    differences = rewards - rewards[:, :1]  # equal rewards give exactly 0, which a rounded mean would not
    return differences - differences.mean(1, keepdim=True)


BASELINES: dict[str, Callable[[Tensor, Rivals], Tensor]] = {
    "greedy": greedy,
    "test-time": at_test_time,
    "frozen": frozen,
    "leave-one-out": leave_one_out,
    "group-normalised": group_normalised,
    "none": no_baseline,
}


class Baseline:
    """The stage's baseline, with a check of what it returns.

    It works on the weighted sum of the rewards that have no baseline of their own. Per-word rewards have one, and so
    has MLPR's vision-language reward: in `rl-mlpr` this sees only 0.4 × CIDEr, and the sentence policy adds the rest.
    """

    def __init__(self, use: str, options: Mapping[str, Any], rewards_with_own_baseline: Collection[str]) -> None:
        self.use, self.function = use, make_part("baseline", use, BASELINES, options)
        self.rewards_with_own_baseline = rewards_with_own_baseline

    def __call__(self, rewards: Rewards, rivals: BatchRivals) -> Tensor:
        left_out = [*self.rewards_with_own_baseline, *rewards.per_word_names]
        name, total = part_name(self.use), rewards.total_without(left_out)
        with blamed(f"The baseline '{name}'") if is_users(self.use) else nullcontext():
            advantages = self.function(total, rivals.without(left_out))
        is_shaped = isinstance(advantages, Tensor) and advantages.shape == total.shape
        if is_users(self.use) and not (is_shaped and advantages.isfinite().all()):
            raise UserError(f"The baseline '{name}' must return a finite tensor of shape {tuple(total.shape)}.")
        return advantages.detach()
