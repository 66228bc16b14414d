"""Keeps the model with the best validation score: of equals, the one that trained longest. Or simply the last."""

from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from captionrl.metrics.scores import LOWER_IS_BETTER
from captionrl.runtime.files import atomic_write
from lightning_modules.base import LAST, StageModule
from lightning_modules.captioning import CaptioningModule

EXAMPLES = 5


def examples_of(module: pl.LightningModule) -> list[dict[str, Any]]:
    """The first few images of the latest validation."""
    captioned = list(module.captioned.values()) if isinstance(module, CaptioningModule) else []
    return [image._asdict() for image in captioned[:EXAMPLES]]


class BestModel(pl.Callback):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best: dict[str, Any] = {}  # its step, scores and a few captions
        self.validated_step = -1
        # The file's bytes go into each resume checkpoint. A killed run may have replaced the file since, with a
        # model that the resumed run, on a GPU or on other ranks, never comes to.
        self.file: torch.Tensor | None = None

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_global_zero and self.file is not None:
            with atomic_write(self.path) as file:
                file.write(self.file.numpy().tobytes())

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, StageModule)
        if trainer.sanity_checking:
            return
        self.validated_step = trainer.global_step
        sign = -1 if module.monitor in LOWER_IS_BETTER else 1
        takes_any = not self.best or module.settings.keep == LAST
        if takes_any or sign * module.monitored_score >= sign * self._best_score(module):
            self.keep(trainer, module)

    def _best_score(self, module: StageModule) -> float:
        return float((self.best["val"] | self.best.get("val_rewards", {}))[module.monitor])

    def keep(self, trainer: pl.Trainer, module: StageModule) -> None:
        self.best = {"step": trainer.global_step, "val": module.scores, "examples": examples_of(module)}
        if module.reward_scores:
            self.best["val_rewards"] = module.reward_scores
        if trainer.is_global_zero:
            module.checkpoint.save(self.path)
            self.file = torch.from_numpy(np.fromfile(self.path, np.uint8))

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validated_step": self.validated_step, "file": self.file}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.validated_step, self.file = (state_dict[name] for name in ("best", "validated_step", "file"))
