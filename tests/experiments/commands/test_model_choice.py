"""Which of a stage's models is delivered."""

import pytest
import torch

from captionrl.checkpoint import Checkpoint
from captionrl.errors import UserError
from experiments.training import launch
from experiments.training.runner import train

LEARNT = {"pretrain-xe.trainer.max_epochs": 12}
SHORT = "def short(rollout):\n    return [-len(caption.split()) for caption in rollout.captions]\n"


def test_rl_that_does_harm_delivers_its_start_and_says_so(command, tiny, tmp_path):
    keys = tiny | LEARNT | {"rl-scst.optimiser.lr": 0.3, "rl-scst.weight_averaging": 0.1}
    xe, rl = train("rl-scst", keys)
    scores = [row["val/CIDEr"] for row in rl.folder.read_curves() if "val/CIDEr" in row]
    assert scores[0] == xe.result["val"]["CIDEr"] > scores[1]
    assert (rl.result["step"], rl.result["val"]) == (0, xe.result["val"])
    start, kept = (Checkpoint.load(each.folder.path).networks["decoder"].state_dict() for each in (xe, rl))
    torch.testing.assert_close(kept, start, rtol=0, atol=0)
    again = command("train", "rl-scst", "--json", **keys)
    assert "rl-scst kept its starting model" in again.err
    assert [stage["kept_start"] for stage in again.json["stages"]] == [False, True]
    notes = command("report", xe.folder.path, rl.folder.path, "--json", "-o", tmp_path / "report.html").json["notes"]
    assert sum("kept its starting model" in note for note in notes) == 1


def test_keep_last_delivers_a_model_that_scores_less(tiny):
    xe, rl = train("rl-scst", tiny | LEARNT | {"rl-scst.optimiser.lr": 0.3, "rl-scst.keep": "last"})
    assert rl.result["step"] == rl.folder.steps_done() > 0 and not rl.result["kept_start"]
    scores = [row["val/CIDEr"] for row in rl.folder.read_curves() if "val/CIDEr" in row]
    assert rl.result["val"]["CIDEr"] == scores[-1] < scores[0] == xe.result["val"]["CIDEr"]
    with pytest.raises(UserError, match="keep 'lats'"):
        train("rl-scst", tiny | {"keep": "lats"})


def test_a_stage_with_a_users_reward_chooses_by_that_reward(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(SHORT)
    keys = {"rewards.short.use": f"{tmp_path}/mine.py:short", "rl-scst.optimiser.lr": 0.02}
    xe, rl = train("rl-scst", tiny | LEARNT | keys | {"rl-scst.trainer.max_epochs": 3})
    rows = [row for row in rl.folder.read_curves() if "val/reward" in row]
    assert rl.result["val"]["CIDEr"] < xe.result["val"]["CIDEr"] and rl.result["step"] > 0
    assert rl.result["val_rewards"]["reward"] == max(row["val/reward"] for row in rows)
    assert rl.result["val_rewards"]["reward/short"] == -rl.result["val"]["length"]


def test_the_papers_rewards_and_one_that_is_only_logged_choose_by_cider(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(SHORT)
    keys = {"rewards.short.use": f"{tmp_path}/mine.py:short", "rewards.short.weight": 0, "rewards.sn.weight": 0.3}
    rl = train("rl-mlpr", tiny | keys)[-1]
    assert "val_rewards" not in rl.result
    assert rl.result["val"]["CIDEr"] == max(row.get("val/CIDEr", 0) for row in rl.folder.read_curves())


def test_a_mac_trains_on_its_cpu_unless_asked(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert launch.hardware({})["accelerator"] == "cpu"
    assert launch.hardware({"accelerator": "mps"})["accelerator"] == "mps"
