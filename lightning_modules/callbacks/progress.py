"""Shows how far a stage or an evaluation has come."""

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


class EvaluationProgress(pl.Callback):
    def __init__(self) -> None:
        self.batches: Generator[int] | None = None

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            total = int(sum(trainer.num_val_batches))
            self.batches = (batch for batch in track(range(total), "Captioning batches", total))
            next(self.batches, None)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self.batches:
            next(self.batches, None)

    def on_validation_end(self, *_: Any) -> None:
        if self.batches:
            self.batches.close()

    def on_exception(self, *_: Any) -> None:
        self.on_validation_end()
