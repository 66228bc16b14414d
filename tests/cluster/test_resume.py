import json
import multiprocessing
import signal
import subprocess
import time
from functools import partial
from signal import SIGKILL, SIGTERM

import pytest
import torch

from lightning_modules.captioning import CaptioningModule
from tests.cluster.harness import PATIENCE, Command, Trip, assert_same_stage, rows, weights

XE_STEP = "lightning_modules.xe.XeModule.training_step"
RL_STEP = "lightning_modules.rl.module.RlModule.training_step"
EMBEDDING_STEP = "lightning_modules.embedding.EmbeddingModule.training_step"
VALIDATION = "lightning_modules.captioning.CaptioningModule.validation_step"


def saved(runs):
    (path,) = runs.glob("*/resume.ckpt")
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_in_each_module_resumes_in_mid_epoch_to_the_same_weights(train, tmp_path, ranks):
    keys = ["rl-mlpr", "trainer.log_every_n_steps=4", "trainer.max_epochs=2", "ren.gamma=15", "baseline=frozen"]
    unbroken = train(*keys, runs="unbroken", ranks=ranks).wait()
    for begun, (step, call) in enumerate([(XE_STEP, 3), (EMBEDDING_STEP, 9), (RL_STEP, 11)], 1):
        stopped = train(*keys, ranks=ranks, prepare=[Trip(step, call, SIGTERM, rank=begun % ranks)]).wait(143)
        assert stopped.errors.count("Stopped by SIGTERM") == 1 and "Traceback" not in stopped.errors
        assert saved(tmp_path / "runs")["global_step"] == call
        assert len(list(tmp_path.glob("runs/*/run.json"))) == begun
    resumed = train(*keys, ranks=ranks).wait()
    for name, folder in resumed.folders.items():
        assert_same_stage(folder, unbroken.folders[name])


@pytest.mark.parametrize(
    "keys",
    [
        ["trainer.accumulate_grad_batches=4", "trainer.val_check_interval=3", "trainer.max_epochs=3"],
        ["trainer.max_steps=9", "trainer.val_check_interval=4", "optimiser.schedule=cosine", "workers=1"],
        ["trainer.limit_train_batches=3", "trainer.check_val_every_n_epoch=2", "trainer.max_epochs=3"],
        ["weight_averaging=0.8", "scheduled_sampling=0.5", "trainer.max_steps=8", "decoder=transformer"],
    ],
)
def test_stopping_at_every_chance_changes_nothing(train, keys):
    unbroken = train("pretrain-xe", *keys, runs="unbroken").wait()
    runs = [train("pretrain-xe", *keys, prepare=[Trip(XE_STEP, 1, SIGTERM)]).wait(143)]
    while runs[-1].statuses == [143] and len(runs) < 12:
        runs.append(train("pretrain-xe", *keys, prepare=[Trip(XE_STEP, 1, SIGTERM)]).wait(0, 143))
    assert len(runs) >= 7
    assert_same_stage(runs[-1].folders["pretrain-xe"], unbroken.folders["pretrain-xe"])


