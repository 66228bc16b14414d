"""The tokeniser and the scores beside pycocoevalcap, on COCO and Flickr8k."""

import os
import re
import shutil
from pathlib import Path

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from captionrl.metrics import score_captions
from captionrl.metrics.scores import BLEU_NAMES
from captionrl.text.tokenizer import detokenize, tokenize, tokenize_all
from datamodules.annotations import read_references
from experiments.evaluation.predictions import read_predictions
from experiments.scoring import score_files

pytestmark = pytest.mark.real_data
needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="needs Java")

PUBLISHED = {
    "BLEU-1": 0.8212815745,
    "BLEU-2": 0.6731916070,
    "BLEU-3": 0.5298661599,
    "BLEU-4": 0.4088739978,
    "ROUGE-L": 0.6012515691,
    "CIDEr": 1.3816005415,
}
PUBLISHED_METEOR = 0.3019069868


@pytest.fixture(scope="module")
def data():
    return Path(os.environ["CAPTIONRL_DATA"])


@pytest.fixture(scope="module")
def coco(data):
    return data / "coco/puret_test_predictions.json", data / "coco/karpathy_test_references.json"


@pytest.fixture(scope="module")
def all_captions(data, coco):
    records = read_references(coco[1]) + read_references(data / "flickr8k/Flickr8k_text/Flickr8k.token.txt")
    return [text for record in records for text in record.captions] + [text for _, text in read_predictions(coco[0])]


def official_tokens(captions_by_image):
    return PTBTokenizer().tokenize(
        {i: [{"caption": text} for text in texts] for i, texts in enumerate(captions_by_image)}
    )


def test_published_coco_scores(coco):
    corpus = score_files(*coco).corpus
    assert {name: corpus[name] for name in PUBLISHED} == pytest.approx(PUBLISHED, abs=1e-9)


@needs_java
def test_published_meteor_in_a_decimal_comma_locale(coco, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
    assert score_files(*coco, "meteor").corpus["METEOR"] == pytest.approx(PUBLISHED_METEOR, abs=1e-9)


@needs_java
def test_every_caption_gets_the_official_tokens(all_captions):
    assert len(all_captions) > 70_000
    rows = zip(all_captions, map(" ".join, tokenize_all(all_captions)), official_tokens([all_captions])[0], strict=True)
    assert [row for row in rows if row[1] != row[2]] == []


def test_every_caption_reads_back_after_detokenising(all_captions):
    for tokens in tokenize_all(all_captions):
        if tokens and re.fullmatch(r"[a-z]\.", tokens[-1]):  # a final initial's stop now ends the sentence
            assert tokenize(detokenize(tokens)) == [*tokens[:-1], tokens[-1][0]]
        else:
            assert tokenize(detokenize(tokens)) == tokens


@needs_java
def test_each_image_scores_as_in_pycocoevalcap(coco):
    # People's captions have the punctuation that a model's lack.
    captions = [record.captions for record in read_references(coco[1])]
    predictions, references = [texts[0] for texts in captions], [texts[1:] for texts in captions]
    gts, res = official_tokens(references), official_tokens([[text] for text in predictions])
    expected = dict(zip(BLEU_NAMES, Bleu().compute_score(gts, res)[1], strict=True))
    expected |= {"ROUGE-L": Rouge().compute_score(gts, res)[1], "CIDEr": Cider().compute_score(gts, res)[1]}
    for name, values in score_captions(predictions, references).per_image.items():
        assert values == pytest.approx(list(expected[name]), abs=1e-9)
