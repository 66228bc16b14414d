"""How often a training step would make the host wait for a GPU, counted on a CPU."""

import pytest
import pytorch_lightning as pl
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from experiments import build

READ_BY_PYTHON = ("tolist", "numpy", "cpu", "__array__")
INDEXING = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)
DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Waits(pl.Callback):
    def __init__(self):
        self.of_steps = []

    def on_train_batch_start(self, *_):
        waits = []

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
                if operator.overloadpacket in INDEXING:  # only a mask's count must be read
                    waits.extend(str(operator) for index in arguments[1] if getattr(index, "dtype", None) == torch.bool)
                elif DEPENDS_ON_VALUES & set(operator.tags):
                    waits.append(str(operator))
                return operator(*arguments, **keywords or {})

        class Methods(TorchFunctionMode):
            def __torch_function__(self, function, _, arguments=(), keywords=None):
                is_blocking_copy = function is torch.tensor and "device" in (keywords or {})
                if is_blocking_copy or getattr(function, "__name__", "") in READ_BY_PYTHON:
                    waits.append(function.__name__)
                return function(*arguments, **keywords or {})

        self.modes = [Operators().__enter__(), Methods().__enter__()]
        self.of_steps.append(waits)

    def on_train_batch_end(self, *_):
        for mode in reversed(self.modes):
            mode.__exit__(None, None, None)


def waits_of_a_later_step(recipe, keys, monkeypatch):
    module, data = build(recipe, keys)
    monkeypatch.setattr("captionrl.networks.layers.Dropout.forward", torch.nn.Dropout.forward)  # as on a GPU
    waits, quiet = Waits(), dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    pl.Trainer(accelerator="cpu", max_steps=2, limit_val_batches=0, callbacks=[waits], **quiet).fit(module, data)
    return waits.of_steps[-1]


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("pretrain-xe", {"scheduled_sampling": 0.5, "label_smoothing": 0.1}),
        ("rl-best", {}),
        ("rl-mlpr", {}),
        ("rl-haf", {}),
        ("rl-haf", {"rl-haf.ren.estimator": "eq18", "rl-haf.baseline": "frozen"}),
        ("rl-scst", {"kl": 0.1, "xe_weight": 0.1, "objective": "ppo", "sample_dropout": False}),
        ("rl-scst", {"rewards.bleu.weight": 1, "rewards.rouge.weight": 1, "sampling.top_p": 0.9}),
    ],
)
def test_a_step_waits_at_most_three_times(recipe, keys, tiny, request, monkeypatch):
    build(recipe, tiny | keys)  # other tests share the earlier stages, so those train in the usual form
    request.getfixturevalue("fixed_shapes")
    waits = waits_of_a_later_step(recipe, tiny | keys, monkeypatch)
    assert len(waits) <= 3, waits


def test_the_count_sees_captions_leave_the_batch(tiny, monkeypatch):
    assert len(waits_of_a_later_step("rl-best", tiny, monkeypatch)) > 3
