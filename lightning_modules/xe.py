"""Cross-entropy pretraining of a word policy (MLPR's Eq. 1)."""

from dataclasses import dataclass

from captionrl.checkpoint import Checkpoint
from captionrl.networks.reader import known_words
from captionrl.runtime.settings import require_range
from datamodules.batch import Batch
from lightning_modules.base import OptimiserSettings, StepOutput
from lightning_modules.captioning import CaptioningModule


@dataclass
class XeSettings:
    label_smoothing: float = 0.0
    scheduled_sampling: float = 0.0  # the share of its own words that the decoder reads; it rises to this from 0

    def __post_init__(self) -> None:
        require_range(self, "label_smoothing", "scheduled_sampling", low=0, high=1)


class XeModule(CaptioningModule):
    def __init__(self, model: Checkpoint, optimiser: OptimiserSettings, settings: XeSettings) -> None:
        super().__init__(model, optimiser)
        self.settings = settings

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        targets = known_words(batch.references, len(self.checkpoint.vocabulary))
        smoothing, own_words = self.settings.label_smoothing, self.settings.scheduled_sampling * self.progress
        log_probs = self.decoder.score(batch.features, targets, ban=False, smoothing=smoothing, own_words=own_words)
        # Per token of the whole batch, so that ranks with longer captions count for more, as in one process.
        loss = -log_probs.sum() * self.trainer.world_size / batch.all_references.count_nonzero()
        return {"loss": loss, "curves": {"loss/xe": loss.detach()}}
