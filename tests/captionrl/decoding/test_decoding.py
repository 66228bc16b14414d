import itertools
import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from captionrl.decoding import DecodeSettings, Ensemble, decode, decode_candidates, risk
from captionrl.decoding.beam import beam_search
from captionrl.decoding.decode import greedy_search
from captionrl.decoding.search import LookaheadSearch, PolicySearch
from captionrl.errors import UserError
from captionrl.networks.base import Shapes
from captionrl.networks.decoders import DECODERS, Decoder, DecoderSettings, Step
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import Distribution
from captionrl.policies.sampling import draw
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
    samples = Bigrams({BOS: {A: 0.5, B: 0.5}, A: {A: 1}, B: {X: 1}, X: {EOS: 1}}).sample(one_image(), 20, 5)
    assert {tuple(row) for row in samples.tokens[0].tolist()} == {(A, A, A, A, A), (B, X, EOS, PAD, PAD)}
    assert_close(samples.log_probs[0], torch.tensor([math.log(0.5), 0, 0, 0, 0]).expand(20, 5))


@pytest.mark.parametrize("settings", [{}, {"beam_size": 3}, {"sample": True}, {"risk_samples": 4}])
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
    assert torch.equal(beam_search(search, 1, 6)[:, 0], greedy_search(search, 6))


@torch.no_grad()
@pytest.mark.parametrize("beta", [0.0, 0.2, 0.6, 0.9])
@pytest.mark.parametrize("k", [1, 3])
def test_pruned_lookahead_equals_the_full_scan(beta, k):
    search, decoder, guide, features = searches(beta)
    rows, words = ActiveCaptions.every(12, 1, search.device), torch.tensor([EOS, *range(4, 40)])
    state = search.best(rows, torch.full((12,), BOS), search.start(rows), k).state
    pruned = search.best(rows, torch.full((12,), A), state, k)
    every = torch.stack([torch.full_like(words, A), words], 1).expand(12, -1, -1)
    scores, places = word_scores(decoder, guide, features, every, beta)[..., 1].topk(k)
    assert torch.equal(pruned.tokens, words[places])
    assert_close(pruned.scores, scores)


@torch.no_grad()
def test_lookahead_changes_captions():
    search, decoder, _, features = searches(0.3)
    assert parts.trimmed(greedy_search(search, 6)) != parts.trimmed(greedy_search(PolicySearch(decoder, features), 6))


@torch.no_grad()
@pytest.mark.parametrize("beta", [1.0, 0.3])
@pytest.mark.parametrize("penalty", [0, 0.7, 2, -1])
def test_a_beam_that_holds_everything_finds_the_best_caption(beta, penalty):
    search, decoder, guide, features = searches(beta, vocabulary=7)
    decoder.head.bias[EOS] = -1
    every = [[*words, EOS] for length in range(4) for words in itertools.product(range(4, 7), repeat=length)]
    totals = word_scores(decoder, guide, features, parts.grouped([every] * 12), beta).sum(-1)
    merits = totals / torch.tensor([len(caption) ** penalty for caption in every])
    assert parts.trimmed(beam_search(search, 110, 4, penalty)[:, 0]) == [every[best] for best in merits.argmax(1)]


def test_a_length_penalty_waits_for_a_caption_that_is_behind():
    """Ending at once scores log 0.6 = −0.51. The other starts at log 0.4 = −0.92, which over four tokens is −0.23."""
    decoder = Bigrams({BOS: {EOS: 0.6, A: 0.4}, A: {B: 1}, B: {X: 1}, X: {EOS: 1}})
    assert caption(decoder, beam_size=2) == [EOS]
    assert caption(decoder, beam_size=2, length_penalty=1) == [A, B, X, EOS]


def slow_diverse_beams(totals_of, words, size, groups, diversity, penalty, max_length):
    """One image, every word tried, and no early stop."""
    beams, ended = [[[]] for _ in range(groups)], [[] for _ in range(groups)]
    for _ in range(max_length):
        taken = Counter()
        for group in range(groups):
            longer = [[*beam, word] for beam in beams[group] for word in words]
            options = list(zip(totals_of(longer), longer, strict=True)) if longer else []
            kept = sorted(options, key=lambda option: diversity * taken[option[1][-1]] - option[0])[:size]
            taken.update(beam[-1] for _, beam in kept)
            ended[group] += [(total / len(beam) ** penalty, beam) for total, beam in kept if beam[-1] == EOS]
            beams[group] = [beam for _, beam in sorted(kept, reverse=True) if beam[-1] != EOS]
    best = [max(ended[group]) if ended[group] else (-math.inf, beams[group][0]) for group in range(groups)]
    return [beam for _, beam in sorted(best, key=lambda entry: -entry[0])]


