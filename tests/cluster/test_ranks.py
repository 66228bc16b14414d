import json
import multiprocessing
import os
from functools import partial
from signal import SIGKILL

import pytest
import torch

from captionrl.networks.decoders import DECODERS, Decoder
from captionrl.policies import Samples
from captionrl.pretrained.loading import transformer_layers
from datamodules import datamodule
from datamodules.features.store import FeatureStore
from lightning_modules.base import StageModule
from lightning_modules.rl import module as rl
from tests.cluster.harness import Command, Trip, assert_same_stage, rows, weights

RL_STEP = "lightning_modules.rl.module.RlModule.training_step"


def record_gradients(folder, rank):
    """Without dropout, and with references as the samples, a step holds nothing random."""
    training_step = rl.RlModule.training_step

    def with_fixed_samples(module, batch, _):
        tokens = batch.references[:, :3]
        Decoder.sample = lambda decoder, features, *_: Samples(tokens, decoder.score(features, tokens, ban=False))
        return training_step(module, batch, _)

    def save(module, optimiser):
        gradients = {name: weight.grad for name, weight in module.named_parameters() if weight.requires_grad}
        torch.save(gradients, folder / f"{module.trainer.default_root_dir.rpartition('/')[2]}.{rank}")

    folder.mkdir(exist_ok=True)
    rl.RlModule.training_step = with_fixed_samples
    StageModule.on_train_start = lambda module: module.train(False)
    StageModule.on_before_optimizer_step = save


def test_the_gradient_on_two_ranks_is_that_of_one_process(train, tmp_path):
    # Seven images make unequal shares. A rate of 0 keeps the later stages' inputs equal.
    keys = ["rl-mlpr", "rewards.sn.weight=0.3", "batch_size=7", "trainer.max_steps=1", "optimiser.lr=0"]
    keys += ["trainer.accumulate_grad_batches=2"]
    for ranks in (1, 2):
        record = partial(record_gradients, tmp_path / f"gradients{ranks}")
        train(*keys, runs=f"runs{ranks}", ranks=ranks, prepare=[record]).wait()
    stages = list(tmp_path.glob("gradients1/*.0"))
    assert len(stages) == 4
    for path in stages:
        alone = torch.load(path)
        assert max(gradient.abs().max() for gradient in alone.values()) > 1e-3
        for rank in (0, 1):
            shared = torch.load(tmp_path / "gradients2" / f"{path.stem}.{rank}")
            torch.testing.assert_close(shared, alone, rtol=1e-4, atol=1e-5)


def record_frozen_bytes(folder, rank):
    """Also makes captions end at different steps on the two ranks."""
    on_train_start = StageModule.on_train_start

    def record(module):
        on_train_start(module)
        layers = transformer_layers(module.policy)
        frozen = [weight for layer in layers for weight in layer.parameters() if not weight.requires_grad]
        held = sum((weight.to_local() if hasattr(weight, "to_local") else weight).numel() for weight in frozen)
        (folder / f"{rank}").write_text(str(held))
        module.policy.ban[module.tokenizer.end_token] = 5.0

    folder.mkdir(exist_ok=True)
    StageModule.on_train_start = record


def test_fsdp_halves_the_frozen_layers_and_trains_as_ddp_does(train, tmp_path):
    keys = ["rl-vlm", "trainer.max_steps=2", "kl=0.1", "max_length=8", "beam_size=2"]
    keys += ["baseline=greedy", "entropy=0.1", "monitor=distinct", "vlm-xe.gradient_checkpointing=true"]
    done = {}
    for strategy in ("ddp", "fsdp"):
        prepare = [partial(record_frozen_bytes, tmp_path / f"held-{strategy}"), small_evaluation_batches]
        # So that DDP too runs the prompt again in the gradient pass, and rounds as FSDP does.
        own = [f"trainer.strategy={strategy}", f"rl-vlm.gradient_checkpointing={strategy == 'ddp'}"]
        done[strategy] = train(*keys, *own, runs=strategy, ranks=2, prepare=prepare).wait()
    assert 2 * int((tmp_path / "held-fsdp/1").read_text()) == int((tmp_path / "held-ddp/1").read_text())
    for stage in ("vlm-xe", "rl-vlm"):
        assert_same_stage(done["fsdp"].folders[stage], done["ddp"].folders[stage])
    assert "with LoRA" in train("pretrain-xe", "trainer.strategy=fsdp", ranks=2).wait(1).errors


def small_evaluation_batches(_):
    datamodule.EVALUATION_BATCH_SIZE = 2


