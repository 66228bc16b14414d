"""Cross-entropy pretraining of a policy (MLPR's Eq. 1)."""

from dataclasses import dataclass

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
        scheduled_sampling = self.settings.scheduled_sampling * self.progress
        loss = self.xe_loss(batch, self.settings.label_smoothing, scheduled_sampling)
        return {"loss": loss, "curves": {"loss/xe": loss.detach()}}
