"""The torchmetrics classes, in one process and on several ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torchmetrics import MetricCollection

from captionrl.metrics import score_captions
from captionrl.metrics.modules import Bleu, CiderD, RougeL
from captionrl.metrics.scores import BLEU_NAMES

PREDICTIONS = ["a dog runs on grass", "a cat on a bed", "un café\u2028noir", "two men ride horses", "a dog on a"]
REFERENCES = [
    ["A dog runs on the grass.", "A brown dog runs on grass."],
    ["A cat sleeps on a bed."],
    ["Un café noir.", "A cup of coffee.", "Coffee."],
    ["Two men ride brown horses."],
    ["A dog on a bed.", "A puppy naps."],
]


def test_batches_add_up_to_the_corpus_and_reset_forgets_them():
    expected = score_captions(PREDICTIONS, REFERENCES).corpus
    metrics = MetricCollection([Bleu(), RougeL(), CiderD()])
    metrics.update(["something else"], [["entirely"]])
    metrics.reset()
    metrics.update(PREDICTIONS[:2], REFERENCES[:2])
    metrics(PREDICTIONS[2:], REFERENCES[2:])
    found = metrics.compute()
    assert found["Bleu"].tolist() == pytest.approx([expected[name] for name in BLEU_NAMES], abs=1e-6)
    assert found["RougeL"].item() == pytest.approx(expected["ROUGE-L"], abs=1e-6)
    assert found["CiderD"].item() == pytest.approx(expected["CIDEr"], abs=1e-6)


def test_cider_of_one_image_warns():
    with pytest.warns(UserWarning, match="one image"):
        assert CiderD()(["a dog"], [["a dog"]]) == 0


@pytest.mark.slow
def test_five_images_on_two_to_four_ranks_score_as_in_one_process(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path]
    subprocess.run(command, input=json.dumps([PREDICTIONS, REFERENCES]), text=True, check=True, timeout=300)
    results = [scores for file in tmp_path.glob("*.json") for scores in json.loads(file.read_text())]
    assert results == [pytest.approx(score_captions(PREDICTIONS, REFERENCES).corpus, abs=1e-6)] * 2 * (2 + 3 + 4)
