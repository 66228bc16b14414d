"""What the three training modules share: their networks, their optimiser and their validation's results."""

import math
from dataclasses import dataclass
from typing import Any, TypedDict

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from captionrl.checkpoint import Checkpoint
from captionrl.errors import unknown
from captionrl.runtime.ranks import gather_objects
from captionrl.runtime.settings import require_range
from datamodules.batch import Batch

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


class StepOutput(TypedDict):
    loss: Tensor
    curves: dict[str, Tensor]  # scalars, which a callback averages over steps and ranks


class StageModule(pl.LightningModule):
    monitor: str  # the validation score that picks the best epoch

    def __init__(self, model: Checkpoint, optimiser: OptimiserSettings) -> None:
        super().__init__()
        self.checkpoint, self.optimiser_settings = model, optimiser
        self.networks: Any = nn.ModuleDict(model.networks)
        self.train()  # loaded networks come in eval mode, and Lightning leaves modes as it finds them
        self.scores: dict[str, float] = {}  # of the latest validation
        self.reward_scores: dict[str, float] = {}  # likewise, in a stage that its reward judges
        self.total_steps: float = math.inf
        self._validated: dict[int, Any] = {}

    def configure_optimizers(self) -> Any:
        settings, self.total_steps = self.optimiser_settings, max(1, self.trainer.estimated_stepping_batches)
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
        return len(batch) * self.trainer.world_size / len(batch.all_references)

    def validate_images(self, batch: Batch) -> list[Any]:
        """One picklable result per image."""
        raise NotImplementedError

    def score_images(self, results: dict[int, Any]) -> dict[str, float]:
        """The scores of all ranks' results, which are keyed and ordered by their place in the data set."""
        raise NotImplementedError

    def validation_step(self, batch: Batch, _: int) -> None:
        self._validated.update(zip(batch.index.tolist(), self.validate_images(batch), strict=True))

    def on_validation_epoch_end(self) -> None:
        # Keyed by image, so the batches that ranks repeat to stay in step count once.
        results = {index: result for part in gather_objects(self._validated) for index, result in part.items()}
        self._validated = {}
        self.scores = self.score_images(dict(sorted(results.items())))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.checkpoint.to_dict())  # a resume checkpoint can caption too; the tensors are shared