@pytest.mark.parametrize(
    ("trip", "step"),
    [
        (Trip(VALIDATION, 1, SIGTERM, rank=1), 6),
        (Trip("lightning_modules.callbacks.resume.WholeCheckpoints.save_checkpoint", 1, SIGTERM, rank=0), 7),
    ],
)
def test_sigterm_to_one_rank_in_validation_or_a_save(train, tmp_path, trip, step):
    train("rl-scst", ranks=2, prepare=[trip]).wait(143)
    assert saved(tmp_path / "runs")["global_step"] == step
    assert not list(tmp_path.glob("runs/rl-scst*"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_says_how_to_go_on(train, tmp_path, ranks):
    interrupt = partial(signal.default_int_handler, signal.SIGINT, None)  # a background job ignores the signal itself
    stopped = train("pretrain-xe", ranks=ranks, prepare=[Trip(XE_STEP, 8, interrupt)]).wait(130)
    assert stopped.errors.count("Stopped by Ctrl-C") == 1 and "Traceback" not in stopped.errors
    assert saved(tmp_path / "runs")["global_step"] == 6


def test_a_pretrained_model_resumes_exactly_on_two_ranks(train):
    keys = ["rl-vlm", "trainer.max_steps=3", "trainer.limit_val_batches=0", "kl=0.1", "max_length=6"]
    keys += ["gradient_checkpointing=true", "entropy=0.1"]
    unbroken = train(*keys, runs="unbroken", ranks=2).wait()
    train(*keys, ranks=2, prepare=[Trip(RL_STEP, 1, SIGTERM)]).wait(143)
    assert_same_stage(train(*keys, ranks=2).wait().folders["rl-vlm"], unbroken.folders["rl-vlm"])


def test_sigterm_in_the_last_validation_finishes_the_stage_and_starts_no_other(train, tmp_path):
    train("rl-scst", ranks=2, prepare=[Trip(VALIDATION, 2, SIGTERM, rank=1)]).wait(143)
    assert [path.name for path in tmp_path.glob("runs/*/re*")] == ["result.json"]
    assert not list(tmp_path.glob("runs/rl-scst*"))


def test_sigterm_to_one_rank_in_extraction_ends_both(train, tmp_path):
    trip = Trip("datamodules.features.store.FeatureStore.append", 1, SIGTERM, rank=1)
    stopped = train("pretrain-xe", f"cache_dir={tmp_path}", ranks=2, prepare=[trip]).wait(143)
    assert "Traceback" not in stopped.errors
    assert not list(tmp_path.glob("runs/*/*.ckpt"))


def terminate_whole_job():
    for worker in multiprocessing.active_children():
        subprocess.run(f"kill -TERM {worker.pid}", shell=True, check=True)
    time.sleep(0.3)  # for workers to die, if they are going to
    signal.raise_signal(SIGTERM)


def test_sigterm_that_also_reaches_the_loader_workers(train, tmp_path):
    train("pretrain-xe", "workers=2", prepare=[Trip(XE_STEP, 8, terminate_whole_job)]).wait(143)
    assert saved(tmp_path / "runs")["global_step"] == 8


def test_kills_between_the_files_of_a_stage(train, tmp_path):
    keys = ["pretrain-xe", "save_minutes=0", "trainer.log_every_n_steps=1"]
    unbroken = train(*keys, runs="unbroken").wait()
    for trip in [
        Trip("os.fsync", 6, SIGKILL),  # in the middle of writing resume.ckpt
        Trip("lightning_modules.callbacks.curves.Curves.on_validation_end", 1, SIGKILL),  # after model.ckpt
        Trip("experiments.training.folders.StageFolder.finish", 1, SIGKILL),
        Trip("experiments.training.folders.StageFolder.drop_resume", 1, SIGKILL),  # after result.json
    ]:
        train(*keys, prepare=[trip]).wait(-SIGKILL)
        state = saved(tmp_path / "runs")
    folder = train(*keys).wait().folders["pretrain-xe"]
    assert_same_stage(folder, unbroken.folders["pretrain-xe"])
    assert state["global_step"] == 11
    assert len(json.loads((folder / "run.json").read_text())["starts"]) == 4


def score_as(values, _):
    scores = iter(values)
    CaptioningModule.compute_scores = lambda *_: {"CIDEr": next(scores)}


def test_resume_holds_the_latest_epoch_and_the_model_the_best(train, tmp_path):
    keys = ["pretrain-xe", "trainer.max_epochs=5"]
    train(*keys, prepare=[partial(score_as, [0.9, 0.8, 0.7]), Trip(XE_STEP, 20, SIGKILL)]).wait(-SIGKILL)
    state = saved(tmp_path / "runs")
    assert (state["epoch"], state["global_step"]) == (3, 18)
    (resume,) = tmp_path.glob("runs/*/resume.ckpt")
    best = weights(resume.parent)
    state["curves"]["seconds"] = 1000.0
    torch.save(state, resume)

    # A better model is written and the run dies. The resumed run does not find that model again.
    died = Trip("lightning_modules.callbacks.curves.Curves.on_validation_end", 1, SIGKILL)
    train(*keys, prepare=[partial(score_as, [1.0]), died]).wait(-SIGKILL)
    train(*keys, prepare=[partial(score_as, [0.6, 0.5])]).wait()
    result = json.loads((resume.parent / "result.json").read_text())
    assert (result["step"], result["val"]) == (6, {"CIDEr": 0.9}) and result["seconds"] >= 1000
    torch.testing.assert_close(weights(resume.parent), best, rtol=0, atol=0)
    assert [row["val/CIDEr"] for row in rows(resume.parent) if "val/CIDEr" in row] == [0.9, 0.8, 0.7, 0.6, 0.5]


def test_a_damaged_resume_checkpoint_is_named(train, tmp_path):
    train("pretrain-xe", prepare=[Trip(XE_STEP, 1, SIGTERM)]).wait(143)
    (resume,) = tmp_path.glob("runs/*/resume.ckpt")
    resume.write_bytes(resume.read_bytes()[:1000])
    assert f"Error: {resume} is damaged. Delete it" in train("pretrain-xe").wait(1).errors


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def hold_until(path):
    wait_for(path.exists)


def test_a_second_run_waits_for_the_stage_and_then_reuses_it(train, tmp_path):
    first: Command = train("pretrain-xe", prepare=[Trip(XE_STEP, 2, partial(hold_until, tmp_path / "go"))])
    wait_for(lambda: "training in" in first.errors)
    second = train("pretrain-xe", ranks=2)
    wait_for(lambda: "Waiting for it" in second.errors)
    (tmp_path / "go").touch()
    (trained,), (reused,) = first.wait().json["stages"], second.wait().json["stages"]
    assert not trained["reused"] and reused == trained | {"reused": True}
