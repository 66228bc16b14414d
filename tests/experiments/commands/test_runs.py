"""Listing runs, and finding one by its recipe or its name."""

import os
import shutil
import time
from importlib import metadata
from pathlib import Path

import pytest

from experiments import train
from experiments.config.plan import plan
from experiments.runs.finding import find_run
from experiments.training.folders import stage_lock
from experiments.training.runner import Runner


@pytest.fixture
def runs(tiny, tmp_path, monkeypatch):
    """An older and a newer run of one recipe, in ./runs."""
    monkeypatch.chdir(tmp_path)
    trained = [train("pretrain-xe", tiny | keys).dir for keys in ({}, {"seed": 1, "optimiser.lr": 0.02})]
    copies = [shutil.copytree(path, Path("runs", path.name)) for path in trained]
    for seconds_old, copy in zip((20, 10), copies, strict=True):
        for file in copy.iterdir():
            os.utime(file, (time.time() - seconds_old,) * 2)
    return copies


def test_the_list_has_each_runs_state_and_only_the_keys_that_differ(command, runs):
    older, newer = command("runs", "--json").json
    assert (older["keys"], newer["keys"]) == ({"seed": 0, "optimiser.lr": 0.01}, {"seed": 1, "optimiser.lr": 0.02})
    assert older["state"] == "finished" and older["bytes"] > (runs[0] / "model.ckpt").stat().st_size
    assert f"{older['val']['CIDEr']:.3f}" in command("runs").out.splitlines()[1]

    (runs[0] / "result.json").unlink()
    (runs[1] / "model.ckpt").write_text("damaged")
    assert [run["state"] for run in command("runs", "--json").json] == ["stopped", "damaged"]
    with stage_lock(Path("runs"), runs[0].name.rpartition("-")[2]):
        assert command("runs", "--json").json[0]["state"] == "running"
    assert "There is no folder elsewhere" in command("runs", "elsewhere").err


def test_a_recipe_stands_for_its_latest_finished_run(command, runs):
    assert f"Using {runs[1]}," in command("evaluate", "pretrain-xe").err
    (runs[1] / "result.json").unlink()
    assert f"Using {runs[0]}," in command("evaluate", "runs/pretrain-xe").err
    assert "There is no rl-scst" in command("evaluate", "rl-scst").err


def test_a_name_stands_for_its_run_and_replaces_nothing(command, runs):
    assert command("name", runs[0], "first").status == 0
    assert runs[0].name in command("evaluate", "first").err
    assert [run["names"] for run in command("runs", "--json").json] == [["first"], []]
    rows = command("report", "runs", "--json", "-o", "out.md").json["rows"]
    assert sorted(Path(row["runs"][0]["dir"]).name for row in rows) == sorted(run.name for run in runs)
    for name in ("first", "pretrain-xe", runs[0].name, "../outside"):
        assert command("name", runs[1], name).status == 1
    assert Path("runs/first").resolve() == runs[0].resolve()


def test_version(command):
    assert command("--version").out == f"captionrl {metadata.version('captionrl')}\n"


def test_a_recipe_means_what_train_last_delivered_also_after_a_study(tiny, command, tmp_path):
    keys = tiny | {"runs_dir": tmp_path, "scene_count": 8, "trainer.max_steps": 1}
    first, *_ = (train("pretrain-xe", keys | {"seed": seed}) for seed in (0, 1, 0))
    Runner(plan("pretrain-xe", keys | {"runs_dir": str(tmp_path), "seed": 2})).run()  # as a study runs its stages
    assert find_run(tmp_path / "pretrain-xe") == first.dir
    train("pretrain-xe", keys | {"size": "small"})
    listed = [run["keys"] for run in command("runs", tmp_path, "--json").json]
    assert listed == [*({"size": "tiny", "seed": seed} for seed in range(3)), {"size": "small"}]
