"""The words that a model knows, and their ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from captionrl.text.special import EOS, PAD, SPECIAL_TOKENS
from captionrl.text.tokenizer import detokenize


@dataclass(frozen=True)
class Vocabulary:
    words: Sequence[str]  # in the order of their ids, which follow the special tokens'
    by_character: bool = False  # for scripts that are written without spaces

    def __len__(self) -> int:
        return len(SPECIAL_TOKENS) + len(self.words)

    def token(self, token_id: int) -> str:
        first = len(SPECIAL_TOKENS)
        return self.words[token_id - first] if token_id >= first else SPECIAL_TOKENS[token_id]

    def text(self, token_ids: Iterable[int]) -> str:
        """The caption as a user reads it."""
        words = takewhile(lambda token_id: token_id not in (EOS, PAD), token_ids)
        return detokenize([self.token(token_id) for token_id in words], self.by_character)
