"""Keeps the model with the best validation score."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from lightning_modules.base import StageModule
from lightning_modules.captioning import CaptioningModule

EXAMPLES = 5


class BestModel(pl.Callback):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best: dict[str, Any] = {}  # its step, scores and a few captions
        self.validated_step = -1

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, StageModule)
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        if not self.best or module.scores[module.monitor] > self.best["val"][module.monitor]:
            self.keep(trainer, module)

    def keep(self, trainer: pl.Trainer, module: StageModule) -> None:
        captioned = list(module.captioned.values()) if isinstance(module, CaptioningModule) else []
        examples = [image._asdict() for image in captioned[:EXAMPLES]]
        self.best = {"step": trainer.global_step, "val": module.scores, "examples": examples}
        if trainer.is_global_zero:
            module.checkpoint.save(self.path)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validated_step": self.validated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.validated_step = state_dict["best"], state_dict["validated_step"]
