"""METEOR and SPICE with stand-ins for Java that answer, fail or hang."""

import json
import sys
from urllib.error import URLError

import pytest
from pycocoevalcap.spice import get_stanford_models

from captionrl.metrics import java, score_captions

PREDICTIONS, REFERENCES = ["A dog runs.", "a café"], [["a dog ||| runs", "A pet."], ["a café"]]

METEOR = """
for line in sys.stdin:
    record(line)
    print("1.0 2.0" if line.startswith("SCORE") else "0.25\\n0.75\\n0.4", flush=True)
"""
SPICE = """
request = json.load(open(sys.argv[sys.argv.index("-jar") + 2]))
record(json.dumps(request))
answer = [{"image_id": item["image_id"], "scores": {"All": {"f": item["image_id"] / 2}}} for item in request]
json.dump(answer[::-1], open(sys.argv[sys.argv.index("-out") + 1], "w"))
"""


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(get_stanford_models, "get_stanford_models", lambda: print("Downloading"))


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    """Makes some Python code the only `java`, and returns the file that it records into."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(code):
        log, program = tmp_path / "log", tmp_path / "program.py"
        program.write_text(f"import json, sys, time\nrecord = open({str(log)!r}, 'w', buffering=1).write\n{code}")
        (tmp_path / "java").write_text(f'#!/bin/sh\n"{sys.executable}" -S -X utf8 "{program}" "$@"\n')
        (tmp_path / "java").chmod(0o755)
        return log

    return install


def test_meteor_gets_tokens_without_its_separator(fake_java):
    log = fake_java(METEOR)
    scores = score_captions(PREDICTIONS, REFERENCES, "meteor")
    assert (scores.corpus["METEOR"], scores.per_image["METEOR"]) == (0.4, [0.25, 0.75])
    assert log.read_text(encoding="utf-8").splitlines() == [
        "SCORE ||| a dog | | | runs ||| a pet ||| a dog runs",
        "SCORE ||| a café ||| a café",
        "EVAL ||| 1.0 2.0 ||| 1.0 2.0",
    ]


def test_spice_matches_answers_by_image_and_keeps_standard_output_clean(fake_java, capfd):
    log = fake_java(SPICE)
    scores = score_captions(PREDICTIONS, REFERENCES, "spice")
    assert (scores.corpus["SPICE"], scores.per_image["SPICE"]) == (0.25, [0, 0.5])
    assert json.loads(log.read_text())[1] == {"image_id": 1, "test": "a café", "refs": ["a café"]}
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("metric", ["meteor", "spice"])
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (None, "Java was not found"),
        ("sys.exit('Could not reserve enough space')", "Could not reserve enough space"),
        ("print('0,25', flush=True)", "no usable answer"),
        ("time.sleep(600)", "no answer in"),
    ],
    ids=["missing", "exits", "nonsense", "silent"],
)
def test_a_broken_java_costs_only_its_own_metric(metric, code, reason, fake_java, monkeypatch):
    if code:
        fake_java(code)
    if reason == "no answer in":
        monkeypatch.setattr(java, f"{metric.upper()}_SECONDS", (0.2, 0))
    scores = score_captions(PREDICTIONS, REFERENCES, [metric, "rouge"])
    assert list(scores.per_image) == ["ROUGE-L"]
    assert metric.upper() not in scores.corpus
    (note,) = scores.notes
    assert note.startswith(metric.upper()) and reason in note and "Install" in note


def test_a_failed_download_costs_only_spice(fake_java, monkeypatch):
    def offline():
        raise URLError("no route")

    fake_java(SPICE)
    monkeypatch.setattr(get_stanford_models, "get_stanford_models", offline)
    scores = score_captions(PREDICTIONS, REFERENCES, "spice,rouge")
    assert list(scores.per_image) == ["ROUGE-L"]
    assert "could not be downloaded" in scores.notes[0]
