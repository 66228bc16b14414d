"""Each batch's random numbers follow from its place in the run, so there is no generator state to restore."""

from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch


class StepSeeds(pl.Callback):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._seed(module.device, trainer.current_epoch, batch_idx, trainer.global_rank)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._seed(module.device, int(batch.index[0]))  # the same on whichever rank gets the batch

    def _seed(self, device: torch.device, *place: int) -> None:
        seed = int(np.random.SeedSequence([self.seed, *place]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
