"""Each image's captions, at test settings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.decoding.beam import beam_search
from captionrl.decoding.risk import by_risk, fixed_samples
from captionrl.decoding.search import LookaheadSearch, PolicySearch
from captionrl.decoding.settings import DecodeSettings
from captionrl.decoding.unroll import unroll
from captionrl.features import Features
from captionrl.networks.base import evaluating
from captionrl.networks.decoders import Decoder
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions, State
from captionrl.networks.word_head import draw
from captionrl.text.special import PAD


def decode(
    decoder: Decoder, features: Features, settings: DecodeSettings, sentence_policy: EmbeddingNetwork | None = None
) -> Tensor:
    """(B, T) tokens, with dropout off. Lookahead needs a sentence policy."""
    return decode_candidates(decoder, features, settings, sentence_policy)[:, 0]


@torch.no_grad()
def decode_candidates(
    decoder: Decoder, features: Features, settings: DecodeSettings, sentence_policy: EmbeddingNetwork | None = None
) -> Tensor:
    """(B, K, T), best first: one caption for each group of beams, and each sample of minimum risk."""
    limit = settings.max_length
    assert limit is not None
    with evaluating(decoder, sentence_policy):
        if settings.sample:
            return _draw_captions(PolicySearch(decoder, features), limit, settings.temperature)[:, None]
        if sentence_policy is None or settings.beta == 1:
            search = PolicySearch(decoder, features)
        else:
            search = LookaheadSearch(decoder, features, sentence_policy, settings.beta)
        if settings.beam_size == 1:
            searched = greedy_search(search, limit)[:, None]
        else:
            searched = beam_search(
                search, settings.beam_size, limit, settings.length_penalty, settings.beam_groups, settings.diversity
            )
        if not settings.risk_samples:
            return searched
        samples = fixed_samples(
            decoder, features, settings.risk_samples, limit, settings.temperature, settings.risk_seed
        )
        return by_risk(F.pad(searched, (0, limit - searched.shape[2]), value=PAD), samples, decoder.shapes.vocabulary)


def greedy_search(search: PolicySearch, max_length: int) -> Tensor:
    def next_words(rows: ActiveCaptions, words: Tensor, state: State) -> tuple[Tensor, State]:
        best = search.best(rows, words, state, 1)
        return best.words[:, 0], best.state

    rows = ActiveCaptions.every(search.images, 1, search.device)
    return unroll(next_words, rows, search.start(rows), max_length)


def _draw_captions(search: PolicySearch, max_length: int, temperature: float) -> Tensor:
    def next_words(rows: ActiveCaptions, words: Tensor, state: State) -> tuple[Tensor, State]:
        log_probs, state = search.log_probs(rows, words, state)
        return draw((log_probs / temperature).softmax(1)), state

    rows = ActiveCaptions.every(search.images, 1, search.device)
    return unroll(next_words, rows, search.start(rows), max_length)
