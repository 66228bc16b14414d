"""`train`, `evaluate`, `ablate` and `build`, with parts that are defined where they are called."""

import csv
import signal
import subprocess
import sys
import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from captionrl import Captioner
from captionrl.errors import UserError
from captionrl.networks.decoders.lstm import FedLstm
from captionrl.runtime import allocator
from experiments import ablate, build, evaluate, train
from experiments.config.plan import plan
from experiments.training.folders import StageFolder
from lightning_modules.xe import XeModule
from rewards.credit.base import Credit
from tests.test_docs import blocks


def cell(source):
    """As a notebook runs it: with no file."""
    exec(source, namespace := {"__name__": "__main__"})
    return namespace


def curve(run, name):
    return [row[name] for row in StageFolder(run.dir).read_curves() if name in row]


def test_a_changed_function_or_setting_trains_again_and_the_same_one_does_not(tiny):
    source = "SCALE = {}\ndef flat(rollout, offset=0):\n    return [SCALE + offset] * len(rollout)"

    def run(scale, **keys):
        run = train("rl-scst", tiny | {"rewards": {"flat": {"use": cell(source.format(scale))["flat"], **keys}}})
        return run.reused, curve(run, "reward/flat")

    assert [run(1), run(1), run(2), run(2, offset=5)] == [(False, [1]), (True, [1]), (False, [2]), (False, [7])]


def test_a_rollout_gives_each_captions_image(tiny):
    def named(rollout):
        pairs = zip(rollout.image_paths, rollout.image_ids, strict=True)
        return [path.is_file() and path.as_posix().endswith(name) for path, name in pairs]

    assert curve(train("rl-scst", tiny | {"rewards.named": named}), "reward/named") == [1]


def test_an_objective_and_a_credit_part_decide_the_update(tiny):
    def weights(**keys):
        run = train("rl-scst", tiny | {"rl-scst.trainer.limit_val_batches": 0} | keys)
        return torch.load(run.dir / "model.ckpt")["networks"]["decoder"]["weights"]["head.bias"]

    def reinforce(experience, sign=1):
        return -sign * (experience.advantages * experience.log_probs).sum(-1).mean()

    def negated(rollout, rewards, advantages):
        return -advantages

    assert torch.equal(weights(objective=reinforce), weights())
    assert torch.equal(weights(objective=reinforce, **{"objective.sign": -1}), weights(credit=negated))
    assert not torch.equal(weights(credit=negated), weights())


def test_a_credit_part_learns_by_its_own_loss(tiny):
    class Critic(nn.Module):
        def __init__(self, start):
            super().__init__()
            self.value = nn.Parameter(torch.tensor(start))

        def forward(self, rollout, rewards, advantages):
            return Credit(advantages, {"critic": self.value.square()}, {"critic": self.value.clone()})

    keys = {"credit": Critic, "credit.start": 1.0, "trainer.log_every_n_steps": 1}
    assert curve(train("rl-scst", tiny | keys), "critic")[:3] == pytest.approx([1, 0.999, 0.998], abs=1e-5)


def test_an_objective_trains_its_weights_on_a_copy_of_the_users_object(tiny):
    class Shrinking(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Parameter(torch.tensor(1.0))

        def forward(self, experience):
            return self.value + 0 * experience.log_probs.sum()

    keys = tiny | {"objective": Shrinking(), "trainer.log_every_n_steps": 1}
    assert curve(train("rl-scst", keys), "loss/policy")[:2] == pytest.approx([1, 0.999], abs=1e-5)
    assert train("rl-scst", keys).reused


def test_another_part_does_not_get_the_settings_of_the_one_it_replaces(tiny, tmp_path):
    (tmp_path / "mine.py").write_text("def f(a, b, c, decay=1): ...\ndef g(a, b, c, power=1): ...")
    (recipe := tmp_path / "mine.yaml").write_text("extends: rl-scst\ncredit: {decay: 0.5, use: 'mine.py:f'}")
    for keys, options in (
        ({}, {"decay": 0.5}),
        ({"credit": "even"}, {}),
        ({"credit.power": 2, "credit": f"{tmp_path}/mine.py:g"}, {"power": 2}),
    ):
        assert plan(str(recipe), tiny | keys)[-1].config.credit_options == options


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("256, 0, 0", "256, 0, 0\n    padding = 0"), "must not be one of its tokens"),
        (('("pooled",)', '"pooled"'), "must be a list out of"),
        (("return Step(self.head(hidden), (hidden,))", "return self.head(hidden), (hidden,)"), "must return Step"),
        (("nn.Linear(hidden, 256)", "nn.Linear(hidden, 99)"), "its tokenizer has 256 tokens"),
    ],
)
def test_a_mistake_in_a_policy_is_named(tiny, edit, message):
    (source,) = (block for block in blocks("docs/extending.md", "python") if "ByteGru" in block)
    with pytest.raises(UserError, match=message):
        train("pretrain-xe", tiny | {"decoder": cell(source.replace(*edit))["ByteGru"]})


