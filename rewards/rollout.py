"""What a reward gets to see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from captionrl.features import Features
from captionrl.text.vocabulary import Vocabulary
from datamodules.batch import Batch


@dataclass
class Rollout:
    """S captions for each of a batch's B images. Lists and `tokens` have one entry per caption, image by image."""

    grouped: Tensor  # (B, S, T) token ids; a caption that was cut off has no EOS
    batch: Batch
    vocabulary: Vocabulary
    texts: list[str] | None = None  # spelt out on first use

    def __len__(self) -> int:
        return self.grouped.shape[:2].numel()

    @property
    def tokens(self) -> Tensor:  # (N, T)
        return self.grouped.flatten(0, 1)

    @cached_property
    def image(self) -> Tensor:
        """(N,), each caption's row in `features` and `reference_tokens`."""
        return torch.arange(len(self), device=self.grouped.device) // self.grouped.shape[1]

    @property
    def features(self) -> Features:
        return self.batch.features

    @property
    def reference_tokens(self) -> Tensor:  # (B, R, L)
        return self.batch.references

    @property
    def captions(self) -> list[str]:
        if self.texts is None:
            self.texts = [self.vocabulary.text(caption) for caption in self.tokens.tolist()]
        return list(self.texts)  # lists are copies, so one reward cannot change what the next one sees

    @property
    def references(self) -> list[list[str]]:
        """As written in the annotations."""
        return [list(texts) for texts in self.batch.texts for _ in range(self.grouped.shape[1])]

    @property
    def image_ids(self) -> list[int | str]:
        return [image_id for image_id in self.batch.image_ids for _ in range(self.grouped.shape[1])]


Reward = Callable[[Rollout], Sequence[float] | Tensor]  # one number per caption; more is better
