"""A moving average of the weights, which is what validation scores and what the stage keeps."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor


class WeightAveraging(pl.Callback):
    """List it after the callbacks that save a validated model. Lightning's own would copy the rewards and the data."""

    def __init__(self, decay: float) -> None:
        self.decay, self.steps = decay, 0
        self.average: list[Tensor] = []

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.weights = [parameter.detach() for parameter in module.parameters()]
        self.average = [tensor.to(module.device, copy=True) for tensor in self.average or self.weights]

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step > self.steps:  # not while gradients accumulate
            self.steps = trainer.global_step
            share = (1 - self.decay) / (1 - self.decay**self.steps)  # so the initial weights have no part in it
            torch._foreach_lerp_(self.average, self.weights, share)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._swap(module)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._swap(module)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        torch._foreach_copy_(self.weights, self.average)

    @torch.no_grad()
    def _swap(self, module: pl.LightningModule) -> None:
        if not self.average:  # the starting model is validated before any training
            return
        for weight, average in zip(module.parameters(), self.average, strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average, "steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.average, self.steps = state_dict["average"], state_dict["steps"]