def test_a_metric_picks_the_model(tiny):
    def brevity(captions, references, scale=1):
        return [-scale * len(caption.split()) for caption in captions]

    keys = {"metrics": [brevity], "metrics.brevity.scale": 2}
    run = train("pretrain-xe", tiny | keys | {"monitor": "brevity", "trainer.max_epochs": 8})
    assert run.val["brevity"] == max(curve(run, "val/brevity")) == -2 * run.val["length"]
    assert run.val["CIDEr"] < max(curve(run, "val/CIDEr"))
    assert evaluate(run, keys | {"split": "val"})["brevity"] == run.val["brevity"]


def test_a_decoder_class_takes_settings_that_its_checkpoint_keeps(tiny):
    class Mine(FedLstm):
        def __init__(self, settings, shapes, extra=1):
            super().__init__(settings, shapes)
            self.register_buffer("extra", torch.zeros(extra))

    run = train("rl-scst", tiny | {"decoder": Mine, "decoder.extra": 3})
    assert len(Captioner.load(run, decoder=Mine).decoder.extra) == 3
    assert evaluate(run, {"split": "val", "decoder": Mine}) == run.val


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rewards.x": lambda rollout, limit=3: 0, "rewards.x.limt": 1}, "Did you mean 'rewards.x.limit'"),
        ({"rewards.cider.eos": "maybe"}, "Bad value for rewards.cider.eos"),
        ({"decoder.widht": 8}, "Did you mean 'decoder.width'"),
        ({"objective.clip": 1}, "Unknown key 'objective.clip'"),
        ({"objective": "reinforse"}, "Did you mean 'reinforce'"),
        ({"objective": lambda experience: experience.log_probs}, "must return a tensor of one number"),
        ({"credit": lambda rollout, rewards, advantages: rewards.total}, "must return a finite tensor of shape"),
        ({"metrics": lambda captions, references: 1.0}, "must return a finite number for each"),
        ({"monitor": "CIDR"}, "Did you mean 'CIDEr'"),
        ({"callbacks.stop.use": "EarlyStoping"}, "Did you mean 'EarlyStopping'"),
        ({"callbacks.EarlyStopping.patiense": 1}, "Did you mean 'callbacks.EarlyStopping.patience'"),
        ({"callbacks.EarlyStopping.patience": 1}, "Making the callback EarlyStopping raised TypeError"),
    ],
)
def test_a_mistake_raises_an_error_that_names_it(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        train("rl-scst", tiny | keys)


def test_a_recipe_names_callbacks_and_loggers(tiny, tmp_path):
    (recipe := tmp_path / "stops.yaml").write_text(
        "extends: pretrain-xe\ntrainer: {max_epochs: 9}\nloggers: {CSVLogger: {}}\n"
        "callbacks:\n  stop: {use: EarlyStopping, monitor: val/CIDEr, mode: max, patience: 2, min_delta: 99}\n"
        "  ModelCheckpoint: {save_last: true}"
    )
    run = train(recipe, tiny)
    with next(run.dir.glob("*/*/metrics.csv")).open() as file:
        logged = [float(row["val/CIDEr"]) for row in csv.DictReader(file) if row["val/CIDEr"]]
    assert logged == pytest.approx(curve(run, "val/CIDEr")) and len(logged) == 3
    assert list(run.dir.rglob("last.ckpt"))
    assert train(recipe, tiny | {"loggers.CSVLogger": None}).reused
    stop = pl.callbacks.EarlyStopping("val/CIDEr", 99, patience=1, mode="max")
    assert len(curve(train(recipe, tiny | {"callbacks.stop": None, "callbacks.other": stop}), "val/CIDEr")) == 2


def test_the_process_is_left_as_it_was_even_after_ctrl_c(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(allocator, "is_kept", False)
    keys = tiny | {"runs_dir": tmp_path}

    def state():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), allocator.is_kept, warnings.filters[:]

    before = state()
    evaluate(train("pretrain-xe", keys))
    build("rl-scst", keys)
    monkeypatch.setattr(XeModule, "training_step", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        train("pretrain-xe", keys | {"seed": 1})
    assert state() == before


@pytest.mark.slow
def test_a_study_takes_a_notebooks_function_and_raises_for_a_failed_row(tiny):
    broken = cell("def broken(rollout):\n    raise ValueError('no good')")["broken"]
    rows = {"plain": "rl-scst", "mine": {"recipe": "rl-scst", "rewards.mine.use": broken, "control": "plain"}}
    with pytest.raises(UserError, match=r"These rows failed: mine"):
        ablate({"rows": rows}, tiny | {"seeds": [0], "jobs": 1})


def test_a_users_rewards_file_that_hides_our_package_is_named(tmp_path):
    (tmp_path / "rewards.py").write_text("def short(rollout): ...")
    (tmp_path / "script.py").write_text("from experiments import train")
    ended = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert f"ImportError: {tmp_path / 'rewards.py'} hides captionrl's package 'rewards'" in ended.stderr
