import math
import random
from pathlib import Path

import pytest
import torch
from pycocoevalcap.cider.cider import Cider
from torch.testing import assert_close

from captionrl.errors import UserError
from captionrl.networks.sentence import SentenceNetwork
from captionrl.text.special import EOS, UNK
from datamodules.corpus import Corpus
from datamodules.loading import BatchIndices, BatchReader
from datamodules.records import ImageRecord
from rewards.learned import SentenceReward
from rewards.mix import RewardMix, Term
from rewards.registry import RewardSettings, find_reward
from tests import parts
from tests.parts import A, B, C, D

DOGS = [
    ["a dog on a bed with a toy", "a dog on a bed with a ball", "a dog on a bed"],
    ["a man rides a horse"],
    ["two cats sleep indoors"],
]


class Data:
    def __init__(self, references, min_count=1):
        self.images = [ImageRecord(i, Path(), captions, "train") for i, captions in enumerate(references)]
        self.corpus = Corpus.build(self.images, min_count)
        self.ids = {word: number for number, word in enumerate(self.corpus.vocabulary.words, 4)}

    def rollout(self, captions, end=(EOS,)):
        """`captions` maps an image to its samples."""
        batch = BatchReader(self.images, self.corpus, {})[BatchIndices(list(captions), slice(0, len(captions)))]
        tokens = [[[*(self.ids.get(w, UNK) for w in text.split()), *end] for text in own] for own in captions.values()]
        return parts.rollout(parts.grouped(tokens), batch, self.corpus.vocabulary)

    def reward(self, name, **settings):
        return find_reward(name).make(RewardSettings(), self.corpus, None, **settings)


def test_eos_stops_a_fragment_from_winning():
    data = Data(DOGS)
    rollout = data.rollout({0: ["a dog on a bed with a", "a dog on a bed with a toy"]})
    assert data.reward("cider")(rollout).tolist() == pytest.approx([7.3643, 7.5923], abs=1e-4)
    assert data.reward("cider", eos=False)(rollout).tolist() == pytest.approx([8.4592, 8.2042], abs=1e-4)


def test_a_cut_off_caption_earns_nothing_for_eos():
    data, caption = Data(DOGS), {0: ["a dog on a bed"]}
    assert data.reward("cider")(data.rollout(caption, end=())) < data.reward("cider")(data.rollout(caption))


def test_cider_equals_pycocoevalcap_with_long_references_and_rare_words():
    rng = random.Random(0)

    def sentence(longest, rare):
        words = (f"rare{rng.randrange(1500)}" if rng.random() < rare else rng.choice("bcdefg") * 2 for _ in range(40))
        return " ".join(list(words)[: rng.randint(1, longest)])

    references = [[sentence(30, 0.1) for _ in range(rng.choice((1, 5, 7)))] for _ in range(40)]
    references[3][0], references[9][0] = (" ".join(sentence(30, 0) for _ in range(n)) for n in (6, 20))
    data, captions = Data(references, min_count=5), [sentence(16, 0) for _ in references]
    assert len(data.ids) == 6
    _, expected = Cider().compute_score(
        {i: [f"{text} EOS" for text in own] for i, own in enumerate(references)},
        {i: [f"{text} EOS"] for i, text in enumerate(captions)},
    )
    reward = data.reward("cider")
    assert reward(data.rollout({i: [text] for i, text in enumerate(captions)})).tolist() == pytest.approx(
        expected, abs=1e-5
    )
    assert float(reward(data.rollout({7: [captions[7]]}))) == pytest.approx(
        expected[7], abs=1e-5
    )  # without batch mates


def test_unk_earns_no_credit_for_a_rare_word():
    data = Data([["zebra"], ["yak"], ["cat", "cat"]], min_count=2)
    assert data.reward("cider", eos=False)(data.rollout({0: ["zebra"]})) == 0


def test_bleu_and_rouge_rewards():
    data = Data(DOGS)
    rollout = data.rollout({1: ["a man rides a horse", "a man rides a dog"]})
    bleu = (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert data.reward("bleu", eos=False)(rollout).tolist() == pytest.approx([1, bleu], abs=1e-5)
    assert data.reward("rouge")(rollout).tolist() == pytest.approx([1, 5 / 6], abs=1e-5)


def test_sn_reward_is_minus_the_hinge_against_the_hardest_other_reference():
    network = parts.judge(SentenceNetwork)
    references = [[[A, B, EOS], [C, EOS]], [[D, D, EOS]], [[B, EOS], [A, A, C, EOS]]]
    candidates = [[[A, EOS]], [[D, B, EOS]], [[EOS]]]
    rewards = SentenceReward(network, 0.2)(parts.rollout(parts.grouped(candidates), parts.batch(references), None))
    embedded = [network.embed_references(parts.grouped([own])[0]) for own in references]
    for image, (candidate,) in enumerate(candidates):
        s = network.embed_candidates(torch.tensor([candidate]))[0]
        hardest = (torch.cat(embedded[:image] + embedded[image + 1 :]) @ s).max()
        assert_close(rewards[image], -(0.2 + hardest - embedded[image] @ s).relu().mean())


def test_a_users_reward_sees_one_entry_per_caption_and_weights_apply_as_written():
    def short(rollout):
        assert rollout.captions == ["a dog", "a bed with a toy", "two cats", ""]
        assert rollout.references == [DOGS[0], DOGS[0], DOGS[2], DOGS[2]]
        assert rollout.image_ids == [0, 0, 2, 2]
        lengths = [-len(caption.split()) for caption in rollout.captions]
        rollout.captions.clear()  # must not reach the next reward
        rollout.references[0].clear()
        return lengths

    rollout = Data(DOGS).rollout({0: ["a dog", "a bed with a toy"], 2: ["two cats", ""]})
    assert RewardMix({"one": Term(short, 2), "two": Term(short, 0.5)})(rollout).total.tolist() == [[-5, -12.5], [-5, 0]]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError.*test_rewards.py, line"),
        (lambda _: [1.0], "one number per caption: 2, not 1"),
        (lambda _: 1.0, r"one number per caption: 2, not shape \(\)"),
        (lambda _: [[1, 2], [1]], r"gave 1 for the words \[.two., .cats.\]"),
        (lambda _: [[1, 2], [1, math.nan]], "NaN for image 2"),
        (lambda _: None, "list of numbers, not None"),
        (lambda _: ["high", "low"], "list of numbers"),
        (lambda _: [0.0, math.nan], "NaN for image 2, caption 'two cats'"),
        (lambda _: [-math.inf, 0], "-inf for image 0"),
    ],
)
def test_a_bad_reward_is_named(reward, message):
    with pytest.raises(UserError, match=f"'mine'.*{message}"):
        RewardMix({"mine": Term(reward, 1)})(Data(DOGS).rollout({0: ["a dog"], 2: ["two cats"]}))


@pytest.mark.parametrize("name", ["cider", "bleu"])
def test_a_fault_in_a_built_in_reward_keeps_its_traceback(name, monkeypatch):
    data = Data(DOGS)
    monkeypatch.setattr("rewards.overlap._arguments", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        RewardMix({name: Term(data.reward(name), 1)})(data.rollout({0: ["a dog"]}))
