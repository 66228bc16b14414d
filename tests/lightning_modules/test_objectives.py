"""PPO, DPO and the XE term, against exact enumeration of all captions over the words a, b and EOS."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from captionrl.errors import UserError
from captionrl.text.special import EOS
from experiments import build, train
from lightning_modules.rl.objectives import Dpo, Experience, Ppo
from tests import parts
from tests.lightning_modules.test_gradients import CAPTIONS, Toy
from tests.parts import A, B

ALL = parts.grouped([CAPTIONS])
PPO = {"objective": "ppo", "sample_dropout": False}


def test_ppos_first_update_is_unbiased(monkeypatch):
    toy = Toy(monkeypatch, baseline="leave-one-out", samples=2, **PPO)
    assert_close(toy.expected_gradient(), toy.true_gradient(), atol=1e-6, rtol=1e-4)


def test_ppos_later_updates_follow_the_clipped_surrogate(monkeypatch):
    toy = Toy(monkeypatch, baseline="greedy", objective_options={"clip": 0.1}, **PPO)
    old, start = toy.decoder.score(toy.batch.features, ALL)[0].detach(), copy.deepcopy(toy.decoder.state_dict())
    moved = start | {"head.weight": start["head.weight"] + 0.3 * torch.randn(6, 8)}
    advantages, expected = toy.reward(CAPTIONS) - toy.module.baseline_rewards(toy.batch).greedy()[0], 0
    for chance, caption in zip(old.sum(1).exp(), CAPTIONS, strict=True):
        toy.decoder.load_state_dict(start)
        toy.module._is_repeating = False
        toy.step(caption)
        toy.decoder.load_state_dict(moved)
        toy.module._is_repeating = True
        expected += chance * toy.gradient(toy.step()["loss"])

    ratios = (toy.decoder.score(toy.batch.features, ALL)[0] - old).exp()
    is_clipped = torch.where(advantages[:, None] > 0, ratios > 1.1, ratios < 0.9)
    assert is_clipped.any() and not is_clipped[ALL[0] != 0].all()
    surrogate = (old.sum(1).exp() * advantages) @ (ratios * ~is_clipped).sum(1)
    assert_close(expected, toy.gradient(-surrogate), atol=1e-6, rtol=1e-4)


def test_dpos_expected_gradient_is_that_of_its_loss_over_all_pairs(monkeypatch):
    toy = Toy(monkeypatch, objective="dpo", objective_options={"beta": 0.7}, samples=2, sample_dropout=False)
    start, worth = toy.probabilities.detach().log(), toy.reward(CAPTIONS)
    toy.decoder.head.weight.data.add_(torch.randn(6, 8))  # stands in for training
    now = toy.decoder.score(toy.batch.features, ALL)[0].sum(1)
    toy.probabilities = chances = now.detach().exp()
    loss = sum(
        -2 * chances[better] * chances[worse] * F.logsigmoid(0.7 * ((now - start)[better] - (now - start)[worse]))
        for better, worse in itertools.permutations(range(len(CAPTIONS)), 2)
        if worth[better] > worth[worse]
    )
    assert_close(toy.expected_gradient(), toy.gradient(loss), atol=1e-6, rtol=1e-4)


def test_the_xe_weight_adds_the_references_loss(monkeypatch):
    toy = Toy(monkeypatch, baseline="greedy", xe_weight=0.3)
    xe = -toy.decoder.score_references(toy.batch.features, parts.grouped([[[A, EOS]]])).mean()
    assert_close(toy.expected_gradient(), toy.true_gradient() + 0.3 * toy.gradient(xe), atol=1e-6, rtol=1e-4)
    assert_close(toy.step([B, EOS])["curves"]["loss/xe"], xe.detach())


def fixed_experience():
    """Two images with three samples of up to four tokens, from no random generator."""
    wave = torch.arange(24.0).view(2, 3, 4)
    mask = torch.arange(4) < torch.tensor([[4, 2, 3], [1, 4, 3]])[..., None]
    old, start = (-1.5 + wave.sin()) * mask, (-1.5 + wave.cos()) * mask
    rewards = torch.tensor([[0.9, 0.1, 0.4], [0.2, 0.3, 1.1]])
    advantages = (rewards - rewards.mean(1, keepdim=True))[..., None].expand(2, 3, 4)
    rollout, now = SimpleNamespace(mask=mask, log_probs=old), old + 0.4 * (2 * wave).sin() * mask
    return Experience(rollout, SimpleNamespace(total=rewards), advantages, now, lambda: start)


def test_the_losses_are_those_that_trl_1_21_gives_on_the_same_tensors():
    """GRPOTrainer's with loss_type="dr_grpo", which also divides by the length limit of 4, and DPOTrainer's."""
    assert float(Ppo(clip=0.2)(fixed_experience())) == pytest.approx(-0.1601185, abs=1e-6)
    assert float(Dpo(beta=0.3)(fixed_experience())) == pytest.approx(0.2895, abs=1e-4)


def test_each_rollout_gets_its_updates_and_the_sentence_policy_only_one(tiny):
    module, data = build("rl-mlpr", tiny | PPO | {"objective.epochs": 3, "ren.gamma": 1})
    trainer = pl.Trainer(accelerator="cpu", max_steps=2, limit_val_batches=0, logger=False, enable_checkpointing=False)
    trainer.fit(module, data)
    state = trainer.optimizers[0].state
    updates = {
        name: {int(state[weight]["step"]) for weight in net.parameters()} for name, net in module.networks.items()
    }
    assert updates == {"decoder": {6}, "sentence_policy": {2}, "ren": {2}} and trainer.global_step == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective": "ppo"}, "sample_dropout=false"),
        (PPO | {"objective.epochs": 0}, "whole number from 1"),
        (PPO | {"rl-scst.trainer.accumulate_grad_batches": 2}, "accumulated"),
        ({"objective": "dpo"}, "sample_dropout=false"),
        ({"objective": "dpo", "samples": 1}, "samples=2"),
        ({"objective": "dpo", "entropy": 0.1}, "entropy would have no effect"),
        ({"objective.clip": 0.1}, "Unknown key"),
    ],
)
def test_a_mistake_is_named(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        train("rl-scst", tiny | keys)
