"""What a training or validation step gets."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.features import Features
from captionrl.runtime.shapes import has_fixed_shapes
from captionrl.text.special import PAD
from datamodules.records import ImageFiles

LENGTH_MULTIPLE = 8  # with fixed shapes, references come in few lengths, since each needs CUDA graphs of its own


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
        references = self.all_references
        if has_fixed_shapes(device):
            references = F.pad(references, (0, -references.shape[2] % LENGTH_MULTIPLE), value=PAD)
        return replace(
            self,
            index=self.index.to(device, non_blocking=device.type == "cuda"),
            features={name: level.to(device) for name, level in self.features.items()},
            all_references=references.to(device, non_blocking=device.type == "cuda"),
        )

    def pin_memory(self) -> Batch:
        """A DataLoader calls this, so that copying the features to a GPU does not hold up the host."""
        features = {name: level._replace(vectors=level.vectors.pin_memory()) for name, level in self.features.items()}
        return replace(self, features=features)
