"""Every row of the papers' tables runs, and trains what it should."""

import copy
import json

import pytest
import torch

from captionrl.checkpoint import Checkpoint
from captionrl.errors import UserError
from captionrl.networks.decoders import DECODERS
from experiments.config.plan import plan
from experiments.config.recipe import NAMES
from experiments.config.schema import SIZES
from experiments.training.builder import Builder
from experiments.training.runner import train
from lightning_modules.rl.baselines import BASELINES

VL, POLICY = "vision_language", "sentence_policy"
CIDER, BOTH = {"cider": 1}, {"cider": 0.4, VL: 0.6}
# recipe: decoder, the other networks that learn, rewards' weights, and losses beside the policy's
ROWS = {
    "pretrain-xe": ("attention", (), None, ()),
    "rl-scst": ("attention", (), CIDER, ()),
    "rl-mlpr": ("attention", (POLICY,), BOTH, ("sentence-policy", "guidance")),
    "best-xe": ("transformer", (), None, ()),
    "rl-best": ("transformer", (), CIDER, ()),
    "mlpr-row1": ("cnn-rnn", (), None, ()),
    "mlpr-row2": ("cnn-rnn", (), BOTH, ()),
    "mlpr-row3": ("cnn-rnn", (POLICY,), CIDER, ("sentence-policy",)),
    "mlpr-row4": ("cnn-rnn", (POLICY,), {VL: 1}, ("sentence-policy",)),
    "mlpr-row5": ("cnn-rnn", (POLICY,), BOTH, ("sentence-policy",)),
    "mlpr-full": ("cnn-rnn", (POLICY,), BOTH, ("sentence-policy", "guidance")),
    "soft-attention-xe": ("attention", (), None, ()),
    "hard-attention-xe": ("hard-attention", (), None, ()),
    **{f"{name}-xe": (name, (), None, ()) for name in ("att2in", "att2all", "topdown", "haf")},
    **{f"{name}-scst": (name, (), CIDER, ()) for name in ("att2in", "att2all", "topdown", "haf")},
    "haf-sn": ("haf", (), {"cider": 1, "sn": 0.3}, ()),
    "haf-sn-beta05": ("haf", (), {"cider": 1, "sn": 0.5}, ()),
    "haf-sn-beta08": ("haf", (), {"cider": 1, "sn": 0.8}, ()),
    **{f"haf-ren-gamma{gamma}": ("haf", ("ren",) if gamma else (), CIDER, ("ren",)) for gamma in (0, 1, 5, 10, 20)},
    **dict.fromkeys(("haf-ren", "haf-ren-from-xe", "rl-haf"), ("haf", ("ren",), CIDER, ("ren",))),
}


def test_every_captioning_recipe_has_a_row():
    assert set(NAMES) - set(ROWS) == {"pretrain-embedding", "pretrain-sn", "vlm-xe", "rl-vlm"}


def changed(network, before):
    return [not torch.equal(now, then) for now, then in zip(network.parameters(), before.parameters(), strict=True)]


def curves(folder):
    return {name: value for line in folder.curves.read_text().splitlines() for name, value in json.loads(line).items()}


@pytest.fixture
def built(monkeypatch):
    """Each module that the runner builds, with copies of its networks and its rewards' from before training."""
    modules, build = [], Builder.build

    def spy(builder):
        module, datamodule = build(builder)
        terms = module.rewards.terms.values() if hasattr(module, "rewards") else ()
        frozen = [term.reward.network for term in terms if hasattr(term.reward, "network")]
        modules.append((module, copy.deepcopy(module.networks), frozen, copy.deepcopy(frozen)))
        return module, datamodule

    monkeypatch.setattr(Builder, "build", spy)
    return modules


