"""Which photos a model has trained on and which it held out, known by their contents and not by their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

HELD_OUT = ("val", "test")
DIGITS = 15  # hex digits kept from a digest, so that it fits a signed 64-bit integer


def _number(digest: str) -> int:
    return int(digest[:DIGITS], 16)


@dataclass
class SeenImages:
    """A photo is in two splits only where the data's own splits overlap."""

    splits: dict[str, set[int]] = field(default_factory=lambda: {split: set() for split in ("train", *HELD_OUT)})

    @classmethod
    def of(cls, digests: Sequence[str], splits: Sequence[str]) -> Self:
        seen = cls()
        for digest, split in zip(digests, splits, strict=True):
            seen.splits[split].add(_number(digest))
        return seen

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls({split: set(numbers.tolist()) for split, numbers in tensors.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        return {split: torch.tensor(sorted(numbers), dtype=torch.long) for split, numbers in self.splits.items()}

    def splits_of(self, digest: str) -> list[str]:
        """The splits that held this photo, with "train" first."""
        return [split for split in ("train", *HELD_OUT) if _number(digest) in self.splits[split]]

    def leaked_into(self, digest: str, split: str) -> bool:
        """Whether the model trained on this photo, which is now in the held-out `split` but was not at the time."""
        splits = self.splits_of(digest)
        return "train" in splits and split not in splits

    def joined(self, others: Iterable[Self]) -> Self:
        """For a model that builds on others: what any of them trained on counts as trained on."""
        splits = {split: set(numbers) for split, numbers in self.splits.items()}
        for other in others:
            splits["train"] |= other.splits["train"]
            for split in HELD_OUT:
                splits[split] -= other.splits["train"] - other.splits[split]
        return type(self)(splits)
