"""The keys of the commands that use a trained model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from captionrl.captioner import Captioner
from captionrl.decoding import DecodeSettings
from experiments.config.keys import apply


@dataclass
class ModelKeys:
    """What is left out stays as the model was trained."""

    beam_size: int | None = None
    beta: float | None = None
    sample: bool | None = None
    max_length: int | None = None
    length_penalty: float | None = None
    beam_groups: int | None = None
    diversity: float | None = None
    risk_samples: int | None = None
    risk_seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    no_repeat_ngram: int | None = None
    allow_doubling: bool | None = None
    refill_beams: bool | None = None
    seed: int = 0  # for sample=true
    ensemble: str | None = None  # more runs, joined by commas
    decoder: str | None = None  # file.py:Class, for a model with a decoder of your own
    encoder_weights: str | None = None  # where that file lies now

    def decoding(self) -> dict[str, Any]:
        names = (field.name for field in fields(DecodeSettings))
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def other_runs(self) -> list[Path]:
        return [Path(run.strip()).expanduser() for run in (self.ensemble or "").split(",") if run.strip()]


@dataclass
class CaptionKeys(ModelKeys):
    device: str | None = None


def load_captioner(run: Path, overrides: Mapping[str, Any]) -> Captioner:
    keys: CaptionKeys = apply(CaptionKeys, overrides)
    torch.manual_seed(keys.seed)
    return Captioner.load(run, keys.device, keys.decoder, keys.encoder_weights, keys.other_runs(), **keys.decoding())
