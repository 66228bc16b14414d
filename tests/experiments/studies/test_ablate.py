"""Running studies: sharing, failing, stopping, and spreading over slots."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

from captionrl.errors import UserError
from experiments.ablation.command import prepare_study
from experiments.ablation.forecast import Forecast
from experiments.ablation.scheduler import Scheduler
from experiments.ablation.slots import Slot, find_slots
from experiments.ablation.steps import count_steps
from experiments.ablation.work import train_and_caption
from experiments.config.plan import plan
from experiments.training import runner
from experiments.training.folders import stage_lock
from tests.cluster.harness import BIN, PATIENCE, assert_same_stage
from tests.experiments.studies.conftest import ROW

SLURM_SCRIPT = Path(__file__).parents[3] / "scripts" / "ablate.slurm"
# A reward that goes on only once both tasks of the array are training a row.
MEET = """
import os, pathlib, time

def meet(rollout):
    pathlib.Path("met-" + os.environ["SLURM_ARRAY_TASK_ID"]).touch()
    deadline = time.monotonic() + 120
    while len(list(pathlib.Path().glob("met-*"))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return [0.0] * len(rollout.captions)
"""


def starts(folder):
    return len(json.loads((folder / "run.json").read_text())["starts"])


def test_shared_stages_train_once_and_the_plan_comes_first(ablated):
    assert [starts(folder) for folder in ablated.project.glob("runs/pretrain-xe-*")] == [1, 1]
    assert ablated.errors.index("10 of 10, with 72 steps") < ablated.errors.index("[1/10, about ")
    assert [row["steps"] for row in ablated.results["rows"]] == [27, 27, None, None]


def test_failed_rows_are_reported_and_the_others_go_on(ablated):
    assert ablated.status == 1 and "Traceback" not in ablated.errors
    assert ablated.errors.splitlines()[-1].startswith("Error: These rows failed: broken, killed.")
    broken, killed, *others = ablated.results["notes"]
    assert all("kept its starting model" in note for note in others)
    assert broken.startswith("broken, with seeds 0, 1, failed: The reward 'mine' raised ValueError: no good")
    assert "ended abruptly (Killed)" in killed
    assert [(each["row"], each["seeds"]) for each in ablated.results["comparisons"]] == [(ROW, 2)]
    assert "no good" in next(ablated.folder.glob("logs/broken-*")).read_text()


def test_the_same_command_trains_only_what_failed(ablated, command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ablated.project, tmp_path / "copy"))
    Path("kill").unlink()
    again = command("ablate", "study.yaml", "--json", rows="killed", seeds=1)
    assert again.status == 0 and "left to train: 1 of 3" in again.err
    assert again.json["comparisons"][0]["equal_steps"] and "With one seed" in again.json["notes"][0]


@pytest.fixture
def small_study(tmp_path):
    """Two rows of two stages each, which have nothing in common."""
    rows = "rows: {a: rl-scst, b: {recipe: rl-scst, decoder: cnn-rnn, control: a}}"
    (tmp_path / "study.yaml").write_text(f"{{size: tiny, seeds: 0, runs_dir: {tmp_path / 'runs'}, {rows}}}")
    return str(tmp_path / "study.yaml")


def test_a_locked_stage_is_passed_over_and_each_slot_gets_its_gpu(small_study, tmp_path, monkeypatch):
    """The GPUs are stand-ins: the stages see their names, and train on the CPU."""
    (tmp_path / "spy.py").write_text(
        "import os, pathlib, torch\ndef spy(rollout):\n"
        "    seen = os.environ['CUDA_VISIBLE_DEVICES'], torch.get_num_threads()\n"
        "    pathlib.Path(__file__).with_name('seen-%s-%d' % seen).touch()\n"
        "    return [0.0] * len(rollout.captions)\n"
    )
    design, _ = prepare_study(
        small_study, {"rewards.cider.use": f"{tmp_path}/spy.py:spy", "trainer.accelerator": "cpu"}
    )
    first_xe, first, _, second = design.tasks.values()
    monkeypatch.setattr(Scheduler, "_say", lambda *_: second.is_done() and lock.release())
    with (lock := stage_lock(design.runs_dir, first_xe.key)):
        assert Scheduler(design, [Slot("GPU-x", 1)]).run(wait_for_others=True)
    assert first.is_done() and second.folder.model.stat().st_mtime < first_xe.folder.model.stat().st_mtime
    assert [path.name for path in tmp_path.glob("seen-*")] == ["seen-GPU-x-1"]


def test_an_array_task_leaves_only_what_its_own_study_has_claimed(small_study, monkeypatch):
    design, slots = prepare_study(small_study, {"rows": "a"})
    scheduler, (xe, _) = Scheduler(design, slots), design.tasks.values()
    scheduler.waiting = [xe]
    monkeypatch.setattr(scheduler, "_extract_features", lambda: None)
    with scheduler._claim_lock(xe):
        assert not scheduler.run(wait_for_others=False)
    monkeypatch.setattr(scheduler, "_wait", lambda _: scheduler.waiting.clear())
    with stage_lock(design.runs_dir, xe.key):
        assert scheduler.run(wait_for_others=False)


def test_an_edit_during_a_study_stops_a_stage_before_it_trains(small_study, tmp_path):
    (reward := tmp_path / "mine.py").write_text("def r(rollout): return [0.0] * len(rollout)")
    design, _ = prepare_study(small_study, {"rows": "a", "rewards.cider.use": f"{reward}:r"})
    reward.write_text("def r(rollout): return [1.0] * len(rollout)")
    with pytest.raises(UserError, match="changed while the study ran"):
        train_and_caption(design.runs["a"][0])
    assert not list(design.runs_dir.glob("rl-scst-*"))


def test_slots(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert find_slots(None, cpu_only=False) == [Slot("3", 2), Slot("5", 2)]
    assert find_slots("3", cpu_only=False) == [Slot("3", 1), Slot("5", 1), Slot("3", 1)]
    assert find_slots(None, cpu_only=True) == [Slot(None, 1)] * 4
    assert find_slots("1", cpu_only=True) == [Slot(None, 4)]


def test_time_left_follows_the_speed_of_like_stages(ablated, monkeypatch):
    monkeypatch.chdir(ablated.project)
    design, _ = prepare_study("study.yaml", {"seeds": "0,2,3", "rows": "xe-longer"})
    done, left = list(design.tasks.values())[:2], list(design.tasks.values())[2:]
    seconds = sum(task.folder.result()["seconds"] for task in done)
    assert Forecast(done).seconds_left(left, at_once=1) == pytest.approx(2 * seconds)
    assert Forecast(left).seconds_left(left, at_once=1) is None


@pytest.mark.parametrize(
    "keys",
    [
        {"trainer.accumulate_grad_batches": 4, "trainer.limit_train_batches": 0.9},
        {"trainer.max_steps": 9, "trainer.max_epochs": 2, "trainer.limit_train_batches": 4},
        {"min_epoch_batches": 5, "batch_size": 20, "trainer.max_epochs": 1},
    ],
)
def test_planned_steps_are_those_that_training_takes(tiny, keys):
    training = runner.Runner(plan("pretrain-xe", tiny | keys))
    (outcome,) = training.run()
    assert (
        count_steps(outcome.stage.config, training.data_for(outcome.stage)) == outcome.folder.read_curves()[-1]["step"]
    )


@pytest.mark.kills
def test_a_slurm_array_stops_requeues_and_shares_the_rest(small_study, tiny, tmp_path):
    (tmp_path / "scontrol").write_text('#!/usr/bin/env bash\necho "$*" >> calls\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "meet.py").write_text(MEET)
    keys = ["pretrain-xe.trainer.max_epochs=20", "trainer.accelerator=cpu", "rewards.cider.use=meet.py:meet"]

    def start(task):
        env = {
            "SLURM_ARRAY_JOB_ID": "77",
            "SLURM_ARRAY_TASK_ID": str(task),
            "SLURM_NTASKS": "1",
            "OMP_NUM_THREADS": "1",
        }
        env["PATH"] = os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([SLURM_SCRIPT, small_study, *keys], cwd=tmp_path, env=os.environ | env, **pipes)

    task = start(0)
    while not list(tmp_path.glob("runs/*/resume.ckpt")):
        assert task.poll() is None, task.stdout.read()
        time.sleep(0.02)
    task.send_signal(signal.SIGUSR1)
    assert "Stopped by SIGTERM" in task.communicate(timeout=PATIENCE)[0] and task.returncode == 143
    assert (tmp_path / "calls").read_text() == "requeue 77_0\n"
    (stopped,) = tmp_path.glob("runs/pretrain-xe-*")

    tasks = [start(0), start(1)]
    logs = [task.communicate(timeout=PATIENCE)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0], logs
    assert all("done in" in log for log in logs) and sum(log.count("done in") for log in logs) == 4
    assert sorted(starts(path.parent) for path in tmp_path.glob("runs/*/result.json")) == [1, 1, 1, 2]
    assert list(tmp_path.glob("runs/studies/*/report.html"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as the study's, since sums differ with the number of threads
    try:
        unbroken = runner.train("pretrain-xe", tiny | {"trainer.max_epochs": 20, "trainer.accelerator": "cpu"})
    finally:
        torch.set_num_threads(threads)
    assert_same_stage(stopped, unbroken[0].folder.path)
