"""What the three training modules share: networks, optimiser, random numbers, logging and loading."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from captionrl.checkpoint import Checkpoint
from captionrl.errors import unknown
from captionrl.runtime.settings import from_plain, require_range
from datamodules.batch import Batch
from lightning_modules.callbacks.averaging import WeightAveraging
from lightning_modules.restoring import load_stage

BEST, LAST = "best", "last"  # which of its validated models a stage keeps
SCHEDULES = {"constant": lambda _: 1.0, "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2}


@dataclass
class OptimiserSettings:
    lr: float = 5e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    beta2: float = 0.999

    def __post_init__(self) -> None:
        require_range(self, "lr", "warmup_steps", "weight_decay", low=0)
        require_range(self, "beta2", low=0, high=0.99999)
        if self.schedule not in SCHEDULES:
            raise unknown("schedule", self.schedule, SCHEDULES)


@dataclass
class ModuleSettings:
    seed: int = 0
    optimiser: OptimiserSettings = field(default_factory=OptimiserSettings)
    weight_averaging: float = 0.0  # the decay of a moving average of the weights, which the stage keeps
    keep: str = BEST

    def __post_init__(self) -> None:
        if self.keep not in (BEST, LAST):
            raise unknown("keep", self.keep, (BEST, LAST))
        require_range(self, "weight_averaging", low=0, high=0.99999)
        require_range(self, "seed", low=0, high=2**32 - 1)


class StepOutput(TypedDict):
    loss: Tensor
    curves: dict[str, Tensor]  # scalars to log


class StageModule(pl.LightningModule):
    settings_type: ClassVar[type[ModuleSettings]]
    monitor: str  # the validation score that picks the best epoch

    def __init__(self, model: Checkpoint, settings: ModuleSettings) -> None:
        super().__init__()
        self.save_hyperparameters(model.config)
        self.checkpoint, self.settings = model, settings
        self.networks: Any = nn.ModuleDict(model.networks)
        self.train()  # loaded networks come in eval mode, and Lightning leaves modes as it finds them
        self.averaging = WeightAveraging(settings.weight_averaging) if settings.weight_averaging else None
        self.scores: dict[str, float] = {}  # of the latest validation or test
        self.reward_scores: dict[str, float] = {}  # likewise, in an RL stage that validates its rewards
        self.score_notes: list[str] = []  # such as why a score is 0 or is missing
        self.total_steps: float = math.inf

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, parts: Mapping[str, Any] | None = None
    ) -> Self:
        """From a Trainer's checkpoint or a stage's folder.

        A checkpoint never runs a file that it names. So give your own `parts` again, by their keys: a decoder for any
        use, and rewards, baselines, credit, objectives and metrics only where they are to run.
        """
        model, weights = load_stage(Path(checkpoint_path), parts or {})
        module = cls(model, from_plain(cls.settings_type, model.config))
        module.load_state_dict(weights, strict=False)  # the networks are whole already; this adds users' modules
        return module.to(map_location or "cpu")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.checkpoint.to_dict())  # so that it can caption too; the tensors are stored once

    def configure_callbacks(self) -> list[pl.Callback]:
        return [self.averaging] if self.averaging else []

    def configure_optimizers(self) -> Any:
        settings, self.total_steps = self.settings.optimiser, max(1, self.trainer.estimated_stepping_batches)
        # Lightning refuses to clip a fused optimiser's gradients under mixed precision.
        fused = not (self.trainer.gradient_clip_val and "mixed" in self.trainer.precision)
        groups = self.parameter_groups()
        optimiser = torch.optim.AdamW(
            groups, settings.lr, (0.9, settings.beta2), weight_decay=settings.weight_decay, fused=fused
        )

        def factor(step: int) -> float:
            warmth = min(1, (step + 1) / (settings.warmup_steps + 1))
            return warmth * SCHEDULES[settings.schedule](step / self.total_steps)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, factor)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @property
    def progress(self) -> float:
        """From 0 at the first step towards 1 at the last."""
        return self.global_step / self.total_steps

    @property
    def monitored_score(self) -> float:
        return (self.scores | self.reward_scores)[self.monitor]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    def rank_weight(self, batch: Batch) -> float:
        """DDP averages over ranks. A mean over this rank's images, times this, averages to the mean over all."""
        return len(batch) * self.trainer.world_size / batch.global_size

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._seed(self.current_epoch, batch_idx, self.global_rank)

    def on_validation_batch_start(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._seed(int(batch.index[0]))  # the same on whichever rank gets the batch

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _seed(self, *place: int) -> None:
        """A batch's random numbers follow from its place in the run, so a resume has no generator to restore."""
        seed = int(np.random.SeedSequence([self.settings.seed, *place]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.log_dict(outputs["curves"], batch_size=len(batch))

    def compute_scores(self) -> dict[str, float]:
        """Of all images that `validation_step` has seen since the last call, on all ranks."""
        raise NotImplementedError

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        self.scores = self.compute_scores()
        for name, score in (self.scores | self.reward_scores).items():
            # Every rank has the same score. Their maximum is exact, and a mean would be rounded.
            self.log(f"{split}/{name}", score, prog_bar=name == self.monitor, sync_dist=True, reduce_fx="max")
