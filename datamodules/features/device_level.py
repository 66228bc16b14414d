"""A small store's training features, kept on a GPU so that a step reads no file and copies no features."""

from collections.abc import Mapping, Sequence
from itertools import batched

import torch

from captionrl.features import Level
from datamodules.features.store_level import VALUE
from datamodules.features.store_reader import LevelReader

MOST_BYTES, MOST_OF_FREE_MEMORY = 8e9, 0.25
IMAGES_PER_COPY = 256


class DeviceLevel:
    """Gives the same batches as its `LevelReader`."""

    def __init__(self, reader: LevelReader, images: Sequence[int], device: torch.device) -> None:
        self.rows, self.counts = {image: row for row, image in enumerate(images)}, reader.records["count"]
        self.vectors = torch.zeros(_shape(reader, images), dtype=torch.float16, device=device)
        for part, rows in zip(
            batched(images, IMAGES_PER_COPY, strict=False), self.vectors.split(IMAGES_PER_COPY), strict=True
        ):
            vectors = reader.read(part).vectors
            rows[:, : vectors.shape[1]] = vectors

    def read(self, images: Sequence[int]) -> Level:
        counts = self.counts[list(images)].tolist()
        rows = torch.tensor([self.rows[image] for image in images]).to(self.vectors.device, non_blocking=True)
        return Level.with_counts(self.vectors[:, : max(counts)].index_select(0, rows), counts)


def fits_on(device: torch.device, readers: Mapping[str, LevelReader], images: Sequence[int]) -> bool:
    if device.type != "cuda":
        return False
    needed = sum(_shape(reader, images).numel() for reader in readers.values()) * VALUE.itemsize
    return needed <= min(MOST_BYTES, MOST_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0])


def _shape(reader: LevelReader, images: Sequence[int]) -> torch.Size:
    return torch.Size([len(images), int(reader.records["count"][list(images)].max()), reader.width])
