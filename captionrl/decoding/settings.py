"""How a model decodes. A checkpoint stores these, and a user may change them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from captionrl.decoding.repeats import RepeatRule
from captionrl.errors import UserError, unknown
from captionrl.policies import Distribution
from captionrl.runtime.settings import require_range

LENGTH_LIMIT = 1024


@dataclass
class DecodeSettings:
    beam_size: int = 1
    beta: float = 1.0  # the word policy's share in lookahead; 1 turns lookahead off
    sample: bool = False  # draw from the word policy instead of searching
    max_length: int | None = None  # in tokens, EOS included; training sets it from the data's captions
    length_penalty: float = 0.0  # a beam's total is divided by its length to this power
    beam_groups: int = 1  # diverse beams: each group gives a caption
    diversity: float = 0.5  # what a group pays for a word that an earlier one took at the same step
    risk_samples: int = 0  # minimum risk: choose the caption that agrees best with this many samples
    risk_seed: int = 0
    temperature: float = 1.0  # these three shape the samples of sample and risk_samples
    top_k: int | None = None
    top_p: float | None = None
    no_repeat_ngram: int | None = None  # no run of this many tokens occurs twice; 0 is off
    allow_doubling: bool = True  # a word or phrase may directly follow itself; training sets it
    refill_beams: bool = False  # the next best beam takes the place of one that ends, as in transformers

    def __post_init__(self) -> None:
        for name in ("beam_size", "max_length", "beam_groups", "risk_samples", "risk_seed", "top_k", "no_repeat_ngram"):
            if not isinstance(value := getattr(self, name), int | None):
                raise UserError(f"{name} must be a whole number, not {value!r}.")
        require_range(self, "beam_size", "beam_groups", low=1, high=100)
        require_range(self, "max_length", low=1, high=LENGTH_LIMIT)
        require_range(self, "beta", low=0, high=1)
        require_range(self, "length_penalty", low=-5, high=5)
        require_range(self, "diversity", low=0, high=1000)
        require_range(self, "risk_samples", low=0, high=1024)
        require_range(self, "risk_seed", low=0, high=2**32 - 1)
        require_range(self, "no_repeat_ngram", low=0)
        self.distribution()
        if self.sample and self.beam_size > 1:
            raise UserError("sample=true does not go with a beam. Set beam_size=1.")
        if self.sample and self.risk_samples:
            raise UserError("sample=true does not go with minimum risk, which draws its own. Set risk_samples=0.")
        if self.risk_samples == 1:
            raise UserError("Minimum risk compares samples with each other. Set risk_samples to 2 or more, or to 0.")
        if self.beam_size % self.beam_groups:
            raise UserError(f"beam_size={self.beam_size} must be a multiple of beam_groups={self.beam_groups}.")
        for name, needed in _idle(vars(self)).items():
            if getattr(self, name) != getattr(DecodeSettings, name):
                raise UserError(f"{name} has no effect without {needed}.")

    def distribution(self) -> Distribution:
        return Distribution(self.temperature, self.top_k, self.top_p)

    def repeat_rule(self) -> RepeatRule:
        return RepeatRule(self.no_repeat_ngram, in_a_row=not self.allow_doubling)

    def changed(self, changes: Mapping[str, Any]) -> DecodeSettings:
        """With a user's changes. Switching a method off takes the settings that belong to it along."""
        known = [setting.name for setting in fields(self)]
        for name in changes.keys() - known:
            raise unknown("decoding setting", name, known)
        defaults = {name: getattr(DecodeSettings, name) for name in _idle(vars(self) | dict(changes))}
        settings = replace(self, **defaults | dict(changes))
        if settings.sample and changes.get("beta", 1) < 1:
            raise UserError("sample=true draws from the word policy alone, so it cannot look ahead. Leave out beta.")
        return settings


def _idle(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings whose method is off, and what would switch each on."""
    idle: dict[str, str] = {}
    if values["beam_size"] == 1:
        idle |= dict.fromkeys(("length_penalty", "beam_groups", "diversity"), "a beam_size above 1")
    if values["beam_groups"] == 1:
        idle["diversity"] = "beam_groups above 1"
    if not values["risk_samples"]:
        idle["risk_seed"] = "risk_samples"
        if not values["sample"]:
            idle |= dict.fromkeys(("temperature", "top_k", "top_p"), "sample=true or risk_samples")
    return idle
