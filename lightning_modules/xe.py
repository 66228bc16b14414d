"""Cross-entropy pretraining of a policy (MLPR's Eq. 1)."""

from dataclasses import dataclass

from captionrl.runtime.ranks import sum_over_ranks
from captionrl.runtime.settings import require_range
from datamodules.batch import Batch
from lightning_modules.base import StepOutput
from lightning_modules.captioning import CaptioningModule, CaptioningSettings


@dataclass
class XeSettings(CaptioningSettings):
    label_smoothing: float = 0.0
    scheduled_sampling: float = 0.0  # the share of its own words that the decoder reads; it rises to this from 0

    def __post_init__(self) -> None:
        CaptioningSettings.__post_init__(self)
        require_range(self, "label_smoothing", "scheduled_sampling", low=0, high=1)


class XeModule(CaptioningModule):
    settings_type = XeSettings
    settings: XeSettings

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        targets = self.tokenizer.encode_references(batch.texts, batch.references)
        smoothing, scheduled_sampling = self.settings.label_smoothing, self.settings.scheduled_sampling * self.progress
        log_probs = self.policy.score_references(batch.features, targets, smoothing, scheduled_sampling)
        # Per token of the whole batch, so that ranks with longer captions count for more, as in one process.
        token_count = sum_over_ranks((targets != self.tokenizer.padding).sum())
        loss = -log_probs.sum() * self.trainer.world_size / token_count
        return {"loss": loss, "curves": {"loss/xe": loss.detach()}}
