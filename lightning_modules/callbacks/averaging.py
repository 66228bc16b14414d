"""A moving average of the weights, which is what validation scores and what the stage keeps."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor


class WeightAveraging(pl.Callback):
    """The module holds the average from a validation's start to the next training batch, and after training.

    So a checkpoint of a validated model has the weights that were scored, whichever callback saves it. Lightning's own
    WeightAveraging would copy the whole module, with its rewards and its data.
    """

    def __init__(self, decay: float) -> None:
        self.decay, self.steps = decay, 0
        self.spare: list[Tensor] = []  # the average, or the trained weights while the module holds the average
        self.module_holds_average = False

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.weights = [parameter.detach() for parameter in _saved_parameters(module)]
        self.spare = [tensor.to(module.device, copy=True) for tensor in self.spare or self.weights]
        if trainer.ckpt_path is None:  # a new Trainer counts its steps from 0 again
            self.steps = trainer.global_step

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        self._hold_average(module, False)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step > self.steps:  # not while gradients accumulate
            self.steps = trainer.global_step
            share = (1 - self.decay) / (1 - self.decay**self.steps)  # so the initial weights have no part in it
            torch._foreach_lerp_(self.spare, self.weights, share)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._hold_average(module, True)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._hold_average(module, True)

    @torch.no_grad()
    def _hold_average(self, module: pl.LightningModule, wanted: bool) -> None:
        if self.spare and self.module_holds_average != wanted:  # a starting model is validated before any training
            self.module_holds_average = wanted
            for weight, spare in zip(_saved_parameters(module), self.spare, strict=True):
                held = weight.clone()
                weight.copy_(spare)
                spare.copy_(held)

    def state_dict(self) -> dict[str, Any]:
        return {"spare": self.spare, "steps": self.steps, "module_holds_average": self.module_holds_average}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


def _saved_parameters(module: pl.LightningModule) -> list[Tensor]:
    """Those in its state, which leaves out a pretrained model's frozen weights."""
    saved = module.state_dict()
    return [parameter for name, parameter in module.named_parameters() if name in saved]
