"""From pictures to features, the same way for the feature store and for a user's photo."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from captionrl.encoders.patches import PatchStatistics
from captionrl.encoders.spec import PATCHES, EncoderSpec
from captionrl.errors import UserError
from captionrl.features import FINE, GRID, PIXELS, POOLED
from captionrl.images.loading import load_image
from captionrl.runtime import allocator
from captionrl.runtime.precision import has_bf16
lazy from captionrl.encoders.backbone import TimmBackbone  # timm takes a second to import
lazy from captionrl.pretrained.encoder import PretrainedEncoder

ImageSource = Path | Image.Image


def make_encoder(spec: EncoderSpec) -> Encoder | PretrainedEncoder:
    return Encoder(spec) if spec.prompt is None else PretrainedEncoder(spec)


class Encoder(nn.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        defaults: dict[str, Any]
        if spec.name == PATCHES:
            self.backbone: nn.Module = PatchStatistics()
            size, defaults = 64, {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0), "interpolation": "bilinear"}
        else:
            self.backbone = backbone = TimmBackbone(spec.name, spec.weights, spec.image_size)
            size, defaults = backbone.image_size, backbone.data_config
        self.size = spec.image_size or size
        self.interpolation = spec.interpolation or str(defaults["interpolation"])
        mean = list(map(float, spec.mean or defaults["mean"]))
        std = list(map(float, spec.std or defaults["std"]))
        self.spec = replace(spec, image_size=self.size, mean=mean, std=std, interpolation=self.interpolation)
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(std)[:, None, None])
        self.backbone.to(memory_format=torch.channels_last)
        self.requires_grad_(False).eval()
        if spec.image_size and not spec.mean:  # the user chose this size, so check that the backbone accepts it
            try:
                self(torch.zeros(1, self.size, self.size, 3, dtype=torch.uint8))
            except (RuntimeError, AssertionError) as error:
                raise UserError(
                    f"{spec.name} cannot read {self.size} pixels. Set image_size=null for its default size."
                ) from error

    def pixels(self, source: ImageSource) -> Tensor:
        """The resized image as (H, W, 3) uint8. It is not cropped, since a caption may mention things at the edges."""
        image = load_image(source).resize((self.size, self.size), Image.Resampling[self.interpolation.upper()])
        return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(self.size, self.size, 3)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """(B, H, W, 3) bytes to (B, K, D) at each level, in the half precision that the store keeps."""
        device = self.mean.device
        pixels = pixels.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bool(self.spec.bf16) and has_bf16(device)):
            levels = self.levels_of(pixels.movedim(-1, 1) / 255)
        return {name: vectors.half() for name, vectors in (levels | {PIXELS: pixels.flatten(1, 2)}).items()}

    def levels_of(self, images: Tensor) -> dict[str, Tensor]:
        """From (B, 3, H, W) values between 0 and 1."""
        pooled, grid, fine = self.backbone((images - self.mean) / self.std)
        return {POOLED: pooled[:, None], GRID: self._vectors(grid), FINE: self._vectors(fine)}

    def _vectors(self, grid: Tensor) -> Tensor:
        if self.spec.grid_size and grid.shape[-1] > self.spec.grid_size:
            grid = F.adaptive_avg_pool2d(grid, self.spec.grid_size)
        return grid.flatten(2).mT

    def encode(self, sources: Sequence[ImageSource]) -> Iterator[dict[str, Tensor] | UserError]:
        """Each image's (K, D) levels in order, or the error that reading it gave."""
        batch_size = self._batch_size()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            loading: Iterable[Tensor | UserError] = pool.map(self._pixels_or_error, sources[:batch_size])
            for next_start in range(batch_size, len(sources) + batch_size, batch_size):
                loaded = list(loading)
                loading = pool.map(self._pixels_or_error, sources[next_start : next_start + batch_size])
                # Finish loading first: on a CPU, loading takes a core from the backbone, and its other threads would
                # wait.
                if self.mean.is_cpu:
                    loading = list(loading)
                readable = [pixels for pixels in loaded if isinstance(pixels, Tensor)]
                levels = self(torch.stack(readable)) if readable else {}
                encoded = (dict(zip(levels, image, strict=True)) for image in zip(*levels.values(), strict=True))
                yield from (next(encoded) if isinstance(pixels, Tensor) else pixels for pixels in loaded)

    def _batch_size(self) -> int:
        if not self.mean.is_cpu:
            return 64
        # Larger batches run faster, but only if freed memory is reused. Otherwise page faults cost more than is gained.
        return 32 if allocator.is_kept and self.size <= 256 else 8

    def _pixels_or_error(self, source: ImageSource) -> Tensor | UserError:
        try:
            return self.pixels(source)
        except UserError as error:
            return error
