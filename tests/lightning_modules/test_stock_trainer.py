"""The modules and the DataModule under a Trainer that we did not make."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close

from captionrl.errors import UserError
from datamodules.datamodule import CaptionDataModule
from datamodules.prepared import DataSettings, PreparedData
from experiments import build, evaluate, train
from lightning_modules.rl.module import RlModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trainer(folder, *callbacks, **options):
    options = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False} | options
    return pl.Trainer(callbacks=list(callbacks), logger=pl.loggers.CSVLogger(folder), log_every_n_steps=2, **options)


@pytest.mark.parametrize(
    ("recipe", "monitor", "loss"),
    [
        ("pretrain-xe", "CIDEr", "xe"),
        ("pretrain-embedding", "recall", "hinge"),
        ("pretrain-sn", "recall", "hinge"),
        ("rl-mlpr", "CIDEr", "guidance"),
        ("rl-haf", "CIDEr", "ren"),
    ],
)
def test_fit_test_predict_and_load(tiny, tmp_path, recipe, monitor, loss):
    module, data = build(recipe, tiny | {f"{recipe}.weight_averaging": 0.5})
    keep = pl.callbacks.ModelCheckpoint(monitor=f"val/{monitor}", mode="max")
    stop = pl.callbacks.EarlyStopping(f"val/{monitor}", mode="max", patience=1, min_delta=99)
    fitted = trainer(tmp_path, keep, stop, max_epochs=9)
    fitted.fit(module, data)
    assert fitted.current_epoch == 2
    with Path(fitted.logger.log_dir, "metrics.csv").open() as file:
        assert {f"loss/{loss}", f"val/{monitor}"} <= set(next(csv.reader(file)))

    best = type(module).load_from_checkpoint(keep.best_model_path)
    assert fitted.validate(best, data, verbose=False)[0][f"val/{monitor}"] == float(keep.best_model_score)
    (scores,), (predicted,) = fitted.test(best, data, verbose=False), fitted.predict(best, data)
    if monitor == "CIDEr":
        output = tmp_path / "results.json"
        expected = evaluate(keep.best_model_path, {"output": output})
        assert scores == pytest.approx({f"test/{name}": value for name, value in expected.items()}, rel=1e-6)
        assert predicted == json.loads(output.read_text())
    trainer(tmp_path, max_steps=1).fit(best, data)


def test_a_trainer_trains_as_train_does(tiny, tmp_path):
    keys = tiny | {"rl-mlpr.trainer.limit_val_batches": 0}
    module, data = build("rl-mlpr", keys)
    trainer(tmp_path, max_epochs=1).fit(module, data)
    assert_close(
        module.state_dict(), RlModule.load_from_checkpoint(train("rl-mlpr", keys)).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("saving", "workers"), [({"every_n_train_steps": 4}, 0), ({"every_n_epochs": 1}, 1)])
@pytest.mark.slow
def test_lightnings_own_checkpoints_resume_exactly(tiny, tmp_path, saving, workers):
    keys = tiny | {"rl-scst.workers": workers, "baseline": "frozen"}
    unbroken, data = build("rl-scst", keys)
    keep = pl.callbacks.ModelCheckpoint(tmp_path / "saved", "{step:02}", save_top_k=-1, **saving)
    trainer(tmp_path, keep, max_epochs=2).fit(unbroken, data)
    resumed, data = build("rl-scst", keys)
    trainer(tmp_path, max_epochs=2).fit(resumed, data, ckpt_path=min(tmp_path.glob("saved/*")), weights_only=True)
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_loaded_module_compares_with_the_stages_start_and_scores_its_rewards(tiny, tmp_path):
    module, data = build("rl-scst", tiny | {"baseline": "frozen", "rewards.bleu.weight": 1})
    (fitted := trainer(tmp_path, max_steps=2)).fit(module, data)
    fitted.save_checkpoint(path := tmp_path / "trained.ckpt")
    loaded = RlModule.load_from_checkpoint(path)
    assert "test/reward/bleu" in fitted.test(loaded, data, verbose=False)[0]
    assert_close(*(each.frozen_captions.policy.state_dict() for each in (loaded, module)), rtol=0, atol=0)


def test_a_datamodule_prepares_itself(tiny, tmp_path):
    module, built = build("pretrain-xe", tiny)
    settings = DataSettings(grid_size=4, min_count=1, scene_count=64, cache_dir=str(tmp_path / "cache"))
    fresh = CaptionDataModule(PreparedData(settings), module.policy.levels)
    assert trainer(tmp_path).test(module, fresh, verbose=False) == trainer(tmp_path).test(module, built, verbose=False)


def test_a_checkpoint_runs_a_users_file_only_if_it_is_named_again(tiny, tmp_path):
    ran, use = tmp_path / "ran", f"{tmp_path}/mine.py:one"
    (tmp_path / "mine.py").write_text("def one(rollout):\n    return [1.0] * len(rollout)\n")
    module, data = build("rl-scst", tiny | {"rewards.one.use": use})
    (fitted := trainer(tmp_path, max_steps=1)).fit(module, data)
    fitted.save_checkpoint(path := tmp_path / "mine.ckpt")
    with (tmp_path / "mine.py").open("a") as file:
        file.write(f"open({str(ran)!r}, 'w').close()\n")
    assert trainer(tmp_path).test(RlModule.load_from_checkpoint(path), data, verbose=False)
    with pytest.raises(UserError, match="never allowed to run"):
        trainer(tmp_path, max_steps=1).fit(RlModule.load_from_checkpoint(path), data)
    assert not ran.exists()
    trainer(tmp_path, max_steps=1).fit(RlModule.load_from_checkpoint(path, parts={"rewards.one.use": use}), data)
    assert ran.exists()


@pytest.mark.slow
def test_two_ranks_see_all_the_data_and_give_the_scores_of_one(tmp_path):
    script = Path(__file__).with_name("stock_ranks.py")
    ended = subprocess.run(
        [sys.executable, script, tmp_path], env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, timeout=240
    )
    assert ended.returncode == 0, ended.stderr.decode()
    for recipe in ("pretrain-xe", "pretrain-sn", "rl-mlpr"):
        first, second = (json.loads((tmp_path / f"{recipe}.{rank}.json").read_text()) for rank in (0, 1))
        assert len(first["images"]) == len(second["images"]) == 15
        assert len({*first["images"], *second["images"]}) == 30 and first["scores"] == second["scores"]
        module, data = build(recipe, {"size": "tiny", "runs_dir": tmp_path / "runs", "scene_count": 40})
        alone = trainer(tmp_path).test(type(module).load_from_checkpoint(first["model"]), data, verbose=False)
        assert alone == [first["scores"]]
        assert "images" in torch.load(first["model"], weights_only=True)
