"""Reading batches of one level from a feature store."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from captionrl.errors import UserError
from captionrl.features import Level
from datamodules.cache_files import stamp_of
from datamodules.features.store_level import VALUE


class LevelReader:
    """One level of a list of images. It pickles as a path, so that loader workers can be spawned.

    It reads straight into the batch. A memory map is slower, and its pages count against a job's memory.
    """

    def __init__(self, path: Path, width: int, records: np.ndarray, stamp: str) -> None:
        """`stamp` is the file's stamp from when these records' vectors were last known to be undamaged."""
        self.path, self.width, self.records, self.stamp = path, width, records, stamp
        self.unchecked = np.zeros(len(records), bool)

    def read(self, images: Sequence[int]) -> Level:
        records = self.records[list(images)]
        counts, longest = records["count"].tolist(), int(records["count"].max())
        batch = torch.empty(len(records), longest, self.width, dtype=torch.float16)
        if not self.path.exists():
            raise damaged_in_use(self.path)
        with self.path.open("rb", buffering=0) as file:
            if (stamp := stamp_of(os.fstat(file.fileno()))) != self.stamp:  # usually another process's append
                self.stamp, self.unchecked[:] = stamp, True
            for image, slot, (_, start, count, crc, _) in zip(images, batch.numpy(), records.tolist(), strict=True):
                vectors = slot[:count]
                file.seek(start * self.width * VALUE.itemsize)
                if file.readinto(vectors) != vectors.nbytes or (self.unchecked[image] and zlib.crc32(vectors) != crc):
                    raise damaged_in_use(self.path)
                self.unchecked[image] = False
                if count < longest:
                    slot[count:] = 0
        return Level.with_counts(batch, counts)


def damaged_in_use(path: Path) -> UserError:
    return UserError(f"{path} was damaged while it was in use. Run the command again, which repairs it.")
