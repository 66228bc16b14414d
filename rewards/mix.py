"""A weighted sum of rewards, each of which is checked before it can reach a gradient."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from captionrl.errors import UserError
from captionrl.features import LEVELS
from captionrl.runtime.plugins.parts import blamed
from rewards.rollout import Reward, Rollout


class Term(NamedTuple):
    reward: Reward
    weight: float


class RewardMix:
    """Not a Module: its networks stay out of the optimiser, of checkpoints and of `train()`."""

    def __init__(self, terms: Mapping[str, Term]) -> None:
        self.terms = dict(terms)
        for name, term in terms.items():
            if not set(levels := getattr(term.reward, "levels", ())) <= set(LEVELS):
                raise UserError(f"The levels of the reward '{name}' must be a list out of {LEVELS}, not {levels!r}.")

    @property
    def levels(self) -> list[str]:
        """The image features that the terms ask for, through a `levels` attribute."""
        return [level for term in self.terms.values() for level in getattr(term.reward, "levels", ())]

    def to(self, device: torch.device) -> None:
        for term in self.terms.values():
            if isinstance(term.reward, nn.Module):
                term.reward.to(device)

    def without(self, name: str | None) -> RewardMix:
        return RewardMix({other: term for other, term in self.terms.items() if other != name})

    def score(self, rollout: Rollout) -> dict[str, Tensor]:
        """Each term unweighted, as (B, S)."""
        return {name: checked(name, term.reward, rollout) for name, term in self.terms.items()}

    def total(self, scores: Mapping[str, Tensor], rollout: Rollout) -> Tensor:
        zeros = torch.zeros(rollout.grouped.shape[:2], device=rollout.grouped.device)
        return sum((term.weight * scores[name] for name, term in self.terms.items()), zeros)

    def __call__(self, rollout: Rollout) -> Tensor:
        return self.total(self.score(rollout), rollout)


@torch.no_grad()
def checked(name: str, reward: Reward, rollout: Rollout) -> Tensor:
    built_in = str(getattr(reward, "__module__", "")).startswith(f"{__package__}.")  # its faults keep their traceback
    with nullcontext() if built_in else blamed(f"The reward '{name}'"):
        result = reward(rollout)
    try:
        values = result.copy() if isinstance(result, np.ndarray) else result  # torch refuses reversed strides
        scores = torch.as_tensor(values, dtype=torch.float32, device=rollout.grouped.device).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The reward '{name}' must return a list of numbers, not {result!r:.80}.") from error
    if scores.shape != (len(rollout),):
        got = len(scores) if scores.ndim == 1 else f"shape {tuple(scores.shape)}"
        raise UserError(f"The reward '{name}' must return one number per caption: {len(rollout)}, not {got}.")
    if not scores.isfinite().all():
        row = int(scores.isfinite().logical_not().nonzero()[0])
        value = "NaN" if scores[row].isnan() else float(scores[row])
        image, caption = rollout.image_ids[row], rollout.captions[row]
        raise UserError(f"The reward '{name}' returned {value} for image {image}, caption '{caption}'.")
    return scores.reshape(rollout.grouped.shape[:2])
