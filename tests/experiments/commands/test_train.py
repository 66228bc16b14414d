"""Which stages run, which are reused, and what a mistake says."""

import json
import shutil

import pytest
import torch
from PIL import Image

from captionrl.checkpoint import Checkpoint
from experiments.config.keys import parse_arguments
from experiments.config.plan import plan
from experiments.training.folders import StageFolder
from experiments.training.runner import train


def reused(recipe, keys):
    return [outcome.reused for outcome in train(recipe, keys)]


def test_json_lists_the_stages_and_a_second_run_reuses_them(command, tmp_path):
    first, second = (command("train", "rl-mlpr", "--json", size="tiny", runs_dir=tmp_path).json for _ in range(2))
    assert [stage["name"] for stage in first["stages"]] == ["pretrain-xe", "pretrain-embedding", "rl-mlpr"]
    assert not any(stage["reused"] for stage in first["stages"])
    assert second["stages"] == [stage | {"reused": True} for stage in first["stages"]]
    assert "text-to-image R@5" in first["stages"][1]["val"]


def test_the_summary_has_scores_captions_and_the_command_for_real_data(command, tiny):
    out = command("train", "rl-mlpr", **tiny).out
    assert all(part in out for part in ("CIDEr", "pretrain-xe", "reference:", "data=flickr8k"))


def test_a_key_makes_stale_only_the_stages_that_it_affects(tiny, tmp_path):
    keys = tiny | {"runs_dir": str(tmp_path)}
    train("rl-mlpr", keys)
    assert reused("rl-mlpr", keys | {"sentence_policy.beta": 0.5}) == [True, True, False]
    assert reused("rl-mlpr", keys | {"decoder.dropout": 0.2}) == [False, True, False]
    assert reused("rl-mlpr", keys | {"pretrain-embedding.seed": 1}) == [True, False, False]
    assert reused("rl-mlpr", keys | {"trainer.log_every_n_steps": 3, "trainer.accelerator": "cpu"}) == [True] * 3
    assert reused("rl-scst", keys) == [True, False]


def test_changed_data_is_stale_and_copied_data_is_not(tiny, own_data, tmp_path):
    keys = tiny | {"data": str(own_data), "runs_dir": str(tmp_path / "runs")}
    assert reused("pretrain-xe", keys) == [False]
    assert reused("pretrain-xe", keys | {"data": str(shutil.copytree(own_data, tmp_path / "copy"))}) == [True]
    Image.new("RGB", (9, 9), "red").save(own_data / "3.png")
    assert reused("pretrain-xe", keys) == [False]
    annotations = own_data / "metadata.jsonl"
    annotations.write_text(annotations.read_text().replace("picture", "drawing"))
    (outcome,) = train("pretrain-xe", keys)
    assert not outcome.reused and "drawing" in Checkpoint.load(outcome.folder.path).vocabulary.words
    assert reused("pretrain-xe", keys | {"image_size": 32}) == [False]


def test_the_same_seed_gives_the_same_weights(tiny, tmp_path):
    folders = (train("rl-mlpr", tiny | {"runs_dir": str(tmp_path / name)})[-1].folder.path for name in "ab")
    first, second = (Checkpoint.load(folder).networks["decoder"].state_dict() for folder in folders)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("recipe", ["rl-scst", "rl-mlpr"])
@pytest.mark.slow
def test_rl_starts_as_the_xe_model_decodes_and_at_its_own_rate(recipe, tiny):
    keys = {"pretrain-xe.trainer.max_epochs": 12, f"{recipe}.optimiser.lr": 1e-30}
    if recipe == "rl-mlpr":
        keys["sentence_policy.beta"] = 0.05
    xe, *_, rl = train(recipe, tiny | keys)
    assert rl.result["val"] == xe.result["val"]
    assert rl.folder.read_curves()[1]["lr"] == 1e-30


def test_the_best_epoch_is_kept(tiny, mlpr_run, command):
    (xe,) = train("pretrain-xe", tiny | {"trainer.max_epochs": 12})
    scores = [
        row["val/CIDEr"] for row in map(json.loads, xe.folder.curves.read_text().splitlines()) if "val/CIDEr" in row
    ]
    assert len(scores) == 12
    assert command("evaluate", xe.folder.path, "--json", split="val").json["CIDEr"] == max(scores)


def test_a_stage_that_stops_in_mid_epoch_is_validated(tiny):
    xe, rl = train("rl-scst", tiny | {"rl-scst.trainer.max_steps": 2})
    assert xe.result["step"] > 2
    assert [row["step"] for row in rl.folder.read_curves() if "val/CIDEr" in row] == [0, 2]
    assert "CIDEr" in rl.result["val"]


def test_start_from_takes_a_finished_stage(tiny, mlpr_run):
    (outcome,) = train("rl-scst", tiny | {"start_from": str(mlpr_run)})
    assert set(Checkpoint.load(outcome.folder.path).networks) == {"decoder"}


