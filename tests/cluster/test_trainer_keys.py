import csv
import json
import os
import pty
import select
import sys
from functools import partial

import pytest
import torch
from omegaconf import OmegaConf

from captionrl.errors import UserError
from captionrl.runtime import progress
from experiments.config.plan import plan
from experiments.training.runner import Runner
from lightning_modules.base import StageModule
from lightning_modules.callbacks.collapse import CollapseWarning
from tests.cluster.harness import PATIENCE, rows


@pytest.mark.parametrize(
    ("keys", "validated"),
    [
        (["trainer.max_steps=20", "trainer.val_check_interval=8"], [8, 16, 20]),
        (["trainer.val_check_interval=0.5", "trainer.num_sanity_val_steps=1"], [3, 6, 9, 12]),
        (["trainer.accumulate_grad_batches=4"], [2, 4]),
        (["trainer.fast_dev_run=true"], [1]),
        (["trainer.max_time={seconds: 0}"], [0]),
        (["trainer.limit_val_batches=0", "trainer.strategy=ddp"], []),
    ],
)
def test_when_it_validates_and_stops(train, keys, validated):
    folder = train("pretrain-xe", *keys).wait().folders["pretrain-xe"]
    assert [row["step"] for row in rows(folder) if "val/CIDEr" in row] == validated
    assert rows(folder)[-1]["step"] == (validated or [12])[-1]
    assert (folder / "model.ckpt").exists()


def test_max_time_ends_every_rank_with_a_validated_model(train):
    done = train("pretrain-xe", "trainer.max_epochs=-1", "trainer.max_time=00:00:00:01", ranks=2).wait()
    assert "CIDEr" in done.json["stages"][0]["val"]


def record_gradient_norm(path, _):
    def save(module, *__):
        norm = torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
        path.write_text(str(float(norm)))

    StageModule.on_train_batch_end = save


def test_gradient_clipping(train, tmp_path):
    record = partial(record_gradient_norm, tmp_path / "norm")
    train("pretrain-xe", "trainer.gradient_clip_val=0.01", "trainer.max_steps=1", prepare=[record]).wait()
    assert float((tmp_path / "norm").read_text()) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainer.strategy": "ddp_spawn"}, "Unknown trainer.strategy"),
        ({"trainer.precision": "bf16-true"}, "trainer.precision is one of"),
        ({"trainer.logger": "wandb"}, "true or false"),
        ({"trainer.accumulate_grad_batches": 0}, "from 1 up"),
        ({"trainer.max_time": "soon"}, "Bad trainer setting"),
        ({"pretrain-xe.trainer.devices": 2, "rl-scst.trainer.devices": 3}, "same ranks"),
        ({"trainer.devices": 2, "trainer.val_check_interval": "00:00:10:00"}, "in batches"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(keys, message):
    with pytest.raises(UserError, match=message):
        Runner(plan("rl-scst", {"size": "tiny", "trainer.accelerator": "cpu"} | keys))


def test_settings_without_effect_reuse_the_stage_and_provenance_is_kept(train):
    folder = (
        train("pretrain-xe", "seed=3", "trainer.logger=true", "trainer.log_every_n_steps=1")
        .wait()
        .folders["pretrain-xe"]
    )
    with next(folder.glob("lightning_logs/*/metrics.csv")).open() as file:
        logged = [float(row["loss/xe"]) for row in csv.DictReader(file) if row["loss/xe"]]
    assert logged == [row["loss/xe"] for row in rows(folder) if "loss/xe" in row]
    run = json.loads((folder / "run.json").read_text())
    assert run["seed"] == OmegaConf.load(folder / "config.yaml").seed == 3
    assert run["starts"][0]["versions"]["torch"] in torch.__version__ and "commit" in run["starts"][0]

    keys = ["seed=3", "save_minutes=1", "workers=1", "trainer.logger=false", "trainer.strategy=ddp"]
    assert train("pretrain-xe", *keys, ranks=2).wait().json["stages"][0]["reused"]


def frequent_lines(_):
    progress.SECONDS_BETWEEN_LOG_LINES = 0


def test_a_log_file_gets_lines_and_no_bar(train):
    errors = train("pretrain-xe", prepare=[frequent_lines]).wait().errors
    assert "pretrain-xe: 7 of 12" in errors and "\x1b" not in errors


def write_to_terminal(name, _):
    os.dup2(os.open(name, os.O_WRONLY | os.O_NOCTTY), sys.stderr.fileno())


def test_a_terminal_gets_a_bar(train):
    screen, terminal = pty.openpty()
    command = train("pretrain-xe", env={"TERM": "xterm"}, prepare=[partial(write_to_terminal, os.ttyname(terminal))])
    shown = b""
    while b"100%" not in shown.partition(b"step 6, val CIDEr")[2]:
        assert select.select([screen], [], [], PATIENCE)[0], shown
        shown += os.read(screen, 4096)
    assert command.wait().json["stages"] and b"\x1b[" in shown
    os.close(screen)
    os.close(terminal)


def test_collapse_is_named_while_it_runs(train):
    errors = train("rl-scst", "rl-scst.max_length=3", "trainer.log_every_n_steps=2").wait().errors
    assert errors.count("run to the length limit") == 1
    assert errors.index("rl-scst may be collapsing at step 2") < errors.index("rl-scst: step 6")


def test_only_unhealthy_samples_get_a_warning(capsys):
    healthy = {"step": 20, "samples/cut-off": 0.02, "samples/distinct": 0.9, "samples/length": 9.5}
    warn = CollapseWarning("rl")
    warn([healthy])
    assert capsys.readouterr().err == ""
    warn([healthy, healthy | {"step": 40, "samples/distinct": 0.1}])
    assert "step 40: only 10% of a batch's images" in capsys.readouterr().err
