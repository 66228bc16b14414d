"""One caption per image, at test settings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.decoding.beam import beam_search
from captionrl.decoding.sampling import sample
from captionrl.decoding.search import LookaheadSearch, PolicySearch
from captionrl.decoding.unroll import unroll
from captionrl.errors import UserError
from captionrl.features import Features
from captionrl.networks.base import evaluating
from captionrl.networks.decoders import Decoder
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import Rows, State
from captionrl.settings import require_range

LENGTH_LIMIT = 1024


@dataclass
class DecodeSettings:
    beam_size: int = 1
    beta: float = 1.0  # the word policy's share in lookahead; 1 turns lookahead off
    sample: bool = False  # draw from the word policy instead of searching
    max_length: int | None = None  # in tokens, EOS included; training sets it from the data's captions

    def __post_init__(self) -> None:
        require_range(self, "beam_size", low=1, high=100)
        require_range(self, "max_length", low=1, high=LENGTH_LIMIT)
        require_range(self, "beta", low=0, high=1)
        if self.sample and self.beam_size > 1:
            raise UserError("sample=true does not go with a beam. Set beam_size=1.")


@torch.no_grad()
def decode(
    decoder: Decoder, features: Features, settings: DecodeSettings, sentence_policy: EmbeddingNetwork | None = None
) -> Tensor:
    """(B, T) tokens, with dropout off. Lookahead needs a sentence policy."""
    assert settings.max_length is not None
    with evaluating(decoder, sentence_policy):
        if settings.sample:
            return sample(decoder, features, 1, settings.max_length).tokens[:, 0]
        if sentence_policy is None or settings.beta == 1:
            search = PolicySearch(decoder, features)
        else:
            search = LookaheadSearch(decoder, features, sentence_policy, settings.beta)
        if settings.beam_size == 1:
            return greedy_search(search, settings.max_length)
        return beam_search(search, settings.beam_size, settings.max_length)


def greedy_search(search: PolicySearch, max_length: int) -> Tensor:
    def next_words(rows: Rows, words: Tensor, state: State) -> tuple[Tensor, State]:
        best = search.best(rows, words, state, 1)
        return best.words[:, 0], best.state

    rows = Rows.every(search.images, 1, search.device)
    return unroll(next_words, rows, search.start(rows), max_length)
