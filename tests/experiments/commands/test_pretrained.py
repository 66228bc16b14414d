"""The recipes for a pretrained model, through every command, on the tiny one."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from captionrl import Captioner
from captionrl.errors import UserError
from datamodules.sources.scenes import write_scenes
from experiments import evaluate, train
from experiments.training.folders import StageFolder
from tests.captionrl.pretrained.families import save

LEARNT = {"vlm-xe.trainer.max_epochs": 10, "vlm-xe.trainer.check_val_every_n_epoch": 10}


@pytest.fixture(scope="module")
def run(tiny):
    every_part = {"rewards.vision_language.weight": 0.5, "rewards.sn.weight": 0.3, "sentence_policy.beta": 0.9}
    every_part |= {"ren.gamma": 1, "kl": 0.1, "rl-vlm.trainer.max_steps": 2, "rl-vlm.weight_averaging": 0.5}
    return train("rl-vlm", tiny | LEARNT | every_part)


def test_xe_learns_and_rl_takes_every_part(run):
    losses = [row["loss/xe"] for row in StageFolder(run.earlier[0].dir).read_curves() if "loss/xe" in row]
    assert losses[-1] < 0.8 * losses[0]
    curves = {name for row in StageFolder(run.dir).read_curves() for name in row}
    assert {"reward/cider", "reward/sn", "loss/guidance", "loss/ren", "rl/kl"} <= curves


def test_a_checkpoint_holds_the_adapter_and_names_its_base(run):
    stored = torch.load(run.dir / "model.ckpt", weights_only=True)["networks"]["decoder"]
    assert all("lora_" in name for name in stored["weights"])
    assert (stored["settings"]["options"]["model"], stored["settings"]["options"]["revision"]) == ("tiny", "tiny")


def test_every_command_takes_it(run, command, tmp_path):
    assert evaluate(run, {"split": "val"}) == run.val != evaluate(run, {"split": "val", "untuned": True})
    evaluate(run, {"beam_size": 2, "output": tmp_path / "results.json"})
    stored = {row["image_id"]: row["caption"] for row in json.loads((tmp_path / "results.json").read_text())}
    paths = [write_scenes(tmp_path, 64) / name for name in stored]
    assert Captioner.load(run, beam_size=2).caption(paths) == list(stored.values())
    assert command("caption", run.dir, paths[0], "--json", beam_size=2).json[0]["caption"] == next(
        iter(stored.values())
    )
    assert command("report", run.earlier[0].dir, run.dir, "-o", tmp_path / "report.html").status == 0
    assert (tmp_path / "report.html").read_text().count("by kind of word") == 1
    assert "REN's weight" in command("explain", run.dir, paths[0]).out


def test_evaluate_shows_its_progress_and_the_time_left(run, command, monkeypatch):
    monkeypatch.setattr("captionrl.runtime.progress.SECONDS_BETWEEN_LOG_LINES", -1)
    assert "Captioning batches: 1 of 1, 0 s left" in command("evaluate", run.dir).err


def test_it_goes_on_with_other_data_but_not_with_another_prompt(run, tiny, tmp_path):
    for number in range(9):
        Image.new("RGB", (40, 20 + number), (25 * number, 0, 0)).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(f"Ein Bild in Rot Nr. {number}.")
    keys = tiny | {"start_from": run, "data": tmp_path, "trainer.max_steps": 1}
    assert train("vlm-xe", keys).val
    with pytest.raises(UserError, match="another model or prompt"):
        train("vlm-xe", keys | {"prompt": "Write alt text."})


def test_a_models_folder_counts_by_its_contents(tiny, tmp_path, command):
    folder = save("blip", tmp_path / "model")
    keys = tiny | {"model": folder, "prompt": "", "lora": None, "trainer.max_steps": 1, "max_length": 3}
    first = command("train", "vlm-xe", "--json", **keys | {"lora": "null"})
    assert "takes the plain path" in first.err and train("vlm-xe", keys).reused
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    assert not train("vlm-xe", keys).reused
    assert "have changed since training" in command("evaluate", first.json["stages"][0]["dir"]).err


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ("pretrain-xe", {"model": "tiny"}, "The recipes vlm-xe and rl-vlm"),
        ("pretrain-xe", {"lora.rank": 4}, "lora is for a pretrained model"),
        ("vlm-xe", {"model": "./gone"}, "There is no folder ./gone"),
        ("vlm-xe", {"decoder.lora_rank": 4}, "Unknown key"),
    ],
)
def test_a_mistake_is_named(tiny, recipe, keys, message):
    with pytest.raises(UserError, match=message):
        train(recipe, tiny | keys)


def test_the_plan_says_what_the_features_will_take(command, tmp_path):
    keys = {"size": "tiny", "cache_dir": tmp_path / "cache", "runs_dir": tmp_path / "runs", "trainer.max_steps": 1}
    before = command("train", "vlm-xe", "--plan", "--json", **keys).json
    (needed,) = before["features"]
    assert command("ablate", "pretrained", "--plan", "--json", rows="xe", **keys).json["features"] == [needed]
    assert "64 images" in command("train", "vlm-xe", "--plan", **keys).out and not (tmp_path / "runs").exists()
    trained = train("vlm-xe", keys)
    assert before["stages"] == [{"name": "vlm-xe", "dir": str(trained.dir), "trained": False}]
    assert needed["bytes"] == sum(file.stat().st_size for file in Path(needed["store"]).glob("*.f16"))
    after = command("train", "rl-vlm", "--plan", "--json", **keys).json
    assert [stage["trained"] for stage in after["stages"]] == [True, False] and not after["features"]


def test_a_stage_of_no_steps_is_the_untuned_model(run, tiny):
    assert train("vlm-xe", tiny | {"trainer.max_steps": 0}).val == evaluate(run, {"split": "val", "untuned": True})
