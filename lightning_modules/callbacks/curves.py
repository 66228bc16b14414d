"""Averages each step's curves, and writes them to a JSON Lines file with the validation scores."""

import json
import math
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from captionrl.distributed import sum_over_ranks
from captionrl.errors import UserError
from captionrl.progress import notice
from lightning_modules.base import StageModule


class Curves(pl.Callback):
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.window: list[dict[str, Tensor]] = []
        self.images, self.seconds, self.last_tick = 0, 0.0, 0.0
        self.started = time.monotonic()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.last_tick = time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.window.append(outputs["curves"])
        now = time.monotonic()
        self.images += len(batch.all_references)
        self.seconds, self.last_tick = self.seconds + now - self.last_tick, now
        if len(self.window) >= trainer.log_every_n_steps * trainer.accumulate_grad_batches:  # type: ignore[attr-defined]
            self.flush(trainer)

    def flush(self, trainer: pl.Trainer) -> None:
        if not self.window:
            return
        names = sorted({name for curves in self.window for name in curves})
        means = [torch.stack([c[name].float() for c in self.window if name in c]).mean() for name in names]
        values = dict(zip(names, (sum_over_ranks(torch.stack(means)) / trainer.world_size).tolist(), strict=True))
        if diverged := [name for name, value in values.items() if not math.isfinite(value)]:
            raise UserError(f"{self.name} diverged: {diverged[0]} is not finite. Lower optimiser.lr.")
        values |= {"lr": trainer.optimizers[0].param_groups[0]["lr"], "images-per-second": self.images / self.seconds}
        self.window, self.images, self.seconds = [], 0, 0.0
        self.write(trainer, values)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, StageModule)
        if trainer.sanity_checking:
            return
        self.flush(trainer)
        self.write(trainer, {f"val/{name}": value for name, value in module.scores.items()})
        self.last_tick = time.monotonic()
        if trainer.is_global_zero:
            score, seconds = module.scores[module.monitor], self.last_tick - self.started
            notice(f"{self.name}: step {trainer.global_step}, val {module.monitor} {score:.3f}, {seconds:.0f} s")

    def write(self, trainer: pl.Trainer, values: dict[str, float]) -> None:
        if trainer.is_global_zero:
            with self.path.open("a") as file:
                file.write(json.dumps({"step": trainer.global_step, "epoch": trainer.current_epoch, **values}) + "\n")
