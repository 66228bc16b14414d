"""The report's numbers and its files. test_browser.py opens the page."""

import base64
import csv
import json
import os
import shutil
import subprocess
from html import escape
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from captionrl import Captioner
from captionrl.metrics.intervals import paired_interval
from experiments.report.exports import latex_text, markdown_text
from experiments.report.gallery import make_gallery
from experiments.report.results import measure
from experiments.report.subject import subject_of_folders
from experiments.report.trained import DataPaths, Trained
from experiments.scoring import score_files
from experiments.training.runner import DataSets, train
from tests.experiments.studies.conftest import ROW, SCRIPT, TITLE

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture
def report(ablated, command, tmp_path, monkeypatch):
    monkeypatch.chdir(ablated.project)
    return lambda *arguments, **keys: command("report", *arguments, "-o", tmp_path / "out.csv", "--json", **keys)


def test_the_figures_are_those_of_captionrl_score(ablated):
    def scored(row, seed):
        return score_files(ablated.stage(row, seed) / "captions_test_captionrl_results.json", ablated.project / "data")

    own, control = ([scored(row, seed) for seed in (0, 1)] for row in (ROW, "xe-longer"))
    (comparison,) = ablated.results["comparisons"]
    for name in ("CIDEr", "BLEU-4", "ROUGE-L"):
        means = [np.mean([each.corpus[name] for each in runs]) for runs in (own, control)]
        assert ablated.results["rows"][1]["scores"][name] == pytest.approx(means[0])
        assert comparison[name]["difference"] == pytest.approx(means[0] - means[1]) != 0
    values = [[[image["CIDEr"] for image in each.per_image.values()] for each in runs] for runs in (own, control)]
    interval = paired_interval(np.subtract(*values))
    assert (comparison["CIDEr"]["low"], comparison["CIDEr"]["high"]) == pytest.approx((interval.low, interval.high))
    assert comparison["verdict"].startswith(("cannot tell", "no effect")) == interval.includes_zero


def test_a_studys_file_folder_and_stages_give_the_same_answer(ablated, report):
    expected = ablated.results["comparisons"][0]["CIDEr"]
    stages = [ablated.stage(row, seed) for row in ("xe-longer", ROW) for seed in (1, 0)]
    for arguments in (["study.yaml"], [ablated.folder], stages):
        (comparison,) = report(*arguments).json["comparisons"]
        assert (comparison["seeds"], comparison["CIDEr"]) == (2, expected)
    assert report(ablated.folder).json["notes"] == ablated.results["notes"]


def test_unequal_and_unknown_steps_are_said(ablated, report, tmp_path):
    copies = [
        shutil.copytree(path, tmp_path / "runs" / path.name) for path in ablated.project.glob("runs/pretrain-xe-*")
    ]
    everything = report(tmp_path / "runs", ablated.stage(ROW), *ablated.project.glob("runs/broken-*"))
    assert everything.err.count("which has not finished") == 2
    assert "has 27 steps and its control pretrain-xe has 24" in everything.json["notes"][0]
    assert "on only 1 of the seeds" in everything.json["notes"][1]
    assert all((copy / "captions_test_captionrl_results.json").exists() for copy in copies)
    alone = shutil.copytree(ablated.stage(ROW), tmp_path / "alone")
    assert "whose steps are unknown" in report(ablated.stage("xe-longer"), alone).json["notes"][0]


def test_captions_from_before_the_best_epoch_are_not_used(ablated, report, tmp_path):
    copy = shutil.copytree(ablated.stage(ROW), tmp_path / "copy")
    saved = copy / "captions_test_captionrl_results.json"
    saved.write_text(json.dumps([each | {"caption": "old"} for each in json.loads(saved.read_text())]))
    os.utime(saved, (0, 0))
    assert report(copy).json["rows"][0]["scores"] == ablated.results["rows"][1]["runs"][0]["scores"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no nowhere"),
        (["data"], "is not a study or a stage"),
        (["runs/studies"], "Give one study's folder: runs/studies/study-"),
        (["study.yaml", "seeds=8"], "has been trained"),
        (["runs", "-o", "study.yaml"], "-o takes a file that ends in"),
        (["runs", "splt=val"], "Did you mean 'split'?"),
    ],
)
def test_mistakes_are_named(report, arguments, message):
    ended = report(*arguments)
    assert ended.status == 1 and message in ended.err


def test_other_images_and_newer_records_are_refused(ablated, report, haf_run, tmp_path):
    assert "have different test images" in report(ablated.stage(ROW), haf_run).err
    (tmp_path / "study.json").write_text('{"format": 2}')
    assert "Upgrade captionrl" in report(tmp_path).err


def test_a_stored_record_of_format_1_opens(command, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "stored/study-v1", tmp_path / "studies" / "old")
    errors = command("report", tmp_path / "studies" / "old").err
    assert "scst, with seed 0, has not finished" in errors and "mine, with seed 0, failed: no good" in errors


