"""The tokenizer of the word decoders, whose tokens are the data's words."""

from collections.abc import Sequence

import torch
from torch import Tensor

from captionrl.networks.reader import replace_unknown
from captionrl.policies.tokenizer import Tokenizer
from captionrl.text import tokenizer as treebank
from captionrl.text.special import BOS, EOS, PAD, UNK


class WordTokenizer(Tokenizer):
    """Nothing needs to go through text, so a training step stays on its device."""

    start_token, end_token, padding = BOS, EOS, PAD

    def __init__(self, size: int) -> None:
        self.size = size

    def encode(self, text: str) -> list[int]:
        (words,) = treebank.tokenize_all([text], self.data_vocabulary.by_character)
        ids = (self._word_ids.get(word, UNK) for word in words)
        return [word_id if word_id < self.size else UNK for word_id in ids]

    def decode(self, tokens: list[int]) -> str:
        return self.data_vocabulary.text(tokens)

    def token_name(self, token: int) -> str:
        return self.data_vocabulary.token(token)

    def encode_references(self, texts: Sequence[Sequence[str]], word_ids: Tensor) -> Tensor:
        return replace_unknown(word_ids, self.size)

    def usual_length(self, texts: Sequence[str], in_words: int) -> int:
        return in_words

    def words(self, tokens: Sequence[int]) -> list[str]:
        return list(map(self.token_name, self.content(tokens)))

    def word_ids(self, tokens: Tensor) -> Tensor:
        return tokens

    def words_before(self, tokens: Tensor) -> Tensor:
        return torch.arange(tokens.shape[-1], device=tokens.device).expand_as(tokens)

    @property
    def reader_size(self) -> int:
        return self.size

    def reader_ids(self, tokens: Tensor) -> Tensor:
        return tokens
