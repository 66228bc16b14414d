"""Which encoder, with which weights and image transform."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from captionrl.runtime.files import file_digest

PATCHES = "patches"  # built in, with no weights
READY = "ready"  # the data came as features, so no encoder is known
RANDOM_WEIGHTS = "random"
HUB = "hf-hub:"  # followed by OWNER/REPOSITORY/FILE


@dataclass(frozen=True)
class EncoderSpec:
    """All that decides an image's features. `Encoder` fills in what is None from the backbone."""

    name: str
    weights: str | None = None  # None for the published ones, "random", a file, or a file on the hub
    weights_digest: str | None = None
    image_size: int | None = None  # the whole image is resized to this square
    grid_size: int | None = None  # larger grids are averaged down to this side
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    interpolation: str | None = None
    prompt: str | None = None  # set for a pretrained vision-language model, whose revision is `weights_digest`
    fast: bool | None = None  # whether that model takes the fast path
    bf16: bool | None = None  # true if a timm backbone computes in it, on hardware that can

    def identity(self) -> dict[str, Any]:
        """What names its feature store. Fields that format 1 lacks count only where they are set."""
        fields, optional = asdict(self.portable()), ("prompt", "fast", "bf16")
        return {name: value for name, value in fields.items() if value is not None or name not in optional}

    def portable(self) -> EncoderSpec:
        """A copy that names a weights file by its digest instead of its path, so that the file can be moved."""
        return replace(self, weights=self.weights_digest or self.weights)

    def fits(self, asked: EncoderSpec) -> bool:
        """Whether this complete spec matches `asked`, which may leave the transform to the backbone's defaults."""
        if self.name == asked.name == READY:
            return True
        same = all(
            getattr(self.portable(), name) == getattr(asked.portable(), name) for name in ("name", "weights", "prompt")
        )
        return same and self.grid_size == asked.grid_size and asked.image_size in (None, self.image_size)

    def with_weights(self, weights: str | None) -> EncoderSpec:
        if weights and weights.startswith(HUB) and not re.fullmatch(f"{HUB}[^/]+/[^/]+/.+", weights):
            raise UserError(f"Name a file on the hub as {HUB}OWNER/REPOSITORY/FILE, not {weights}.")
        if weights is None or weights == RANDOM_WEIGHTS or weights.startswith(HUB):
            return replace(self, weights=weights, weights_digest=None)
        path = Path(weights).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"The encoder's weights are not at {path}. Name their file with encoder_weights=FILE.")
        return replace(self, weights=str(path), weights_digest=file_digest(path))