def test_the_gallery_agrees_with_explain(ablated):
    subject = subject_of_folders([ablated.stage("xe-longer"), ablated.stage(ROW)], "test", DataPaths())
    for stage in (run for entry in subject.entries for run in entry.runs.values()):
        stage.places = DataPaths(cache_dir=str(ablated.project / "cache"))
    results, captioner = measure(subject, DataSets()), Captioner.load(ablated.stage(ROW), "cpu")
    cards = make_gallery(results, 4).cards
    gaps = np.abs(np.subtract(*(row.first.values["CIDEr"] for row in results.rows)))
    assert len(cards) == 4 and gaps[cards[0].place] == gaps.max() > 0
    for card in cards:
        expected, (control, own) = captioner.explain(card.image.path), card.captions
        assert own.text == expected.caption and control.words[0].weight is None
        assert [word.weight for word in own.words] == pytest.approx(expected.word_weights, abs=1e-5)
        for level in ("grid", "fine"):
            cells, weights = [list(base64.b64decode(w.attention[level])) for w in own.words], expected.attention[level]
            np.testing.assert_allclose(cells, 255 * weights / weights.amax(1, keepdim=True), atol=1.1)


def test_names_stay_text_in_every_export(ablated):
    html, markdown, latex = ((ablated.folder / f"report.{kind}").read_text("utf-8") for kind in ("html", "md", "tex"))
    assert SCRIPT not in html and "<b>{{" not in html and "<img src=missing" not in html

    rendered, name = MARKDOWN.render(markdown), escape(ROW).replace("&#x27;", "'")
    assert f"<h2>{escape(TITLE)}</h2>" in rendered and rendered.count(f"<td>{name}</td>") == 2
    assert ">+0.250</td>" in rendered  # the paper's difference

    assert r"\input" not in latex and latex.count(latex_text(ROW)) == 2
    assert {line.replace(r"\&", "").count("&") for line in latex.splitlines() if line.endswith(r"\\")} == {8, 5}

    with (ablated.folder / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["row"] for line in lines] == ["xe-longer", f"'{ROW}", "broken", "killed"]
    assert float(lines[1]["CIDEr low"]) == ablated.results["comparisons"][0]["CIDEr"]["low"] < 0


@pytest.mark.parametrize("text", ["1. a", "- a", "+ a", "# a", "> a", "`a` ~~b~~ &amp; ![c](d) <http://e>", "a\\"])
def test_markdown_text(text):
    assert MARKDOWN.render(f"- {markdown_text(text)}") == f"<ul>\n<li>{escape(text)}</li>\n</ul>\n"


def test_latex_text():
    expected = r"{[}a\_b{]} \& 5\% \#1 \$\{\} \textbackslash{}x \textasciicircum{}\textasciicircum{}5c a-{}-b"
    assert latex_text("[a_b] &\n\n5% #1 ${} \\x ^^5c a--b") == expected
    assert latex_text("γ≥−1 ''é,,") == r"$\gamma$$\geq$$-$1 '{}'é,{},"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_the_latex_compiles_and_fits_the_page(ablated, tmp_path, layout):
    latex = (ablated.folder / "report.tex").read_text("utf-8")
    name = latex_text("""[a] *_%&#${}~^\\<>|"'` «é» Łąß αβγδεζηθικλμ νξπρστυφχψω ΓΔΘΛΞΠΣΦΨΩ ≤≥≠≈∞−±×""")
    (tmp_path / "report.tex").write_text(latex.replace(latex_text(ROW), name), "utf-8")
    preamble = latex.splitlines()[0].removeprefix("% Needs ")
    paper = rf"\documentclass[{layout}]{{article}}{preamble}\begin{{document}}\input{{report}}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert ended.returncode == 0 and "Overfull" not in ended.stdout, ended.stdout
    assert "& cannot tell \\\\" in latex and "means that the interval includes zero" in latex


def test_stages_from_different_models_are_not_seeds_of_one_method(tiny, mlpr_run, haf_run):
    keys = [{"start_from": str(run), "seed": seed} for seed, run in enumerate([mlpr_run, haf_run])]
    folders = [train("rl-scst", tiny | each)[-1].folder for each in keys]
    assert len({Trained(folder, DataPaths()).method for folder in folders}) == 2


def test_stages_from_before_and_after_an_edit_are_not_seeds_of_one_method(tiny, tmp_path):
    def trained(sign, seed):
        (tmp_path / "mine.py").write_text(f"def r(rollout): return [{sign}len(text) for text in rollout.captions]")
        return train("rl-scst", tiny | {"rewards.mine.use": f"{tmp_path}/mine.py:r", "seed": seed})[-1].folder.path

    before, after, after_again = trained("+", 0), trained("-", 1), trained("-", 0)
    entries = subject_of_folders([before, after, after_again], "test", DataPaths()).entries
    assert [[run.folder.path for run in entry.runs.values()] for entry in entries] == [[before], [after_again, after]]
