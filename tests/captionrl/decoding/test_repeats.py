import itertools

import pytest

from captionrl.decoding import DecodeSettings, decode, decode_candidates
from captionrl.decoding.repeats import RepeatRule
from captionrl.metrics.diagnostics import says_twice_in_a_row
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.text.special import BOS, EOS, PAD
from tests import parts
from tests.captionrl.decoding.test_decoding import Bigrams, X, Y, caption
from tests.parts import A, B


def repeats_an_ngram(tokens, size):
    ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return len(set(ngrams)) < len(ngrams)


def is_doubled(tokens):
    return any(tokens[i:j] == tokens[j : 2 * j - i] for i, j in itertools.combinations(range(len(tokens)), 2))


def test_the_rules_and_the_diagnostic_are_their_definitions_on_every_short_caption():
    captions = [list(each) for length in range(1, 8) for each in itertools.product((A, B, X), repeat=length)]
    padded, doubled = parts.grouped([captions])[0], list(map(is_doubled, captions))
    assert RepeatRule(None, True).is_broken(padded, PAD).tolist() == doubled
    assert list(map(says_twice_in_a_row, captions)) == doubled
    for size in (1, 2, 3):
        assert RepeatRule(size, False).is_broken(padded, PAD).tolist() == [repeats_an_ngram(c, size) for c in captions]


def test_only_the_word_that_would_complete_a_repeat_is_banned():
    decoder = Bigrams({BOS: {A: 1}, A: {B: 0.9, Y: 0.1}, B: {A: 0.9, EOS: 0.1}, Y: {EOS: 1}})
    assert caption(decoder) == [A, B, A, B, A]
    assert caption(decoder, allow_doubling=False) == caption(decoder, no_repeat_ngram=2) == [A, B, A, Y, EOS]
    assert caption(decoder, no_repeat_ngram=1) == [A, B, EOS]


@pytest.mark.parametrize(
    "method",
    [{}, {"beam_size": 3}, {"beam_size": 4, "beam_groups": 2}, {"beta": 0.5}, {"sample": True}, {"risk_samples": 6}],
)
def test_no_way_of_decoding_breaks_a_rule(method):
    decoder, features = parts.decoder("attention", 8), parts.stacked(parts.regions([3] * 12))
    decoder.head.bias.data[EOS], guide = -1e4, parts.judge(EmbeddingNetwork, 8)

    def captions(**rule):
        return parts.trimmed(decode(decoder, features, DecodeSettings(max_length=7, **method, **rule), guide))

    assert any(map(is_doubled, captions())) and not any(map(is_doubled, captions(allow_doubling=False)))
    assert not any(repeats_an_ngram(each, 2) for each in captions(no_repeat_ngram=2))


@pytest.mark.parametrize("method", [{"sample": True}, {"risk_samples": 30}])
@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.7}])
def test_top_k_and_top_p_leave_out_the_unlikely_words(method, cut):
    decoder = Bigrams({BOS: {A: 0.4, B: 0.35, X: 0.25}, **{word: {EOS: 1} for word in (A, B, X)}})
    features = parts.stacked(parts.regions([1] * 40))

    def first_words(**settings):
        drawn = decode_candidates(decoder, features, DecodeSettings(max_length=2, **method, **settings))
        return set(drawn[..., 0].flatten().tolist())

    assert first_words() == {A, B, X} and first_words(**cut) == {A, B}