@pytest.mark.parametrize("decoding", ["beam_size=2", "sample=true"])
def test_evaluate_gives_the_same_scores_and_captions_on_any_number_of_ranks(train, tmp_path, decoding):
    run = train("pretrain-xe", "scene_count=40", "trainer.max_epochs=6").wait().folders["pretrain-xe"]
    results = []
    for ranks in (1, 2, 3, 4) if decoding == "beam_size=2" else (1, 2):
        output = tmp_path / f"{ranks}.json"
        keys = [decoding, f"output={output}", "trainer.accelerator=cpu", "--json"]
        scores = Command("evaluate", run, *keys, ranks=ranks, prepare=[small_evaluation_batches]).wait().json
        results.append((scores, json.loads(output.read_text())))
    assert results[0][0]["CIDEr"] > 0 and len(results[0][1]) == 5
    assert all(result == results[0] for result in results)


def record_extraction(folder, rank):
    append = FeatureStore.append

    def recorded(store, encoder, images):
        with (folder / f"extracted{rank}").open("a") as file:
            file.writelines(f"{digest}\n" for digest in images)
        append(store, encoder, images)

    FeatureStore.append = recorded


def test_ranks_share_the_extraction(train, tmp_path):
    train("pretrain-xe", f"cache_dir={tmp_path}", ranks=2, prepare=[partial(record_extraction, tmp_path)]).wait()
    first, second = ((tmp_path / f"extracted{rank}").read_text().split() for rank in (0, 1))
    assert first and second and len(set(first + second)) == len(first + second) == 64


def own_home(folder, rank):
    os.environ["HOME"] = str(folder / f"home{rank}")


def test_nodes_may_have_caches_of_their_own(train, tmp_path):
    shared = train("pretrain-xe", runs="shared", ranks=2).wait()
    apart = train("pretrain-xe", "cache_dir=~/cache", ranks=2, prepare=[partial(own_home, tmp_path)]).wait()
    assert len(list(tmp_path.glob("home*/cache/features"))) == 2
    assert_same_stage(apart.folders["pretrain-xe"], shared.folders["pretrain-xe"])


def record_weights(folder, rank):
    StageModule.on_train_end = lambda module: torch.save(module.state_dict(), folder / f"weights{rank}")


@pytest.mark.parametrize("recipe", ["rl-mlpr", "rl-haf"])
def test_every_stage_on_two_ranks_in_mixed_precision_with_accumulation_and_clipping(train, tmp_path, recipe):
    keys = ["trainer.precision=bf16-mixed", "trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=0.1"]
    keys += ["trainer.max_steps=4", "trainer.strategy=ddp"]
    done = train(recipe, *keys, ranks=2, prepare=[partial(record_weights, tmp_path)]).wait()
    for folder in done.folders.values():
        assert rows(folder)[-1]["step"] == 4
        assert all(weight.isfinite().all() for weight in weights(folder).values())
    first, second = (torch.load(tmp_path / f"weights{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "Warning" not in done.errors.replace("Warning: ", "", done.errors.count("may be collapsing"))


@pytest.mark.parametrize("rank", [0, 1, None])
def test_a_nan_reward_on_one_rank_or_all_is_one_short_message(train, tmp_path, rank):
    rewards = tmp_path / "rewards.py"
    rewards.write_text(
        "import torch.distributed as dist\n"
        "def odd(rollout):\n"
        f"    return [float('nan') if {rank} in (None, dist.get_rank()) else 0.0] * len(rollout.captions)\n"
    )
    keys = [f"rewards.odd.use={rewards}:odd", "trainer.max_steps=2"]
    errors = train("rl-scst", *keys, ranks=2).wait(1).errors
    assert errors.count("Error") == 1 and "Traceback" not in errors
    assert errors.splitlines()[-1].startswith("Error: The reward 'odd' returned NaN for image")
    assert not list(tmp_path.glob("runs/rl-scst*/*.ckpt"))


def test_a_bug_on_one_rank_shows_its_own_traceback_only(train):
    trip = Trip(RL_STEP, 2, partial(divmod, 1, 0), rank=1)
    errors = train("rl-scst", "trainer.max_steps=2", ranks=2, prepare=[trip]).wait(1).errors
    assert errors.count("Traceback") == 1 and errors.splitlines()[-1].startswith("ZeroDivisionError")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_other(train, rank):
    trip = Trip("lightning_modules.xe.XeModule.training_step", 2, SIGKILL, rank=rank)
    assert train("pretrain-xe", ranks=2, prepare=[trip]).wait(1, -SIGKILL).statuses[1 - rank] == 1


def spawn_workers(_):
    multiprocessing.set_start_method("spawn", force=True)


def test_spawned_loader_workers_give_the_same_run(train):
    plain = train("pretrain-xe", runs="plain").wait()
    spawned = train("pretrain-xe", "workers=1", prepare=[spawn_workers]).wait()
    assert_same_stage(spawned.folders["pretrain-xe"], plain.folders["pretrain-xe"])


@pytest.mark.parametrize("decoder", DECODERS)
def test_no_decoder_leaves_ddp_a_parameter_without_a_gradient(train, decoder):
    done = train("rl-scst", f"decoder={decoder}", "trainer.max_steps=2", ranks=2).wait()
    assert [rows(folder)[-1]["step"] for folder in done.folders.values()] == [2, 2]
