"""Cross-entropy pretraining of a word policy (MLPR's Eq. 1)."""

from captionrl.checkpoint import Checkpoint
from captionrl.networks.reader import known_words
from datamodules.batch import Batch
from lightning_modules.base import OptimiserSettings, StepOutput
from lightning_modules.captioning import CaptioningModule


class XeModule(CaptioningModule):
    def __init__(self, model: Checkpoint, optimiser: OptimiserSettings, label_smoothing: float = 0.0) -> None:
        super().__init__(model, optimiser)
        self.label_smoothing = label_smoothing

    def training_step(self, batch: Batch, _: int) -> StepOutput:
        targets = known_words(batch.references, len(self.checkpoint.vocabulary))
        log_probs = self.decoder.score(batch.features, targets, ban=False, smoothing=self.label_smoothing)
        # Per token of the whole batch, so that ranks with longer captions count for more, as in one process.
        loss = -log_probs.sum() * self.trainer.world_size / batch.all_references.count_nonzero()
        return {"loss": loss, "curves": {"loss/xe": loss.detach()}}