@pytest.mark.parametrize("recipe", ROWS)
@pytest.mark.slow
def test_row(recipe, tiny, built):
    decoder, learners, weights, losses = ROWS[recipe]
    # A seed of its own, so that the last stage is not one that another test has finished.
    keys = {
        "trainer.max_epochs": 6,
        f"{recipe}.trainer.max_epochs": 1,
        f"{recipe}.seed": 100 + list(ROWS).index(recipe),
    }
    outcome = train(recipe, tiny | keys)[-1]
    module, before, frozen, frozen_before = built[-1]

    assert type(module.policy) is DECODERS[decoder]
    assert {name for name in before if any(changed(module.networks[name], before[name]))} == {"decoder", *learners}
    assert all(changed(module.policy, before["decoder"]))
    assert len(frozen) == len({VL, "sn"} & set(weights or ()))
    for network, earlier in zip(frozen, frozen_before, strict=True):
        assert not any(changed(network, earlier))
        assert not network.training and all(parameter.grad is None for parameter in network.parameters())

    logged = curves(outcome.folder)
    assert {name[5:] for name in logged if name.startswith("loss/")} == {"policy" if weights else "xe", *losses}
    assert {name[7:] for name in logged if name.startswith("reward/")} == set(weights or ())
    if weights:
        total = sum(weight * logged[f"reward/{name}"] for name, weight in weights.items())
        assert logged["rl/reward"] == pytest.approx(total, abs=1e-5)
    assert Checkpoint.load(outcome.folder.path).decode.beta == (0.6 if POLICY in learners else 1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
def test_every_recipe_loads_at_every_size(size):
    for recipe in NAMES:
        stages = plan(recipe, {"size": size, "data": "coco"})
        assert stages[-1].name == recipe
        assert len({(stage.config.encoder, stage.config.image_size, stage.config.grid_size) for stage in stages}) == 1


def summary(stage):
    return stage.name, stage.config.optimiser.lr, stage.config.trainer["max_epochs"]


def test_real_data_defaults_to_the_papers_settings():
    xe, embedding, rl = plan("rl-mlpr", {"data": "flickr30k"})
    assert [summary(stage)[1:] for stage in (xe, embedding, rl)] == [(5e-4, 30), (2e-4, 30), (5e-5, 30)]
    assert (xe.config.encoder, xe.config.grid_size, xe.config.decoder.width) == ("resnet101.tv_in1k", 14, 512)
    assert (embedding.config.reader.hidden, rl.config.sentence_policy.hidden, rl.config.batch_size) == (2048, 2048, 64)
    chain = [("haf-xe", 1e-4, 30), ("pretrain-sn", 2e-4, 20), ("haf-sn", 1e-5, 20), ("rl-haf", 1e-5, 10)]
    assert [summary(stage) for stage in plan("rl-haf", {"data": "coco"})] == chain


@pytest.mark.parametrize(
    ("keys", "size", "encoder", "weights"),
    [
        ({"data": "flickr8k"}, "small", "vit_base_patch32_clip", "hf-hub:"),
        ({"data": "flickr8k", "encoder": "resnet18"}, "small", "resnet18", "None"),
        ({"data": "flickr8k", "size": "tiny"}, "tiny", "patches", "None"),
        ({}, "small", "patches", "None"),
    ],
)
def test_rl_bests_encoder_and_size_reach_every_stage_and_yield_to_the_user(keys, size, encoder, weights):
    stages = plan("rl-best", keys | {"rewards.sn.weight": 0.3}) + plan("rl-mlpr", keys | {"start_from": "best-xe"})
    assert len(stages) == 6
    for config in (stage.config for stage in stages):
        assert config.size == size and config.encoder.startswith(encoder)
        assert str(config.encoder_weights).startswith(weights)


@pytest.mark.parametrize("size", SIZES)
def test_rl_best_reads_the_features_of_its_xe_stage(size, mlpr_run):
    for keys in ({}, {"encoder": "resnet18"}):
        keys = {"data": "coco", "size": size, **keys}
        stages = plan("rl-best", keys) + plan("rl-best", keys | {"start_from": str(mlpr_run)})
        assert len({stage.config.encoder_spec() for stage in stages}) == 1


def test_clip_rewards_on_ready_features_are_refused_before_any_training(region_data, tmp_path):
    keys = {"size": "tiny", "data": str(region_data), "runs_dir": str(tmp_path), "rewards.clipscore.weight": 1}
    with pytest.raises(UserError, match="only ready features"):
        train("rl-scst", keys)
    assert not list(tmp_path.iterdir())


def test_a_stage_saves_the_decoding_that_it_validated_with(tiny):
    outcome = train("pretrain-xe", tiny | {"risk_samples": 4, "temperature": 0.5})[-1]
    decoding = Checkpoint.load(outcome.folder.path).decode
    assert (decoding.risk_samples, decoding.temperature) == (4, 0.5)


def test_the_gamma_sweep():
    recipes = ["haf-ren-gamma1", "haf-ren-gamma5", "haf-ren-gamma10", "haf-ren", "haf-ren-gamma20"]
    assert [plan(recipe, {})[-1].config.ren.gamma for recipe in recipes] == [1, 5, 10, 15, 20]
    assert [stage.name for stage in plan("haf-ren-from-xe", {})] == ["haf-xe", "haf-ren-from-xe"]


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.slow
def test_every_decoder_trains_with_every_reward_and_baseline_on_regions(decoder, tiny, region_data):
    rewards = {f"rewards.{name}.weight": 0.5 for name in ("bleu", "rouge", "sn")}
    for baseline in BASELINES:
        keys = {"data": str(region_data), "decoder": decoder, "baseline": baseline, "ren.gamma": 1, "beam_size": 2}
        logged = curves(train("rl-mlpr", tiny | keys | rewards)[-1].folder)
        assert {name[7:] for name in logged if name.startswith("reward/")} == {"cider", "bleu", "rouge", "sn", VL}
        assert logged["loss/policy"] != 0 and "loss/ren" in logged
