"""A policy's tokens, and how they map to text and to the words that rewards count."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from itertools import count, takewhile
from typing import Self

import numpy as np
import torch
from torch import Tensor

from captionrl.errors import UserError
from captionrl.text import tokenizer as treebank
from captionrl.text.scripts import space_out
from captionrl.text.special import EOS, PAD, SPECIAL_TOKENS
from captionrl.text.vocabulary import Vocabulary

LENGTH_QUANTILE = 0.99  # of the training captions, which sets how long a generated one may be
END_NAME = SPECIAL_TOKENS[EOS]


class Tokenizer(ABC):
    """A subclass gives `size`, `start_token`, `end_token`, `encode` and `decode`. The rest follows from those."""

    size: int  # its tokens are 0 to size − 1
    start_token: int  # the policy's first input
    end_token: int  # may be the same as the start token
    padding = -1  # fills a tensor after a caption's end, and is never given to the policy

    data_vocabulary = Vocabulary([])  # the words of the training data, by whose ids rewards compare captions
    _word_ids: dict[str, int]

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Without the start and end tokens."""

    @abstractmethod
    def decode(self, tokens: list[int]) -> str:
        """The text of tokens that hold no end token."""

    def for_data(self, vocabulary: Vocabulary, rare_words: Sequence[str] = ()) -> Self:
        """A copy that numbers words as this data does. `rare_words` are the references' words outside `vocabulary`."""
        bound = copy.copy(self)
        bound.data_vocabulary = vocabulary
        bound._word_ids = dict(zip([*vocabulary.words, *rare_words], count(len(SPECIAL_TOKENS))))
        return bound

    def content(self, tokens: Sequence[int]) -> list[int]:
        """A row of a tensor without its end token and padding."""
        return list(takewhile(lambda token: token not in (self.end_token, self.padding), tokens))

    def text(self, tokens: Sequence[int]) -> str:
        """The caption as a user reads it."""
        return self.decode(self.content(tokens)).strip()

    def token_name(self, token: int) -> str:
        return END_NAME if token == self.end_token else self.decode([token])

    def encode_references(self, texts: Sequence[Sequence[str]], word_ids: Tensor) -> Tensor:
        """(B, R, L) tokens of each image's references. `word_ids` holds the same references as the data's words."""
        slots = word_ids.shape[1]
        rows = [[*self.encode(text), self.end_token] for references in texts for text in references]
        if wrong := [token for row in rows for token in row if not 0 <= token < self.size]:
            raise UserError(f"{type(self).__name__}.encode gave the token {wrong[0]}, and its size is {self.size}.")
        places = [image * slots + slot for image, references in enumerate(texts) for slot in range(len(references))]
        table = torch.full((len(texts) * slots, max(map(len, rows))), self.padding)
        table[places] = _padded(rows, self.padding)
        return table.unflatten(0, (-1, slots)).to(word_ids.device)

    def usual_length(self, texts: Sequence[str], in_words: int) -> int:
        """The tokens that nearly all of these captions fit in, with the end token and one to spare."""
        return int(np.quantile([len(self.encode(text)) + 1 for text in texts], LENGTH_QUANTILE)) + 1

    def words(self, tokens: Sequence[int]) -> list[str]:
        """One caption's words, as the scores split them."""
        return treebank.tokenize(self._spaced(self.text(tokens)))

    def _spaced(self, text: str) -> str:
        return space_out(text) if self.data_vocabulary.by_character else text

    def word_ids(self, tokens: Tensor) -> Tensor:
        """(..., T) captions as (..., W) ids of the data's words. A caption that ended has EOS, and then PAD."""
        unseen: dict[str, int] = {}  # words that no reference has still differ from each other

        def word_id(word: str) -> int:
            first_free = len(SPECIAL_TOKENS) + len(self._word_ids)
            return self._word_ids.get(word) or unseen.setdefault(word, first_free + len(unseen))

        rows = [
            [*map(word_id, self.words(caption)), *[EOS] * (self.end_token in caption)]
            for caption in tokens.flatten(0, -2).tolist()
        ]
        return _padded(rows, PAD).unflatten(0, tokens.shape[:-1]).to(tokens.device)

    def words_before(self, tokens: Tensor) -> Tensor:
        """(..., T): for each token, the number of words that were complete before it was chosen.

        A word is complete once a space has followed it. Until then, a token may yet continue it.
        """
        rows = [self._words_before(caption) for caption in tokens.flatten(0, -2).tolist()]
        return torch.tensor(rows, device=tokens.device).view(tokens.shape)

    def _words_before(self, tokens: list[int]) -> list[int]:
        content, words = self.content(tokens), self.words(tokens)

        @cache
        def count_words(text: str) -> int:
            return min(len(treebank.tokenize(text)), len(words))

        prefixes = (self._spaced(self.decode(content[:position])) for position in range(len(content) + 1))
        before = [count_words(prefix.rpartition(" ")[0]) for prefix in prefixes]
        return (before + [len(words)] * len(tokens))[: len(tokens)]

    @property
    def reader_size(self) -> int:
        return self.size + len(SPECIAL_TOKENS)

    def reader_ids(self, tokens: Tensor) -> Tensor:
        """The tokens for a `CaptionReader`, such as REN's, whose first ids are its own special tokens."""
        return (tokens + len(SPECIAL_TOKENS)).masked_fill(tokens == self.padding, PAD)


def _padded(rows: list[list[int]], padding: int) -> Tensor:
    width = max(1, *map(len, rows))
    return torch.tensor([row + [padding] * (width - len(row)) for row in rows])
