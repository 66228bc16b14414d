"""Weight averaging, scheduled sampling and going on from an earlier stage, through `train`."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from captionrl.checkpoint import Checkpoint
from captionrl.errors import UserError
from captionrl.networks.decoders import Decoder
from experiments.config.plan import plan
from experiments.evaluation.split_scores import evaluate
from experiments.training.runner import Runner, train


def kept(outcome):
    return list(Checkpoint.load(outcome.folder.path).networks["decoder"].parameters())


def train_and_record(keys):
    history = []
    with register_optimizer_step_post_hook(
        lambda optimiser, *_: history.append([p.detach().clone() for p in optimiser.param_groups[0]["params"]])
    ):
        return train("pretrain-xe", keys)[0], history


@pytest.mark.parametrize(
    "keys",
    [{"trainer.val_check_interval": 2}, {"trainer.limit_val_batches": 0}, {"trainer.accumulate_grad_batches": 2}],
)
def test_the_kept_model_is_the_moving_average_and_training_is_unchanged(tiny, tmp_path, keys):
    keys = tiny | keys | {"runs_dir": str(tmp_path), "trainer.max_steps": 5}
    outcome, history = train_and_record(keys | {"weight_averaging": 0.7})
    assert_close(history, train_and_record(keys)[1], atol=0, rtol=0)
    steps = outcome.result["step"]
    shares = 0.7 ** torch.arange(steps - 1, -1, -1)
    expected = [torch.stack(values, -1) @ (shares / shares.sum()) for values in zip(*history[:steps], strict=True)]
    assert_close(kept(outcome), expected)
    if outcome.result["val"]:
        assert evaluate(outcome.folder.path, {"split": "val"}) == outcome.result["val"]


def test_scheduled_sampling_rises_from_zero(tiny, monkeypatch):
    shares, score = [], Decoder.score
    monkeypatch.setattr(Decoder, "score", lambda *a, **k: shares.append(k["scheduled_sampling"]) or score(*a, **k))
    train("pretrain-xe", tiny | {"scheduled_sampling": 0.4, "trainer.max_steps": 4})
    assert shares == pytest.approx([0, 0.1, 0.2, 0.3])


def test_xe_goes_on_from_an_earlier_stage(tiny):
    (first,) = train("pretrain-xe", tiny | {"decoder": "fed-lstm"})
    (second,) = train("pretrain-xe", tiny | {"start_from": str(first.folder.path), "optimiser.lr": 0.0})
    assert_close(kept(second), kept(first))


OWN_DECODER = "from captionrl.networks.decoders.lstm import FedLstm\n\n\nclass Mine(FedLstm):\n    pass\n"


def test_xe_goes_on_with_the_users_own_decoder_and_reads_only_its_levels(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_DECODER)
    (tmp_path / "first.yaml").write_text("extends: pretrain-xe\ndecoder: mine.py:Mine")
    runner = Runner(plan("pretrain-xe", tiny | {"start_from": str(tmp_path / "first.yaml")}))
    first, second = runner.run()
    assert runner.levels == ["pooled"]
    assert type(runner.builder(second.stage).build()[0].policy).__name__ == "Mine"
    with pytest.raises(UserError, match="Name it yourself: decoder="):
        train("pretrain-xe", tiny | {"start_from": str(first.folder.path)})
    train("pretrain-xe", tiny | {"start_from": str(first.folder.path), "decoder": f"{tmp_path}/mine.py:Mine"})


def test_decoder_keys_that_would_be_lost_are_refused(tiny, mlpr_run):
    for keys in (
        {"start_from": str(mlpr_run), "decoder.dropout": 0.1},
        {"start_from": "mlpr-row1", "pretrain-xe.decoder": "topdown"},
    ):
        with pytest.raises(UserError, match="goes on with the decoder of"):
            plan("pretrain-xe", tiny | keys)
    assert plan("pretrain-xe", tiny | {"start_from": "mlpr-row1", "decoder.width": 8})[0].config.decoder.width == 8


def test_a_transformers_width_must_suit_its_heads(tiny):
    with pytest.raises(UserError, match=r"multiple of twice decoder\.heads=3"):
        train("pretrain-xe", tiny | {"decoder": "transformer", "decoder.heads": 3})
