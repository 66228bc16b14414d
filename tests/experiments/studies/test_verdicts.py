"""A study of a user's reward: its metrics, its sweep, the seeds that it adds, and what its report says."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from captionrl.errors import UserError
from captionrl.metrics.intervals import holm
from experiments.ablation.command import prepare_study
from experiments.ablation.scheduler import Scheduler
from experiments.ablation.work import train_and_caption
from experiments.report import method
from experiments.report.results import Comparison

MINE = """
def short(rollout):
    return [-len(words) for words in rollout.words]

def letters(captions, references):
    return [len(caption) for caption in captions]
"""
STUDY = """
size: tiny
seeds: [0, 1]
metrics: [mine.py:letters, repeats]
pretrain-xe: {decoder: cnn-rnn}
rl-scst: {trainer.limit_val_batches: 0, trainer.max_steps: 3, optimiser.lr: 0.05}
rows:
  scst: rl-scst
  short: {recipe: rl-scst, rewards.short: {use: mine.py:short, weight: [1, 30]}, control: scst}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "mine.py").write_text(MINE)
    (folder / "study.yaml").write_text(STUDY)
    return folder


@pytest.fixture
def ablate(command, folder, monkeypatch):
    """Trains in this process, which is quicker."""

    def run(scheduler, wait_for_others):
        for task in scheduler.waiting:
            train_and_caption(task)
        return True

    monkeypatch.setattr(Scheduler, "run", run)
    monkeypatch.chdir(folder)
    return lambda *words, **keys: command("ablate", "study.yaml", *words, **keys)


def test_the_reward_stands_beside_cider_for_rows_that_lack_it_too(ablate):
    results = ablate("--json").json
    assert [row["name"] for row in results["rows"]] == ["scst", "short-1", "short-30"]
    for row in results["rows"]:
        assert (
            row["scores"]["reward/short"] == pytest.approx(-row["scores"]["length"]) and row["scores"]["letters"] >= 0
        )
    gain = results["rows"][0]["scores"]["length"] - results["rows"][2]["scores"]["length"]
    assert results["comparisons"][1]["reward/short"]["difference"] == pytest.approx(gain) != 0
    heading = next(line for line in ablate().out.splitlines() if "verdict" in line)
    assert all(name in heading for name in ("difference", "letters", "repeats", "reward/short"))


def test_the_report_says_what_was_run_and_plots_the_sweep(ablate, folder):
    method = ablate("--json", split="test").json["method"]
    assert "with 48 train, 8 val, 8 test images" in method[0]
    (difference,) = (line for line in method if line.startswith("short-30 differs"))
    assert difference.endswith("in short-30, rewards.short.use=…/mine.py:short, rewards.short.weight=30.0.")
    assert "short-30: pretrain-xe (12 steps), then short-30 (3 steps). Seeds: 0, 1." in method
    assert method[-1] == "To repeat it: captionrl ablate study.yaml split=test" and "torch 2." in method[-2]
    page = min(folder.glob("runs/studies/*/report.html"), key=lambda path: -path.stat().st_mtime).read_text()
    assert "short: reward/short by rewards.short.weight" in page and "short: CIDEr by rewards.short.weight" in page


def test_a_studys_folder_gives_its_metrics_without_running_the_file(ablate, command, folder, tmp_path):
    expected = ablate("--json").json["comparisons"]
    study = max(folder.glob("runs/studies/*/report.html"), key=lambda path: path.stat().st_mtime).parent
    (folder / "mine.py").rename(folder / "away")
    try:
        assert command("report", study, "-o", tmp_path / "out.md", "--json").json["comparisons"] == expected
    finally:
        (folder / "away").rename(folder / "mine.py")


def test_another_metric_trains_nothing_again_and_the_plan_estimates_power(ablate):
    before = ablate("--json").json["comparisons"]
    plan = ablate("--plan", "--json", metrics="distinct", resolution=5).json
    assert all(stage["trained"] for stage in plan["stages"])
    widths = [each["CIDEr"]["high"] - each["CIDEr"]["difference"] for each in before]
    assert [each["half_width"] for each in plan["power"]] == pytest.approx(widths)
    assert all(each["seeds_needed"] == 4 and each["seconds"] > 0 for each in plan["power"])
    assert "too few images" in ablate("--plan", resolution=1e-5).out


