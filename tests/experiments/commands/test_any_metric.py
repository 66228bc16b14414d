"""Validation, `evaluate` and the choice of a model take every score, diagnostic and reward."""

import json
from types import SimpleNamespace

import pytest
import torch

from captionrl.errors import UserError
from experiments import evaluate, search, train
from lightning_modules.xe import XeModule
from tests.cluster.harness import rows


def short(rollout, limit):
    return [-abs(len(words) - limit) for words in rollout.words]


class Letters:
    def __call__(self, rollout):
        return [[len(word) for word in words] for words in rollout.words]


def characters(captions, references):
    return [len(caption.replace(" ", "")) for caption in captions]


def test_rewards_and_metrics_are_told_apart_and_agree_with_evaluate(tiny, tmp_path):
    asked = {"metrics": [short, Letters, characters, "length"], "metrics.short.limit": 0}
    run = train("pretrain-xe", tiny | asked)
    assert run.val["short"] == -run.val["length"] < 0
    assert run.val["Letters"] == run.val["characters"] > 0
    scores = evaluate(run, asked | {"split": "val"})
    assert scores == {name: run.val[name] for name in scores} and "Letters" in scores


def test_a_learnt_reward_is_measured_as_training_sees_it(tiny):
    run = train("rl-mlpr", tiny | {"rl-mlpr.metrics": "vision_language", "rl-mlpr.monitor": "reward"})
    assert run.val["vision_language"] == pytest.approx(run.val_rewards["reward/vision_language"], abs=1e-5)
    assert (
        evaluate(run, {"split": "val", "metrics": "vision_language"})["vision_language"] == run.val["vision_language"]
    )
    (xe,) = (stage for stage in run.earlier if stage.name == "pretrain-xe")
    with pytest.raises(UserError, match=r"metrics\.vision_language\.network=FOLDER"):
        evaluate(xe, {"metrics": "vision_language"})
    (network,) = (stage for stage in run.earlier if stage.name == "pretrain-embedding")
    assert "vision_language" in evaluate(xe, {"metrics": "vision_language", "metrics.vision_language.network": network})


def test_monitor_brings_its_metric_and_keeps_the_lowest_where_lower_is_better(tiny, tmp_path):
    (words := tmp_path / "words.txt").write_text("circle\nsquare\ntriangle\nred\nblue\ngreen\nyellow\n")
    run = train("pretrain-xe", tiny | {"monitor": "CHAIRs", "metrics.chair.words": words, "trainer.max_epochs": 5})
    scores = [row["val/CHAIRs"] for row in rows(run.dir) if "val/CHAIRs" in row]
    assert run.val["CHAIRs"] == min(scores) < max(scores)


def test_a_rewards_wrong_key_is_named_before_training(tiny):
    with pytest.raises(UserError, match=r"Did you mean 'metrics\.objects\.words'"):
        train("pretrain-xe", tiny | {"metrics": "objects", "metrics.objects.word": "x"})


def test_keys_may_have_dashes_as_a_sweep_agent_passes_them(command, tiny):
    dashed = [f"--{key}={value}" for key, value in (tiny | {"optimiser.lr": 0.01}).items()]
    assert command("train", "pretrain-xe", *dashed, "--json").json["stages"][0]["dir"] == str(
        train("pretrain-xe", tiny).dir
    )
    assert "Expected key=value" in command("train", "pretrain-xe", "--jsno").err


@pytest.mark.slow
def test_a_search_tunes_the_last_stage_on_validation_and_goes_on_where_it_was(command, tiny, tmp_path):
    keys = tiny | {"runs_dir": tmp_path, "optimiser.lr": "log:1e-4..1e-2", "baseline": "one-of:none,greedy"}
    keys["rewards.bleu.weight"] = 0.5
    found = command("search", "rl-scst", "--json", samples="2..4", trials=2, **keys).json
    assert len(list(tmp_path.glob("pretrain-xe-*"))) == 1 and not list(tmp_path.glob("*/captions_test*"))
    for trial in found["trials"]:
        assert (
            trial["score"] == json.loads((tmp_path / trial["dir"] / "result.json").read_text())["val_rewards"]["reward"]
        )
        assert f"samples: {trial['keys']['samples']}" in (tmp_path / trial["dir"] / "config.yaml").read_text()
        assert "reward/bleu" in rows(tmp_path / trial["dir"])[1]
    assert found["best"]["score"] == max(trial["score"] for trial in found["trials"])
    more = command("search", "rl-scst", samples="2..4", trials=3, **keys)
    assert more.err.count("training in") == 1 and "The best is " in more.out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "Give a key a range"),
        ({"rewards.bleu.weight": "0.1..1.0"}, "would change the reward"),
        ({"samples": "5..2"}, "Bad range"),
        ({"samples": "0..2"}, "samples must be"),
        ({"sample": "1..2"}, "samples"),
    ],
)
def test_a_bad_search_is_refused_before_training(command, tiny, keys, message):
    ended = command("search", "rl-scst", **tiny | keys)
    assert ended.status == 1 and message in ended.err and "training in" not in ended.err


def test_searched_values_are_not_rounded_out_of_their_range():
    near_one = SimpleNamespace(low=0.999, high=0.9999)
    assert [search._rounded(value, near_one) for value in (0.999612, 0.99989999)] == [0.99961, 0.9999]


def test_a_stored_monitor_never_runs_its_file(tiny, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    stored = torch.load(train("pretrain-xe", tiny).dir / "model.ckpt")
    del stored["config"]["metrics"]
    stored["config"]["monitor"] = f"{tmp_path}/mine.py:f"
    torch.save(stored, tmp_path / "edited.ckpt")
    assert XeModule.load_from_checkpoint(tmp_path / "edited.ckpt").monitor == "CIDEr"
