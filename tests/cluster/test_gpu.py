from signal import SIGTERM

import pytest
import torch

from tests.cluster.harness import Command, Trip, rows

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = "trainer.accelerator=cuda"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("recipe", ["rl-mlpr", "rl-haf", "rl-vlm"])
def test_every_stage_trains_and_its_model_loads_on_a_cpu(train, recipe, precision):
    done = train(recipe, CUDA, f"trainer.precision={precision}", "trainer.accumulate_grad_batches=2").wait()
    networks = torch.load(done.folders[recipe] / "model.ckpt", weights_only=True)["networks"]
    stored = [weight for network in networks.values() for weight in network["weights"].values()]
    assert all(weight.is_cpu and weight.isfinite().all() for weight in stored)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_resume_and_evaluation(train, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA devices")
    keys = ["rl-mlpr", CUDA, "trainer.log_every_n_steps=1"]
    trip = Trip("lightning_modules.rl.module.RlModule.training_step", 3, SIGTERM, rank=ranks - 1)
    train(*keys, ranks=ranks, prepare=[trip]).wait(143)
    done = train(*keys, ranks=ranks).wait()
    assert [row["step"] for row in rows(done.folders["rl-mlpr"])] == [0, 1, 2, 3, 4, 5, 6, 6]
    scores = Command("evaluate", done.folders["rl-mlpr"], "split=val", CUDA, "--json", ranks=ranks).wait().json
    assert scores["CIDEr"] == pytest.approx(done.json["stages"][-1]["val"]["CIDEr"])
