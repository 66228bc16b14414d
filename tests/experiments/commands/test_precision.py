"""bf16 is used where the hardware has it, and changes neither a resumed run, nor a score, nor a user's code."""

import pytest
import torch

from captionrl import Captioner
from datamodules.prepared import DataSettings, PreparedData
from experiments import evaluate, train
from experiments.training import fitting
from experiments.training.folders import StageFolder
from lightning_modules.xe import XeModule
from tests.cluster.harness import assert_same_stage, rows

AUTO = {"trainer.precision": "auto", "trainer.accelerator": "cpu"}
BACKBONE = {"encoder": "test_vit", "encoder_weights": "random", "image_size": 32}


@pytest.fixture
def hardware(monkeypatch):
    """Says whether the machine has bf16. torch emulates it where it does not."""

    def pretend(has_bf16):
        monkeypatch.setattr(fitting, "fastest_precision", lambda _: "bf16-mixed" if has_bf16 else "32-true")
        for module in ("datamodules.prepared", "captionrl.encoders.encoder"):
            monkeypatch.setattr(f"{module}.has_bf16", lambda *_: has_bf16)

    return pretend


def precisions(run):
    return [start["precision"] for start in StageFolder(run.dir).origin()["starts"]]


def test_a_stage_resumes_in_the_precision_that_it_began_in(hardware, tiny, tmp_path, monkeypatch):
    def interrupt(module, _):
        if module.global_step == 8:
            raise KeyboardInterrupt

    hardware(True)
    unbroken, keys = train("pretrain-xe", tiny | AUTO), tiny | AUTO | {"runs_dir": str(tmp_path)}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(XeModule, "on_before_backward", interrupt)
        train("pretrain-xe", keys)
    hardware(False)
    resumed = train("pretrain-xe", keys)
    assert precisions(resumed) == ["bf16-mixed"] * 2
    assert_same_stage(resumed.dir, unbroken.dir)
    assert precisions(train("pretrain-xe", keys | {"seed": 1})) == ["32-true"]


def product_type():
    return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype


def is_in_full_precision(rollout):
    return [float(product_type() == torch.float32)] * len(rollout)


def test_validation_and_a_users_reward_run_in_full_precision(hardware, tiny, monkeypatch):
    hardware(True)
    caption, types = XeModule.caption, set()
    monkeypatch.setattr(XeModule, "caption", lambda *given: types.add(product_type()) or caption(*given))
    run = train("rl-scst", tiny | AUTO | {"seed": 2, "rewards.exact.use": is_in_full_precision})
    assert precisions(run) == ["bf16-mixed"] and types == {torch.float32}
    assert {row["reward/exact"] for row in rows(run.dir) if "reward/exact" in row} == {1}
    assert evaluate(run, {"split": "val"})["CIDEr"] == run.val["CIDEr"]


@pytest.mark.parametrize("first_has_bf16", [True, False])
def test_a_filled_store_keeps_its_precision_on_another_machine(hardware, tiny, own_data, tmp_path, first_has_bf16):
    data = BACKBONE | {"data": str(own_data), "cache_dir": str(tmp_path / "cache"), "encoder_precision": "auto"}
    data["runs_dir"] = str(tmp_path / "runs")
    hardware(first_has_bf16)
    run = train("pretrain-xe", tiny | data)
    assert bool(Captioner.load(run).encoder.spec.bf16) == first_has_bf16
    hardware(not first_has_bf16)
    assert train("pretrain-xe", tiny | data).reused
    assert evaluate(run, {"split": "val"})["CIDEr"] == run.val["CIDEr"]
    assert len(list((tmp_path / "cache" / "features").iterdir())) == 1


def test_each_precision_has_its_own_features(hardware, tiny, own_data, tmp_path):
    hardware(True)
    pooled, data = [], BACKBONE | {"data": str(own_data), "cache_dir": str(tmp_path / "cache")}
    for precision in ("32-true", "bf16-mixed"):
        assert not train("pretrain-xe", tiny | data | {"encoder_precision": precision}).reused
        stored = PreparedData(DataSettings(**data, grid_size=4, encoder_precision=precision))
        pooled.append(stored.store.reader("pooled", {0: stored.digests[0]}).read([0]).vectors.float())
    assert 0 < (pooled[0] - pooled[1]).norm() < 0.05 * pooled[0].norm()
