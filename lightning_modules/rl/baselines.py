"""Baselines: functions from (B, S) rewards to (B, S) advantages."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from captionrl.runtime.plugins.parts import find_part


class Rivals(Protocol):
    """The (B, 1) rewards of other captions for the same images. Each is decoded only when it is asked for."""

    def greedy(self) -> Tensor:
        """The current model's greedy caption."""

    def test_time(self) -> Tensor:
        """The current model's caption at test settings: with its beam and its lookahead."""

    def frozen(self) -> Tensor:
        """The greedy caption of the model that the stage started from."""


Baseline = Callable[[Tensor, Rivals], Tensor]


def leave_one_out(rewards: Tensor, _: Rivals) -> Tensor:
    """Against the mean of the image's other samples."""
    samples = rewards.shape[1]
    return _centred(rewards) * samples / (samples - 1)


def group_normalised(rewards: Tensor, _: Rivals) -> Tensor:
    """GRPO's: in standard deviations of the image's samples."""
    centred = _centred(rewards)
    return centred / (centred.std(1, keepdim=True) + 1e-4)


def _centred(rewards: Tensor) -> Tensor:
    differences = rewards - rewards[:, :1]  # equal rewards give exactly 0, which a rounded mean would not
    return differences - differences.mean(1, keepdim=True)


BASELINES: dict[str, Baseline] = {
    "greedy": lambda rewards, rivals: rewards - rivals.greedy(),
    "test-time": lambda rewards, rivals: rewards - rivals.test_time(),
    "frozen": lambda rewards, rivals: rewards - rivals.frozen(),
    "leave-one-out": leave_one_out,
    "group-normalised": group_normalised,
    "none": lambda rewards, _: rewards,
}
NEED_SEVERAL_SAMPLES = ("leave-one-out", "group-normalised")


def find_baseline(use: str) -> Baseline:
    baseline: Baseline = find_part("baseline", use, BASELINES)
    return baseline
