"""What a training or validation step gets."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from captionrl.features import Features
from datamodules.records import ImageFiles


@dataclass
class Batch:
    """Each image once, however many captions it has.

    On several ranks, a training batch is one rank's `share` of the images. It still holds the whole batch's
    references, so that in-batch negatives and per-token means are those of one process.
    """

    index: Tensor  # (B,) each image's place in the data set
    features: Features
    image_ids: list[int | str]
    texts: list[list[str]]  # the references as written
    all_references: Tensor  # (images on all ranks, R, L)
    share: slice
    files: ImageFiles | None = None  # ready features have none

    def __len__(self) -> int:
        return len(self.image_ids)

    @property
    def global_size(self) -> int:
        """The number of images on all ranks."""
        return len(self.all_references)

    @property
    def references(self) -> Tensor:  # (B, R, L)
        return self.all_references[self.share]

    def to(self, device: torch.device) -> Batch:
        features = {name: level.to(device) for name, level in self.features.items()}
        return replace(
            self, index=self.index.to(device), features=features, all_references=self.all_references.to(device)
        )
