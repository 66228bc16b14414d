"""What a decoder sees of a batch of images."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

POOLED = "pooled"  # one vector for the whole image
GRID = "grid"  # the backbone's last stage, or an image's regions
FINE = "fine"  # the stage before the last
LEVELS = (POOLED, GRID, FINE)
PIXELS = "pixels"  # the resized image, for an encoder that trains
INPUTS, LAYOUT = "inputs", "layout"  # in place of the grids, for a pretrained model: see captionrl.pretrained.encoder


class Level(NamedTuple):
    vectors: Tensor  # (B, K, D); K is 1 for the pooled level
    mask: Tensor | None = None  # (B, K), true for real vectors; None when every image has K

    @classmethod
    def stack(cls, images: Sequence[Tensor]) -> Level:
        """Batch the (K, D) vectors of each image, where K may differ."""
        return cls.with_counts(pad_sequence(list(images), batch_first=True), [len(vectors) for vectors in images])

    @classmethod
    def with_counts(cls, vectors: Tensor, counts: Sequence[int]) -> Level:
        """`vectors` are padded to the largest of the images' `counts`."""
        longest = vectors.shape[1]
        return cls(vectors, None if min(counts) == longest else torch.arange(longest) < torch.tensor(counts)[:, None])

    def to(self, device: torch.device) -> Level:
        non_blocking = device.type == "cuda"  # a copy to the host would not be complete when it is first read
        mask = None if self.mask is None else self.mask.to(device, non_blocking=non_blocking)
        return Level(self.vectors.to(device, non_blocking=non_blocking), mask)

    def mean(self) -> Tensor:
        if self.mask is None:
            return self.vectors.mean(1)
        return (self.vectors * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True)


Features = dict[str, Level]


def image_count(features: Features) -> int:
    return len(next(iter(features.values())).vectors)


def device_of(features: Features) -> torch.device:
    return next(iter(features.values())).vectors.device


def levels_of_regions(regions: Tensor) -> dict[str, Tensor]:
    """Ready (K, D) features have one depth, which stands in for both grids."""
    return {POOLED: regions.float().mean(0, keepdim=True), GRID: regions, FINE: regions}
