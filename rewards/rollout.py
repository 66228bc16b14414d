"""What a reward gets to see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from captionrl.errors import UserError
from captionrl.features import Features
from captionrl.policies import Tokenizer
from datamodules.batch import Batch


@dataclass
class Rollout:
    """S captions for each of a batch's B images, which makes N = B·S. Lists have an entry for each, image by image.

    The gradient is taken on the policy's own tokens. Rewards work on words, whatever the policy's tokens are.
    """

    policy_tokens: Tensor  # (B, S, T); a caption that was cut off has no end token
    batch: Batch
    tokenizer: Tokenizer
    log_probs: Tensor | None = None  # (B, S, T), with their gradient, if the captions were sampled
    texts: list[str] | None = None  # decoded on first use

    def __len__(self) -> int:
        return self.policy_tokens.shape[:2].numel()

    @cached_property
    def mask(self) -> Tensor:
        """(B, S, T), true for the policy's tokens and false for padding."""
        return self.policy_tokens != self.tokenizer.padding

    @cached_property
    def words_before(self) -> Tensor:
        """(B, S, T), the map from tokens to words: how many words were complete before each token was chosen."""
        return self.tokenizer.words_before(self.policy_tokens)

    @cached_property
    def word_ids(self) -> Tensor:
        """(B, S, W), by the data's vocabulary, as in `reference_tokens`."""
        return self.tokenizer.word_ids(self.policy_tokens)

    @property
    def tokens(self) -> Tensor:
        """`word_ids` as (N, W), which is how most rewards read them. For a word decoder, these are its tokens."""
        return self.word_ids.flatten(0, 1)

    @cached_property
    def image(self) -> Tensor:
        """(N,), each caption's row in `features` and `reference_tokens`."""
        return torch.arange(len(self), device=self.policy_tokens.device) // self.policy_tokens.shape[1]

    @property
    def features(self) -> Features:
        return self.batch.features

    @property
    def reference_tokens(self) -> Tensor:  # (B, R, L)
        return self.batch.references

    @property
    def captions(self) -> list[str]:
        if self.texts is None:
            self.texts = [self.tokenizer.text(caption) for caption in self.policy_tokens.flatten(0, 1).tolist()]
        return list(self.texts)  # lists are copies, so one reward cannot change what the next one sees

    @property
    def words(self) -> list[list[str]]:
        """Each caption's words, as the scores split them."""
        return [list(words) for words in self._words]

    @cached_property
    def _words(self) -> list[list[str]]:
        return [self.tokenizer.words(caption) for caption in self.policy_tokens.flatten(0, 1).tolist()]

    @property
    def references(self) -> list[list[str]]:
        """As written in the annotations."""
        return [list(texts) for texts in self._per_caption(self.batch.texts)]

    @property
    def image_ids(self) -> list[int | str]:
        return self._per_caption(self.batch.image_ids)

    @property
    def image_paths(self) -> list[Path]:
        if self.batch.files is None:
            raise UserError("A reward asked for the images' paths, and this data has only ready features.")
        return self._per_caption(self.batch.files.paths)

    def _per_caption[T](self, per_image: Sequence[T]) -> list[T]:
        return [value for value in per_image for _ in range(self.policy_tokens.shape[1])]


# One number for each caption, or a list for each caption with one number for each of its `words`. More is better.
type Reward = Callable[[Rollout], Sequence[float] | Sequence[Sequence[float]] | Tensor]
