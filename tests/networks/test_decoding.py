import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from captionrl.decoding import DecodeSettings, decode, sample
from captionrl.decoding.beam import beam_search
from captionrl.decoding.decode import greedy_search
from captionrl.decoding.sampling import draw
from captionrl.decoding.search import LookaheadSearch, PolicySearch
from captionrl.networks.base import Shapes
from captionrl.networks.decoders import Decoder, DecoderSettings, Step
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import Rows
from captionrl.text.special import BOS, EOS, PAD, UNK
from tests import parts
from tests.parts import A, B

X, Y = 6, 7


class Bigrams(Decoder):
    """The next word's probabilities follow from the last word, by a table."""

    def __init__(self, table):
        super().__init__(DecoderSettings(width=8, dropout=0), Shapes(8, {}))
        self.head.load_state_dict({"weight": torch.eye(8), "bias": torch.zeros(8)})
        self.table = torch.full((8, 8), -100.0)
        for last, following in table.items():
            for word, probability in following.items():
                self.table[last, word] = math.log(probability)

    def encode(self, features):
        return None

    def start(self, memory, rows):
        return (rows.slot,)

    def step(self, memory, rows, words, state):
        return Step(self.table[words], state)


def one_image():
    return parts.stacked(parts.regions([1]))


def caption(decoder, **settings):
    return parts.trimmed(decode(decoder, one_image(), DecodeSettings(**{"max_length": 5} | settings)))[0]


def test_a_beam_finds_what_greedy_misses():
    ends = {EOS: 1}
    decoder = Bigrams({BOS: {A: 0.6, B: 0.4}, A: {X: 0.4, Y: 0.3, EOS: 0.3}, B: {EOS: 0.9, X: 0.1}, X: ends, Y: ends})
    assert caption(decoder) == [A, X, EOS]
    assert caption(decoder, beam_size=2) == [B, EOS]
    assert caption(decoder, beam_size=50) == [B, EOS]  # wider than the vocabulary


@pytest.mark.parametrize("beam_size", [1, 2])
def test_a_model_that_never_stops_gives_a_caption_without_eos(beam_size):
    endless = {A: 0.7, B: 0.3}
    assert caption(Bigrams({BOS: endless, A: endless, B: endless}), beam_size=beam_size) == [A] * 5


def test_a_cut_off_sample_has_no_eos_and_padding_has_no_log_probability():
    samples = sample(Bigrams({BOS: {A: 0.5, B: 0.5}, A: {A: 1}, B: {X: 1}, X: {EOS: 1}}), one_image(), 20, 5)
    assert {tuple(row) for row in samples.tokens[0].tolist()} == {(A, A, A, A, A), (B, X, EOS, PAD, PAD)}
    assert_close(samples.log_probs[0], torch.tensor([math.log(0.5), 0, 0, 0, 0]).expand(20, 5))


@pytest.mark.parametrize("settings", [{}, {"beam_size": 3}, {"sample": True}])
def test_special_tokens_are_never_generated(settings):
    assert caption(Bigrams({BOS: {UNK: 0.9, PAD: 0.05, BOS: 0.04, A: 0.01}, A: {EOS: 1}}), **settings) == [A, EOS]


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0, 0.5, 0, 0.1, 0.4, 0])
    counts = draw(probabilities.expand(50_000, -1)).bincount(minlength=6)
    assert_close(counts / 50_000, probabilities, atol=0.01, rtol=0)
    assert counts[probabilities == 0].sum() == 0


def searches(beta, images=12, vocabulary=40):
    decoder, features = parts.decoder("fed-lstm", vocabulary), parts.stacked(parts.regions([1] * images))
    guide = parts.judge(EmbeddingNetwork, vocabulary, width=3)  # narrow, so its cosines vary widely
    guide.caption_map.weight.data.mul_(10)
    search = PolicySearch(decoder, features) if beta == 1 else LookaheadSearch(decoder, features, guide, beta)
    return search, decoder, guide, features


def word_scores(decoder, guide, features, captions, beta):
    """Eq. 9 for each token of (B, S, T) captions."""
    confidence = guide.prefix_similarity(features, captions)[..., 1:]
    return beta * decoder.score(features, captions) + (1 - beta) * confidence


@torch.no_grad()
@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_a_beam_of_one_is_greedy(beta):
    search, *_ = searches(beta)
    assert torch.equal(beam_search(search, 1, 6), greedy_search(search, 6))


@torch.no_grad()
@pytest.mark.parametrize("beta", [0.0, 0.2, 0.6, 0.9])
@pytest.mark.parametrize("k", [1, 3])
def test_pruned_lookahead_equals_the_full_scan(beta, k):
    search, decoder, guide, features = searches(beta)
    rows, words = Rows.every(12, 1, search.device), torch.tensor([EOS, *range(4, 40)])
    state = search.best(rows, torch.full((12,), BOS), search.start(rows), k).state
    pruned = search.best(rows, torch.full((12,), A), state, k)
    every = torch.stack([torch.full_like(words, A), words], 1).expand(12, -1, -1)
    scores, places = word_scores(decoder, guide, features, every, beta)[..., 1].topk(k)
    assert torch.equal(pruned.words, words[places])
    assert_close(pruned.scores, scores)


@torch.no_grad()
def test_lookahead_changes_captions():
    search, decoder, _, features = searches(0.3)
    assert parts.trimmed(greedy_search(search, 6)) != parts.trimmed(greedy_search(PolicySearch(decoder, features), 6))


@torch.no_grad()
@pytest.mark.parametrize("beta", [1.0, 0.3])
def test_a_beam_that_holds_everything_finds_the_best_caption(beta):
    search, decoder, guide, features = searches(beta, vocabulary=7)
    decoder.head.bias[EOS] = -1
    every = [[*words, EOS] for length in range(4) for words in itertools.product(range(4, 7), repeat=length)]
    totals = word_scores(decoder, guide, features, parts.grouped([every] * 12), beta).sum(-1)
    assert parts.trimmed(beam_search(search, 110, 4)) == [every[best] for best in totals.argmax(1)]
