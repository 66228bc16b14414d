"""Shows how far a stage has come."""

import math
from collections.abc import Generator
from typing import Any

import pytorch_lightning as pl

from captionrl.runtime.progress import track


class StageProgress(pl.Callback):
    def __init__(self, name: str) -> None:
        self.name, self.shown_step = name, 0
        self.steps: Generator[int] | None = None

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        left = trainer.estimated_stepping_batches - trainer.global_step
        if trainer.is_global_zero and math.isfinite(left):
            self.steps = (step for step in track(range(int(left)), self.name, int(left)))
            self.shown_step = trainer.global_step
            next(self.steps, None)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if self.steps and trainer.global_step > self.shown_step:
            self.shown_step = trainer.global_step
            next(self.steps, None)

    def on_train_end(self, *_: Any) -> None:
        if self.steps:
            self.steps.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