@torch.no_grad()
@pytest.mark.parametrize(
    ("size", "groups", "diversity", "penalty", "beta"),
    [(1, 4, 0.5, 0, 1), (2, 3, 0.8, 0, 1), (3, 2, 5, 1, 1), (2, 2, 0.3, 0.7, 0.5), (3, 1, 0, 1, 1), (2, 1, 0, 1, 0.3)],
)
def test_beams_equal_a_plain_search_that_never_stops_early(size, groups, diversity, penalty, beta):
    search, decoder, guide, features = searches(beta, images=6, vocabulary=14)
    found = beam_search(search, size * groups, 5, penalty, groups, diversity)
    for image, captions in enumerate(found):
        alone = {name: type(level)(level.vectors[image, None]) for name, level in features.items()}

        def totals_of(captions, alone=alone):
            return word_scores(decoder, guide, alone, parts.grouped([captions]), beta).sum(-1)[0].tolist()

        expected = slow_diverse_beams(totals_of, [EOS, *range(4, 14)], size, groups, diversity, penalty, 5)
        assert parts.trimmed(captions) == expected


def test_diverse_groups_give_different_captions():
    decoder = Bigrams({BOS: {A: 0.5, B: 0.3, X: 0.2}, A: {EOS: 1}, B: {EOS: 1}, X: {EOS: 1}})
    for diversity, firsts in ((0, [A, A, A]), (0.6, [A, A, B]), (2, [A, B, X])):
        settings = DecodeSettings(3, max_length=3, beam_groups=3, diversity=diversity)
        assert decode_candidates(decoder, one_image(), settings)[0, :, 0].tolist() == firsts


def test_an_ensemble_averages_probabilities_and_not_their_logarithms():
    """A has a mean of 0.45 and B of 0.35, but the second model all but rules A out."""
    ends = {A: {EOS: 1}, B: {EOS: 1}, X: {EOS: 1}}
    members = [Bigrams({BOS: {A: 0.89, B: 0.1, X: 0.01}} | ends), Bigrams({BOS: {A: 0.01, B: 0.6, X: 0.39}} | ends)]
    assert caption(Ensemble(members)) == caption(Ensemble(members[::-1]), beam_size=2) == [A, EOS]


@torch.no_grad()
def test_an_ensemble_of_every_decoder_keeps_each_members_state():
    members, features = [parts.decoder(name, 7) for name in DECODERS], parts.stacked(parts.regions())
    every = [[*words, EOS] for length in range(3) for words in itertools.product(range(4, 7), repeat=length)]
    captions = parts.grouped([every] * 3)
    totals = torch.stack([member.score(features, captions).exp() for member in members]).mean(0).log().sum(-1)
    best = (totals / captions.count_nonzero(-1) ** 2).argmax(1)
    found = decode(Ensemble(members), features, DecodeSettings(40, max_length=3, length_penalty=2))
    assert parts.trimmed(found) == [every[index] for index in best] and found.shape[1] == 3


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_samples_follow_the_tempered_distribution(temperature):
    decoder = Bigrams({BOS: {A: 0.7, B: 0.3}, A: {X: 0.2, EOS: 0.8}, B: {X: 0.9, EOS: 0.1}})
    a, x_after_a, x_after_b = (1 / (1 + ((1 - p) / p) ** (1 / temperature)) for p in (0.7, 0.2, 0.9))
    expected = {(A, X): a * x_after_a, (A, EOS): a * (1 - x_after_a), (B, X): (1 - a) * x_after_b}
    settings = DecodeSettings(sample=True, max_length=2, temperature=temperature)
    for tokens in (
        decode(decoder, parts.stacked(parts.regions([1]) * 4000), settings),
        risk.fixed_samples(decoder, one_image(), 4000, 2, Distribution(temperature), seed=0)[0],
    ):
        counts = Counter(map(tuple, tokens.tolist()))
        assert {words: counts[words] / 4000 for words in expected} == pytest.approx(expected, abs=0.025)


@torch.no_grad()
@pytest.mark.parametrize("name", DECODERS)
def test_samples_that_share_prefixes_are_those_of_their_own_noise(name):
    decoder, features = parts.decoder(name), parts.stacked(parts.regions())
    tokens = risk.fixed_samples(decoder, features, 16, 4, Distribution(0.8), seed=3).flatten(0, 1)
    search, rows, generator = PolicySearch(decoder, features), ActiveCaptions.every(3, 16, "cpu"), torch.Generator()
    state, words = search.start(rows), torch.full((48,), BOS)
    generator.manual_seed(3)
    for column in tokens.T:
        log_probs, state = search.log_probs(rows, words, state)
        gumbel = -(-torch.rand(16, 12, generator=generator).log()).log()
        words = (log_probs / 0.8 + gumbel.repeat(3, 1)).argmax(1)
        assert torch.equal(words[column != PAD], column[column != PAD])