def test_editing_a_users_reward_or_what_it_imports_makes_its_stage_stale(command, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "import my_scale\ndef short(rollout):\n    print('noise')\n"
    source += "    return [-1.0 * my_scale.SCALE] * len(rollout.captions)\n"
    (tmp_path / "my_scale.py").write_text("SCALE = 1")
    (tmp_path / "rewards.py").write_text(source)

    def run():
        arguments = "rewards.short.use=rewards.py:short", "rewards.short.weight=0.1"
        stage = command("train", "rl-scst", *arguments, "--json", **tiny).json["stages"][-1]
        curves = StageFolder(tmp_path / stage["dir"]).read_curves()
        return stage["reused"], next(row["reward/short"] for row in curves if "reward/short" in row)

    assert [run(), run()] == [(False, -1), (True, -1)]
    (tmp_path / "rewards.py").write_text(source.replace("-1.0", "-2.0"))
    assert run() == (False, -2)
    (tmp_path / "my_scale.py").write_text("SCALE = 2")
    assert run() == (False, -4)


def test_a_nan_reward_stops_the_run_before_the_update(command, tiny, tmp_path, monkeypatch):
    train("pretrain-xe", tiny)
    updates = []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: updates.append(1))
    (tmp_path / "mine.py").write_text("def odd(rollout):\n    return [float('nan')] * len(rollout.captions)\n")
    failed = command("train", "rl-scst", f"rewards.odd.use={tmp_path}/mine.py:odd", **tiny)
    assert failed.status == 1 and "The reward 'odd' returned NaN for image images/" in failed.err
    assert not updates


def test_a_recipe_file_extends_a_built_in_one_and_finds_its_neighbours(tiny, tmp_path):
    (tmp_path / "mine.py").write_text("def one(rollout):\n    return [1] * len(rollout.captions)\n")
    (tmp_path / "my-xe.yaml").write_text("\ufeffextends: pretrain-xe\r\ndecoder: topdown\r\n")
    (tmp_path / "my.rl.yaml").write_text(
        "extends: rl-scst\nstart_from: my-xe.yaml\nrewards.one.use: mine.py:one\nseed: 4"
    )
    xe, rl = train(str(tmp_path / "my.rl.yaml"), tiny | {"my.rl.samples": 2})
    assert (xe.stage.name, xe.stage.config.decoder.use, rl.stage.config.samples) == ("my-xe", "topdown", 2)
    assert (xe.stage.config.seed, rl.stage.config.seed) == (4, 4)


def test_what_any_of_the_users_recipes_says_about_the_data_holds_for_every_stage(tmp_path):
    (tmp_path / "xe.yaml").write_text("extends: pretrain-xe\nencoder: resnet18\nsmall: {grid_size: 3}")
    (tmp_path / "rl.YAML").write_text("extends: rl-mlpr\nstart_from: xe.yaml\nsmall: {min_count: 2}\npaper: {seed: 9}")
    configs = [stage.config for stage in plan(str(tmp_path / "rl.YAML"), {})]
    assert [(c.encoder, c.grid_size, c.min_count, c.seed) for c in configs] == [("resnet18", 3, 2, 0)] * 3


@pytest.mark.parametrize(
    ("trainer", "epochs"), [("{max_steps: 999}", -1), ("{max_steps: 999, max_epochs: 7}", 7), ("{max_steps: -1}", 3)]
)
def test_a_number_of_steps_lifts_only_the_built_in_limit_on_epochs(tmp_path, trainer, epochs):
    (tmp_path / "rl.yaml").write_text(f"extends: rl-scst\ntrainer: {trainer}")
    assert plan(str(tmp_path / "rl.yaml"), {})[-1].config.trainer["max_epochs"] == epochs


@pytest.mark.slow
def test_a_handful_of_images_is_enough_to_learn_from_at_the_default_settings(command, own_data, tmp_path):
    keys = {"data": own_data, "size": "small", "encoder": "patches", "decoder.width": 64, "runs_dir": tmp_path}
    (stage,) = command("train", "pretrain-xe", "--json", **keys).json["stages"]
    assert json.loads((tmp_path / stage["dir"] / "curves.jsonl").read_text().splitlines()[-1])["step"] == 8 * 20
    assert stage["val"]["length"] > 4 and stage["val"]["CIDEr"] > 0.5


def test_a_model_that_does_not_fit_is_refused_before_any_stage_trains(command, mlpr_run, own_data, tmp_path):
    keys = {"rewards.vision_language.network": mlpr_run, "data": own_data, "min_count": 9}
    failed = command("train", "rl-mlpr", size="tiny", runs_dir=tmp_path, **keys)
    assert "data=scenes min_count=1" in failed.err and "training in" not in failed.err


