"""Averages each step's curves, and writes them to a JSON Lines file with the validation scores."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from captionrl.errors import UserError
from captionrl.runtime.files import atomic_write
from captionrl.runtime.progress import notice
from captionrl.runtime.ranks import sum_over_ranks
from lightning_modules.base import StageModule

Row = dict[str, float]


class Curves(pl.Callback):
    def __init__(self, path: Path, name: str, listeners: Sequence[Callable[[list[Row]], None]] = ()) -> None:
        """On rank 0, `listeners` get all rows so far, at the start and whenever there is a new one."""
        self.path, self.name, self.listeners = path, name, listeners
        self.rows: list[Row] = []
        self.on_device: list[dict[str, Tensor]] = []  # reading each step's at once would make the host wait for it
        self.window: dict[str, list[float]] = {}  # each batch's mean over the ranks, since the last row
        self.batches, self.images, self.training_seconds, self.last_tick = 0, 0, 0.0, 0.0
        self.started, self.notes_given = time.monotonic(), set[str]()

    @property
    def seconds(self) -> float:
        """Summed over resumes."""
        return time.monotonic() - self.started

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            with atomic_write(self.path) as file:  # what a killed run wrote after its last save will come again
                file.writelines(json.dumps(row).encode() + b"\n" for row in self.rows)
            self._tell_listeners()

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.last_tick = time.monotonic()

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: pl.LightningModule, optimizer: Any) -> None:
        """Once for each row, since it reads every gradient. In fp16 they overflow now and then, by design."""
        if trainer.global_step % trainer.log_every_n_steps == 0 and trainer.precision != "16-mixed":  # type: ignore[attr-defined]
            gradients = [weight.grad for weight in optimizer.param_groups[0]["params"] if weight.grad is not None]
            self.on_device.append({"gradient-norm": torch.nn.utils.get_total_norm(gradients)})

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.on_device.append(outputs["curves"])
        now = time.monotonic()
        self.batches, self.images = self.batches + 1, self.images + batch.global_size
        self.training_seconds, self.last_tick = self.training_seconds + now - self.last_tick, now
        if self.batches >= trainer.log_every_n_steps * trainer.accumulate_grad_batches:  # type: ignore[attr-defined]
            self.flush(trainer)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.flush(trainer)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.flush(trainer)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, StageModule)
        if trainer.sanity_checking:
            return
        self._write(trainer, {f"val/{name}": value for name, value in (module.scores | module.reward_scores).items()})
        self.last_tick = time.monotonic()
        if trainer.is_global_zero:
            score = module.monitored_score
            notice(f"{self.name}: step {trainer.global_step}, val {module.monitor} {score:.3f}, {self.seconds:.0f} s")
            for note in module.score_notes:
                if note.startswith(("CIDEr", "METEOR", "SPICE")) and note not in self.notes_given:
                    self.notes_given.add(note)
                    notice(f"{self.name}: {note}")

    def flush(self, trainer: pl.Trainer) -> None:
        if not self.batches:
            return
        self._collect(trainer)
        values = {name: fmean(self.window[name]) for name in sorted(self.window)}
        values["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        values["images-per-second"] = self.images / self.training_seconds
        self.window, self.batches, self.images, self.training_seconds = {}, 0, 0, 0.0
        self._write(trainer, values)

    def _collect(self, trainer: pl.Trainer) -> None:
        pairs = [pair for curves in self.on_device for pair in curves.items()]
        self.on_device = []
        if not pairs:
            return
        means = sum_over_ranks(torch.stack([value.float() for _, value in pairs])) / trainer.world_size
        for (name, _), mean in zip(pairs, means.tolist(), strict=True):
            if not math.isfinite(mean):
                raise UserError(f"{self.name} diverged: {name} is not finite. Lower optimiser.lr.")
            self.window.setdefault(name, []).append(mean)

    def _write(self, trainer: pl.Trainer, values: Row) -> None:
        if not trainer.is_global_zero:
            return
        self.rows.append({"step": trainer.global_step, "epoch": trainer.current_epoch, **values})
        with self.path.open("a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener(self.rows)

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._collect(trainer)  # on every rank, and so a diverged model is never saved
        checkpoint["curves"] = {
            "rows": self.rows,
            "window": [self.window, self.batches, self.images, self.training_seconds],
            "seconds": self.seconds,
        }

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["curves"]
        self.rows, self.started = state["rows"], self.started - state["seconds"]
        self.window, self.batches, self.images, self.training_seconds = state["window"]