def plain_cider(candidate, reference, vocabulary):
    def vector(tokens, order):
        grams = Counter(zip(*(tokens[shift:] for shift in range(order)), strict=False))
        ranks = {gram: math.prod(max(1, token - UNK) for token in gram) for gram in grams}
        return {gram: count * math.log(min(ranks[gram], vocabulary)) for gram, count in grams.items()}

    total = 0
    for order in range(1, 5):
        mine, theirs = vector(candidate, order), vector(reference, order)
        overlap = sum(min(value, theirs.get(gram, 0)) * theirs.get(gram, 0) for gram, value in mine.items())
        total += overlap / (math.hypot(*mine.values()) * math.hypot(*theirs.values()) or 1)
    return 2.5 * total * math.exp(-((len(candidate) - len(reference)) ** 2) / 72)


@torch.no_grad()
def test_minimum_risk_ranks_by_mean_cider_against_the_other_samples(monkeypatch):
    monkeypatch.setattr(risk, "WORD_PAIRS_AT_ONCE", 2000)
    _, decoder, guide, features = searches(0.5, images=4, vocabulary=9)
    decoder.head.bias[EOS] = -1
    settings = DecodeSettings(2, 0.5, max_length=7, beam_groups=2)
    searched = decode_candidates(decoder, features, settings, guide)
    samples = risk.fixed_samples(decoder, features, 12, 7, Distribution(), seed=0)
    ranked = decode_candidates(decoder, features, settings.changed({"risk_samples": 12}), guide)
    for found, drawn, result in zip(*(map(parts.trimmed, each) for each in (searched, samples, ranked)), strict=True):
        pairs = [(one, drawn) for one in found] + [(one, drawn[:i] + drawn[i + 1 :]) for i, one in enumerate(drawn)]
        gains = [sum(plain_cider(one, other, 9) for other in others) / len(others) for one, others in pairs]
        computed = risk.expected_cider(parts.grouped([found + drawn])[0], 12, risk.RankIdf(9))
        assert computed.tolist() == pytest.approx(gains, abs=1e-4)
        assert sorted(result) == sorted(found + drawn) and result[0] == pairs[gains.index(max(gains))][0]


def test_minimum_risk_prefers_the_consensus_to_the_likeliest_caption():
    decoder = Bigrams({BOS: {A: 0.3, B: 0.25, X: 0.25, Y: 0.2}, A: {EOS: 1}, B: {Y: 1}, X: {Y: 1}, Y: {EOS: 1}})
    assert caption(decoder, beam_size=4) == [A, EOS]
    assert caption(decoder, beam_size=4, risk_samples=256)[-2:] == [Y, EOS]


def test_minimum_risk_depends_on_its_seed_alone(monkeypatch):
    decoder, images = Ensemble([parts.decoder("haf"), parts.decoder("fed-lstm")]), parts.regions([3, 5, 2, 4, 3])

    def candidates(images, seed=0):
        settings = DecodeSettings(max_length=6, risk_samples=8, risk_seed=seed)
        return decode_candidates(decoder, parts.stacked(images), settings)

    before, together = torch.get_rng_state(), candidates(images)
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(together, torch.cat([candidates([image]) for image in images]))
    assert not torch.equal(together, candidates(images, seed=1))
    monkeypatch.setattr(risk, "SAMPLES_AT_ONCE", 16)
    assert torch.equal(together, candidates(images[::-1]).flip(0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"length_penalty": 1}, "length_penalty has no effect without a beam_size"),
        ({"beam_size": 4, "beam_groups": 3}, "multiple of beam_groups"),
        ({"beam_size": 4, "diversity": 1}, "diversity has no effect without beam_groups"),
        ({"temperature": 0.5}, "without sample=true or risk_samples"),
        ({"sample": True, "temperature": 0}, "temperature must be between"),
        ({"sample": True, "risk_samples": 8}, "does not go with minimum risk"),
        ({"sample": True, "beta": 0.5}, "cannot look ahead"),
        ({"risk_samples": 1}, "2 or more"),
        ({"risk_samples": 2.5}, "whole number"),
    ],
)
def test_settings_that_do_not_combine_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        DecodeSettings().changed(changes)


def test_switching_a_stored_method_off_takes_its_settings_along():
    stored = DecodeSettings(4, length_penalty=1, beam_groups=2, diversity=1, risk_samples=8, temperature=0.7)
    assert stored.changed({"beam_size": 1}) == DecodeSettings(risk_samples=8, temperature=0.7)
    assert stored.changed({"risk_samples": 0, "beam_groups": 1}) == DecodeSettings(4, length_penalty=1)
