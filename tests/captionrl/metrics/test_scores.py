"""`score_captions` on text, and the bootstrap."""

import random
import subprocess
import sys

import numpy as np
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from captionrl.errors import UserError
from captionrl.metrics import Scores, corpus, score_captions
from captionrl.metrics.bootstrap import paired_bootstrap
from captionrl.metrics.scores import BLEU_NAMES
from captionrl.text.tokenizer import tokenize

WORDS = ["A", "dog", "cat's", "runs,", "on", "(red)", "2 1/2", "grass."]


def random_captions(seed, images=40):
    rng = random.Random(seed)

    def caption():
        return " ".join(rng.choices(WORDS, k=rng.randint(0, 12)))

    return [caption() for _ in range(images)], [[caption() for _ in range(rng.randint(1, 7))] for _ in range(images)]


@pytest.mark.parametrize("pairs_per_batch", [2000, 2_000_000])
@pytest.mark.parametrize("seed", range(3))
def test_equals_pycocoevalcap_with_empty_captions_and_fractions(seed, pairs_per_batch, monkeypatch):
    monkeypatch.setattr(corpus, "_WORD_PAIRS_PER_BATCH", pairs_per_batch)
    predictions, references = random_captions(seed)
    predictions[0], references[0] = "", ["?", "a dog"]
    gts = {image: [" ".join(tokenize(text)) for text in texts] for image, texts in enumerate(references)}
    res = {image: [" ".join(tokenize(text))] for image, text in enumerate(predictions)}
    expected = dict(zip(BLEU_NAMES, zip(*Bleu().compute_score(gts, res), strict=True), strict=True))
    expected |= {"ROUGE-L": Rouge().compute_score(gts, res), "CIDEr": Cider().compute_score(gts, res)}

    scores = score_captions(predictions, references)

    for name, (whole, per_image) in expected.items():
        assert scores.corpus[name] == pytest.approx(whole, abs=1e-9)
        assert scores.per_image[name] == pytest.approx(list(per_image), abs=1e-9)


def test_one_image_has_cider_zero_and_says_why():
    scores = score_captions(["a dog runs on grass"], [["A dog runs on grass."]])
    assert (scores.corpus["CIDEr"], scores.corpus["ROUGE-L"]) == (0, 1)
    assert "one image" in scores.notes[0]


def test_nothing_but_empty_captions():
    scores = score_captions(["", "."], [["!"], ["?"]])
    assert scores.corpus["CIDEr"] == scores.corpus["BLEU-1"] == scores.corpus["length"] == 0


def test_diagnostics():
    scores = score_captions(["A dog with a", "a cat.", "A cat", ""], [["a pet"]] * 4, metrics=[])
    assert scores.corpus == {"length": 2.0, "distinct": 0.75, "bad-endings": 0.25, "repeats": 0.0}
    assert scores.notes == ["Predictions without any word: 1 of 4."]


def test_chinese_is_scored_by_character():
    scores = score_captions(["一只黑狗", "两个孩子"], [["一只白狗"], ["两个孩子"]], "bleu")
    assert scores.corpus["BLEU-1"] == pytest.approx(7 / 8)
    assert "by character" in scores.notes[0]


def test_unsegmented_predictions_for_segmented_references_get_a_note():
    assert "Segment both" in score_captions(["一只黑狗"], [["一只 黑 狗"]], "bleu").notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"], [["a"]], "bleu,cidr"), "Did you mean 'cider'"),
        ((["a", "b"], [["a"]]), "2 predictions but references for 1"),
        ((["a"], ["a dog"]), r"references\[0\] must be a list"),
        ((["a", "b"], [["a"], []]), r"references\[1\] must be a list"),
        (([None], [["a"]]), "list of strings"),
        (([], []), "no captions"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        score_captions(*arguments)


def test_scoring_does_not_wait_for_slow_imports():
    code = "import sys, experiments.scoring; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torchmetrics", "torchvision", "pytorch_lightning", "scipy"} & set(loaded)


def test_bootstrap_finds_no_difference_between_equal_predictions():
    scores = score_captions(*random_captions(0))
    for difference in paired_bootstrap(scores, scores, resamples=100).values():
        assert (difference.difference, difference.low, difference.high, difference.p) == pytest.approx((0, 0, 0, 1))


def test_bootstrap_differences_are_those_of_the_corpus_scores():
    predictions, references = random_captions(0)
    better, worse = (
        score_captions([texts[0] for texts in references], references),
        score_captions(predictions, references),
    )
    comparison = paired_bootstrap(better, worse, resamples=199)
    assert list(comparison) == [*BLEU_NAMES, "ROUGE-L", "CIDEr"]
    for name, found in comparison.items():
        assert found.difference == pytest.approx(better.corpus[name] - worse.corpus[name])
        assert 0 < found.low < found.difference < found.high
        assert found.p == pytest.approx(0.01)


def test_bootstrap_interval_is_that_of_the_paired_differences():
    generator = np.random.default_rng(0)
    difficulty, gain = generator.normal(0, 10, 400), generator.normal(0.05, 1, 400)
    first, second = (Scores(per_image={"CIDEr": list(values)}) for values in (difficulty + gain, difficulty))
    found = paired_bootstrap(first, second)["CIDEr"]
    margin = 1.96 * gain.std() / 20
    assert (found.low, found.high) == pytest.approx((gain.mean() - margin, gain.mean() + margin), abs=0.01)


@pytest.mark.parametrize(
    ("references", "has_note"),
    [
        ([["a dog runs"], ["a dog runs"]], True),
        ([["A dog runs.", "a cat"], ["a cat", "a dog runs", "a dog"]], True),
        ([["a dog runs"], ["a dog runs", "runs a"]], False),
    ],
)
def test_cider_says_why_it_is_zero_when_no_ngram_is_rare(references, has_note):
    scores = score_captions(["a dog runs", "runs a"], references)
    assert (scores.corpus["CIDEr"] == 0) is has_note
    assert any("every image has the same references" in note for note in scores.notes) is has_note
    assert score_captions(["a dog runs", "runs a"], references, "bleu").notes == []


def test_accents_score_the_same_in_either_unicode_form():
    composed = ["un caf\xe9 pr\xe8s du lac", "deux \xe9l\xe8ves sur la route"]
    decomposed = ["un cafe\u0301 pre\u0300s du lac", "deux e\u0301le\u0300ves sur la route"]
    for predictions, references in ((composed, decomposed), (decomposed, composed)):
        assert score_captions(predictions, [[text] for text in references]).corpus["CIDEr"] == pytest.approx(10)