@pytest.mark.slow
def test_seeds_are_added_until_the_intervals_are_narrow_or_the_budget_is_spent(ablate, command, tmp_path):
    spent = ablate("--json", resolution=1e-5, max_seeds=3).json
    assert [each["seeds"] for each in spent["comparisons"]] == [3, 3] and "Raise max_seeds" in spent["notes"][-1]
    narrow = ablate("--json", resolution=5).json
    for each in narrow["comparisons"]:
        assert each["seeds"] == 4 and each["CIDEr"]["high"] - each["CIDEr"]["low"] == pytest.approx(10)
    assert all(each["seconds"] == 0 for each in ablate("--plan", "--json", resolution=5).json["power"])
    again = command("report", "study.yaml", "-o", tmp_path / "out.md", "--json", resolution=5).json
    assert json.dumps(again["comparisons"]) == json.dumps(narrow["comparisons"])


def test_a_row_may_choose_its_model_by_the_studys_metric(folder, tmp_path):
    rows = "rows: {a: {recipe: rl-scst, monitor: letters}}"
    (tmp_path / "study.yaml").write_text(f"{{size: tiny, metrics: '{folder}/mine.py:letters', {rows}}}")
    assert prepare_study(str(tmp_path / "study.yaml"), {})[0].runs["a"][0].stage.config.monitored() == "letters"


def test_files_of_one_name_differ_and_their_folders_stay_private():
    own, other = (SimpleNamespace(config={"trainer": {}, "features": f"/home/{name}/feats"}) for name in "ab")
    assert list(method._changed_keys(own, other)) == ["features=…/feats (not the same)"]
    assert method._without_folders("metrics=chair,/home/a b/my.py:f") == "metrics=chair,…/my.py:f"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a: {recipe: rl-scst, samples: [2, 3], kl: [0, 1]}", "one key a list"),
        ("a: {recipe: rl-scst, samples: [2, 2]}", "Two rows would be called 'a-2'"),
        ("a: {recipe: rl-scst, samples: [2, 3]}, b: {recipe: rl-scst, control: a}", "which has several values"),
    ],
)
def test_mistakes_in_a_sweep_are_named(tmp_path, rows, message):
    (tmp_path / "study.yaml").write_text(f"{{size: tiny, rows: {{{rows}}}}}")
    with pytest.raises(UserError, match=message):
        prepare_study(str(tmp_path / "study.yaml"), {})


@pytest.mark.parametrize(
    ("metric", "mean", "noise", "comparisons", "verdict"),
    [
        ("CIDEr", 0.02, 0.1, 1, "better"),
        ("CIDEr", 0.02, 0.1, 400, "better (may be chance)"),
        ("CIDEr", 0.002, 0.1, 1, "no effect larger than 0.0"),
        ("CIDEr", 0.002, 1, 1, "cannot tell"),
        ("repeats", 0.02, 0.1, 1, "worse"),
        ("length", -0.02, 0.1, 1, "lower"),
        ("reward/mine", -0.02, 0.1, 1, "worse"),
    ],
)
def test_verdicts(metric, mean, noise, comparisons, verdict):
    differences = np.random.default_rng(0).normal(scale=noise, size=(4, 400))
    row = SimpleNamespace(training=SimpleNamespace(steps=1, starts_like=lambda _: True), mean=lambda _: 0.5)
    comparison = Comparison(row, row, {metric: differences - differences.mean() + mean}, None)
    comparison.corrected_p[metric] = holm([comparison.intervals[metric].p_value, *[1] * (comparisons - 1)])[0]
    assert comparison.verdict(metric).startswith(verdict)
    assert ("chance" in comparison.verdict(metric)) == (comparisons > 1)


def test_scores_that_are_all_zero_tell_nothing():
    row = SimpleNamespace(mean=lambda _: 0.0)
    comparison = Comparison(row, row, {"CIDEr": np.zeros((2, 5))}, None)
    assert (comparison.outcome(), comparison.verdict()) == ("undecided", "cannot tell: every score is 0")