def test_users_parts_that_cannot_be_called_are_named(command, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from captionrl.networks.decoders.lstm import FedLstm\n"
        "class Needy:\n    def __init__(self, size): ...\n"
        "def lonely(rewards): ...\n"
        "def blind(rollout): ...\nblind.levels = 'pooled'\n"
    )
    start = train("pretrain-xe", tiny | {"decoder": "mine.py:FedLstm"})[0].folder.path
    cases = {
        "rewards.x.use=mine.py:Needy": "mine.py:Needy raised TypeError",
        "baseline=mine.py:lonely": "'mine.py:lonely' raised TypeError",
        "rewards.x.use=mine.py:blind": "must be a list out of",
        f"start_from={start}": "start_decoder=mine.py:FedLstm",
    }
    for argument, message in cases.items():
        assert message in command("train", "rl-scst", argument, **tiny).err
    assert command("train", "rl-scst", start_from=start, start_decoder="mine.py:FedLstm", **tiny).status == 0


def test_where_keys_apply():
    keys = ["rl-haf.seed=2", "seed=1", "ren.gamma=5", "rewards.bleu.weight=0.5", "data=007", "optimiser.lr=1e-5"]
    xe, sn, sentence, ren = (stage.config for stage in plan("rl-haf", parse_arguments(keys)))
    assert [config.seed for config in (xe, sn, sentence, ren)] == [1, 1, 1, 2]
    assert (sentence.ren, ren.ren.gamma) == (None, 5)
    assert sentence.rewards["bleu"].weight == ren.rewards["bleu"].weight == 0.5
    assert (xe.data, xe.optimiser.lr) == ("007", 1e-5)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("rl-mlrp", "Did you mean 'rl-mlpr'?"),
        ("gone.yaml", "no recipe file gone.yaml"),
        ("rl-mlpr sede=1", "Did you mean 'seed'?"),
        ("rl-mlpr lr=1", "Did you mean 'optimiser.lr'?"),
        ("rl-mlpr trainer.max_step=1", "Did you mean 'trainer.max_steps'?"),
        ("rl-mlpr rl-mlpr.sample=1", "Did you mean 'rl-mlpr.samples'?"),
        ("rl-mlpr rewards.cider.wieght=1", "Did you mean 'rewards.cider.weight'?"),
        ("rl-mlpr haf-xe.seed=1", "stages are pretrain-xe, pretrain-embedding, rl-mlpr"),
        ("rl-mlpr epochs=3", "Did you mean 'trainer.max_epochs'?"),
        ("rl-mlpr rewards.cider=0.5", "rewards.cider.weight=0.5"),
        ("rl-mlpr ren=true", "ren is a section"),
        ("rl-mlpr trainer.max_epochs=1.5", "whole number"),
        ("rl-mlpr trainer.check_val_every_n_epoch=0", "whole number from 1"),
        ("rl-mlpr trainer.limit_train_batches=0.01", "Bad trainer setting"),
        ("rl-mlpr encoder=test_vit encoder_weights=random image_size=20 decoder=haf", "cannot read 20 pixels"),
        ("rl-mlpr seed", "Expected key=value"),
        ("rl-mlpr seed=one", "Bad value for seed"),
        ("rl-mlpr seed=[", "Bad value for seed"),
        ("rl-mlpr decoder.dropout=2", "dropout must be between 0 and 0.99"),
        ("rl-mlpr decoder=topdwn", "Did you mean 'topdown'?"),
        ("rl-mlpr size=smal", "Did you mean 'small'?"),
        ("rl-mlpr encoder=resnet5O", "Did you mean 'resnet5"),
        ("rl-mlpr encoder=resnet18 encoder_weights=gone.pt", "weights are not at"),
        ("rl-mlpr data=gone", "gone: no such file or folder"),
        ("rl-mlpr min_count=9999", "Lower min_count"),
        ("rl-mlpr rewards.cidr.weight=1", "Did you mean 'cider'?"),
        ("rl-mlpr rewards.x.use=gone.py:f", "no Python file gone.py"),
        ("rl-mlpr rewards.vision_language=null", "set sentence_policy.guidance=0"),
        ("rl-mlpr baseline=leave-one-out samples=1", "samples=2"),
        ("rl-mlpr trainer.precision=7", "Bad trainer setting"),
        ("rl-scst rewards.cider=null", "needs a reward"),
        ("rl-scst start_from=rl-scst", "needs itself"),
        ("rl-scst start_from=pretrain-sn", "holds no decoder"),
        ("rl-mlpr rl-mlpr.min_count=20", "another vocabulary"),
        ("rl-scst rl-scst.image_size=32", "trained on other features"),
    ],
)
def test_a_mistake_gets_a_short_error_with_advice(command, tiny, arguments, advice):
    recipe, *keys = arguments.split()
    failed = command("train", recipe, *(f"{key}={value}" for key, value in tiny.items()), *keys)
    error = failed.err[failed.err.index("Error: ") :]
    assert failed.status == 1 and failed.out == ""
    assert advice in error and len(error) < 400
