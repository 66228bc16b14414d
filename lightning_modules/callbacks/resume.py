"""Saves what a stage needs to continue: after each epoch, every few minutes, and on SIGTERM.

Every save happens just before a batch that begins an optimiser step. No gradient is then half accumulated and no
validation half done, so there is only one kind of place to resume from.
"""

import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from captionrl.errors import UserError
from captionrl.formats import check_format
from captionrl.runtime import termination
from captionrl.runtime.files import atomic_write, is_intact_zip
from captionrl.runtime.ranks import sum_over_ranks


class ResumeCheckpoint(pl.Callback):
    def __init__(self, path: Path, minutes: float) -> None:
        self.path, self.interval = path, minutes * 60
        self.saved_step, self.saved_at, self.saving = 0, 0.0, False

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        stop, due = termination.requested.is_set(), time.monotonic() - self.saved_at >= self.interval
        if trainer.world_size > 1:  # signals and clocks differ between ranks
            stop, due = sum_over_ranks(torch.tensor([stop, due], dtype=torch.int32, device=module.device)).tolist()
        if stop or (trainer.global_step > self.saved_step and (due or batch_idx == 0)):
            self.saving = True
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_step, self.saved_at, self.saving = trainer.global_step, time.monotonic(), False
        if stop:
            raise termination.Terminated

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if self.saving:  # Lightning has already counted the batch that is about to start
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            progress["total"]["ready"] -= 1
            progress["current"]["ready"] -= 1
            progress["is_last_batch"] = False


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning writes to the system's temporary folder and then moves, which across disks is a copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if not is_intact_zip(Path(path)):
            raise UserError(f"{path} is damaged. Delete it to train this stage from its start.")
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        check_format("checkpoint", checkpoint.get("format"), path)
        return checkpoint
