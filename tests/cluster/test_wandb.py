"""Nothing here reaches W&B: runs are offline, and the two calls that would go online are replaced."""

import json
import os
import re
import struct
import sys
from functools import partial
from pathlib import Path
from signal import SIGKILL, SIGTERM
from unittest.mock import Mock

import pytest
from PIL import Image
lazy import wandb
lazy from wandb.proto.wandb_internal_pb2 import Record
lazy from wandb_workspaces.workspaces import Workspace

from experiments.ablation.command import prepare_study
from experiments.config.plan import plan
from experiments.training.fitting import _run_name
from tests.cluster.harness import Command, Trip, rows

RL_STEP = "lightning_modules.rl.module.RlModule.training_step"
BLOCK = 32768


@pytest.fixture
def default_mode(tmp_path):
    return {"WANDB_MODE": None, "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}


def records(path):
    """An offline run is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % BLOCK in range(1, 7):
            at += -at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_offline_runs_hold_the_local_curves_on_two_ranks_and_over_resumes(train, tmp_path, default_mode):
    keys = ["rl-mlpr", "trainer.log_every_n_steps=1", "seed=5"]
    train(*keys, ranks=2, env=default_mode, prepare=[Trip(RL_STEP, 2, SIGTERM)]).wait(143)
    (first,) = tmp_path.glob("runs/rl-mlpr-*/wandb/*/*.wandb")
    train(*keys, env=default_mode, prepare=[Trip(RL_STEP, 3, SIGKILL)]).wait(-SIGKILL)
    done = train(*keys, ranks=2, env=default_mode).wait()
    assert "W&B" not in done.errors and "wandb" not in done.errors.replace(str(tmp_path), "")

    ids, curves = set(), set()
    for name, folder in done.folders.items():
        (path,) = folder.glob("wandb/offline-run-*/*.wandb")
        stored = list(records(path))
        (run,) = (record.run for record in stored if record.HasField("run"))
        assert (run.project, run.run_group, run.display_name) == ("captionrl", "rl-mlpr", f"{name} seed=5")
        assert run.run_id == json.loads((folder / "run.json").read_text())["id"]
        assert values(run.config.update)["seed"] == 5
        history = [values(record.history.item) for record in stored if record.HasField("history")]
        assert [
            {k: v for k, v in row.items() if not k.startswith(("_", "examples", "sampled-"))} for row in history
        ] == rows(folder)
        ids.add(run.run_id)
        curves.update(*history)
    assert len(ids) == 3 and path.name == first.name
    assert {"reward/cider", "reward/vision_language"} <= curves

    assert values(run.config.update)["decoder"]["width"] == 32
    table, samples = (json.loads(file.read_text()) for file in sorted(path.parent.glob("files/media/table/*.json")))
    assert samples["columns"][2:] == ["reward", "reward/cider", "reward/vision_language"] and len(samples["data"]) == 12
    assert [row[2] for row in samples["data"]] == pytest.approx(
        [0.4 * row[3] + 0.6 * row[4] for row in samples["data"]], abs=1e-6
    )
    examples = json.loads((folder / "result.json").read_text())["examples"]
    assert [row[2:] for row in table["data"]] == [[each["caption"], "\n".join(each["references"])] for each in examples]
    staged = [file for file in tmp_path.rglob("staging/*") if file.read_bytes().startswith(b"\xff\xd8")]
    assert staged and Image.open(staged[0]).size == (128, 128)


def test_runs_are_named_by_their_keys_and_grouped_by_a_studys_row(tmp_path):
    tiny = {"size": "tiny", "runs_dir": str(tmp_path)}
    stages = plan("rl-scst", tiny | {"samples": 8, "decoder": "haf", "rl-scst.optimiser.lr": 0.1, "workers": 1})
    assert list(map(_run_name, stages)) == ["pretrain-xe decoder=haf", "rl-scst samples=8 optimiser.lr=0.1"]
    (tmp_path / "mine.yaml").write_text("rows: {a: rl-scst, b: {recipe: rl-scst, decoder: haf}}")
    design, _ = prepare_study(str(tmp_path / "mine.yaml"), tiny | {"seeds": "0,1"})
    assert [task.stage.row for task in design.tasks.values()] == [None, "mine: a", None, "mine: b"] * 2


def kill_wandb_service():
    (service,) = (pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split())
    os.kill(int(service), SIGKILL)


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds W&B's process through /proc")
def test_training_outlives_wandb_and_the_next_stage_has_a_run_again(train, default_mode):
    trip = Trip("lightning_modules.xe.XeModule.training_step", 2, kill_wandb_service)
    done = train("rl-scst", env=default_mode, prepare=[trip]).wait()
    assert done.errors.count("W&B failed") == 1 and "Traceback" not in done.errors
    (path,) = done.folders["rl-scst"].glob("wandb/*/*.wandb")
    assert sum(record.HasField("history") for record in records(path)) == len(rows(done.folders["rl-scst"]))


def test_logger_false_switches_it_off(train, default_mode):
    folder = train("pretrain-xe", "trainer.logger=false", env=default_mode).wait().folders["pretrain-xe"]
    assert rows(folder) and not (folder / "wandb").exists()


def pretend_to_be_wandb(path, has_key, _):
    def init(mode, resume, **__):
        assert not sys.stdin.isatty()  # or it would ask for a key
        if mode == "online" and not has_key:
            raise wandb.errors.UsageError("No API key configured.")
        steps = []

        def log(row, step):
            steps.append(step)
            path.write_text(json.dumps([mode, resume, sorted(set(steps))]))

        return Mock(log=log, step=2 if has_key else 0)

    wandb.init, sys.stdin = init, Mock(isatty=lambda: True)


@pytest.mark.parametrize(
    ("has_key", "expected"), [(True, ["online", "allow", [2, 3]]), (False, ["offline", None, [0, 1, 2, 3]])]
)
def test_online_sends_only_new_rows_and_without_a_key_stays_offline(train, tmp_path, default_mode, has_key, expected):
    prepare = [partial(pretend_to_be_wandb, tmp_path / "sent", has_key)]
    done = train("pretrain-xe", env=default_mode | {"WANDB_MODE": "online"}, prepare=prepare).wait()
    assert json.loads((tmp_path / "sent").read_text()) == expected
    assert ("W&B stays offline: No API key" in done.errors) != has_key


def keep_the_workspace(path, _):
    def save(workspace):
        path.write_text(workspace._to_model().model_dump_json())
        return Mock(url=f"{workspace.entity}/{workspace.project}")

    Workspace.save = save


def nested(value):
    """Every dictionary inside a JSON value."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from nested(item)


def test_the_dashboards_panels_are_the_curves_that_runs_log(train, tmp_path, default_mode):
    prepare = [partial(keep_the_workspace, tmp_path / "view")]
    Command("dashboard", "team", env=default_mode | {"WANDB_MODE": "offline"}, prepare=prepare).wait()
    view = json.loads((tmp_path / "view").read_text())
    assert "team" in view.values() and "examples" in json.dumps(view)
    plots = [part["config"] for part in nested(view) if part.get("view_type") == "Run History Line Plot"]
    patterns = [plot["metric_regex"] or f"^{re.escape(plot['metrics'][0])}$" for plot in plots]

    train(
        "rl-mlpr", "rl-mlpr.kl=0.1", "rl-mlpr.sample_dropout=false"
    ).wait()  # XE, the embedding, the sentence policy and KL
    train("rl-haf", "ren.estimator=eq18").wait()  # SN, and the REN that has the most curves
    folders = [path.parent for path in tmp_path.glob("runs/*/curves.jsonl")]
    logged = {curve for folder in folders for row in rows(folder) for curve in row} - {"step", "epoch"}
    assert [curve for curve in logged if not any(re.search(pattern, curve) for pattern in patterns)] == []
    assert [pattern for pattern in patterns if not any(re.search(pattern, curve) for curve in logged)] == []
