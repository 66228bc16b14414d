"""A weighted sum of rewards, each of which is checked before it can reach a gradient."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from captionrl.errors import UserError
from captionrl.features import LEVELS
from captionrl.runtime.plugins.parts import blamed
from captionrl.runtime.shapes import has_fixed_shapes
from rewards.rollout import Reward, Rollout


class Term(NamedTuple):
    reward: Reward
    weight: float


@dataclass
class Rewards:
    """What a rollout's captions earned."""

    terms: dict[str, Tensor]  # each (B, S), unweighted; a per-word reward is summed over the words
    weights: dict[str, float]
    per_word: Tensor | None  # (B, S, W), the weighted sum of the per-word rewards, if there are any
    per_word_names: list[str]
    zeros: Tensor  # (B, S), the total when no term is left

    @cached_property
    def total(self) -> Tensor:
        """(B, S), the weighted sum."""
        return self.total_without(())

    def total_without(self, names: Collection[str]) -> Tensor:
        return sum((self.weights[name] * term for name, term in self.terms.items() if name not in names), self.zeros)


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

    def without(self, names: Collection[str]) -> RewardMix:
        return RewardMix({name: term for name, term in self.terms.items() if name not in names})

    def __call__(self, rollout: Rollout) -> Rewards:
        terms, per_word = {}, {}
        for name, term in self.terms.items():
            terms[name] = values = checked(name, term.reward, rollout)
            if values.ndim == 3:
                terms[name] = values.sum(-1)
                per_word[name] = term.weight * values
        weights = {name: term.weight for name, term in self.terms.items()}
        zeros = torch.zeros(rollout.policy_tokens.shape[:2], device=rollout.policy_tokens.device)
        per_word_sum = torch.stack(list(per_word.values())).sum(0) if per_word else None
        return Rewards(terms, weights, per_word_sum, list(per_word), zeros)


@torch.no_grad()
def checked(name: str, reward: Reward, rollout: Rollout) -> Tensor:
    """The reward's values as (B, S), or as (B, S, W) if it gives one for each word."""
    built_in = str(getattr(reward, "__module__", "")).startswith(f"{__package__}.")  # its faults keep their traceback
    with nullcontext() if built_in else blamed(f"The reward '{name}'"):
        result: Any = reward(rollout)
    by_word = isinstance(result, list | tuple) and len(result) == len(rollout) and all(map(_is_list, result))
    try:
        values = _padded_words(name, result, rollout) if by_word else result
        values = values.copy() if isinstance(values, np.ndarray) else values  # torch refuses reversed strides
        scores = torch.as_tensor(values, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The reward '{name}' must return a list of numbers, not {result!r:.80}.") from error
    if not by_word and scores.shape != (len(rollout),):
        got = len(scores) if scores.ndim == 1 else f"shape {tuple(scores.shape)}"
        raise UserError(
            f"The reward '{name}' must return one number per caption: {len(rollout)}, not {got}. "
            "A per-word reward returns a list of lists."
        )
    # Looking at a GPU's values makes the host wait. The curves catch what a built-in reward's network does wrong.
    if not (built_in and has_fixed_shapes(scores.device)) and not scores.isfinite().all():
        row = int(scores.isfinite().logical_not().nonzero()[0, 0])
        value = "NaN" if scores[row].isnan().any() else float(scores[row].sum())
        image, caption = rollout.image_ids[row], rollout.captions[row]
        raise UserError(f"The reward '{name}' returned {value} for image {image}, caption '{caption}'.")
    return scores.to(rollout.policy_tokens.device).unflatten(0, rollout.policy_tokens.shape[:2])


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1


def _padded_words(name: str, result: Any, rollout: Rollout) -> list[list[float]]:
    for values, words in zip(result, rollout.words, strict=True):
        if len(values) != len(words):
            raise UserError(
                f"The reward '{name}' must return one number per caption, or one for each of its rollout.words. "
                f"It gave {len(values)} for the words {words}."
            )
    width = rollout.word_ids.shape[-1]
    return [[*map(float, values), *[0.0] * (width - len(values))] for values in result]
