"""Validation of a captioner, the same in XE, in RL and in `captionrl evaluate`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import DecodeSettings, decode
from captionrl.metrics import DEFAULT_METRICS, Scores, score_captions
from captionrl.networks.decoders import Decoder
from datamodules.batch import Batch
from lightning_modules.base import OptimiserSettings, StageModule


class Captioned(NamedTuple):
    image_id: int | str
    caption: str
    references: list[str]


class CaptioningModule(StageModule):
    monitor = "CIDEr"

    def __init__(
        self, model: Checkpoint, optimiser: OptimiserSettings, metrics: Sequence[str] = DEFAULT_METRICS
    ) -> None:
        super().__init__(model, optimiser)
        assert model.decode is not None
        self.decoding, self.metrics = model.decode, metrics
        self.captioned: dict[int, Captioned] = {}  # by place in the data set, from the latest validation
        self.report: Scores | None = None

    @property
    def decoder(self) -> Decoder:
        decoder: Decoder = self.networks["decoder"]
        return decoder

    def caption(self, batch: Batch, settings: DecodeSettings) -> Tensor:  # (B, T)
        return decode(self.decoder, batch.features, settings, self.checkpoint.networks.get("sentence_policy"))

    def validate_captions(self, tokens: Tensor, batch: Batch) -> None:
        """For a module that measures more than the scores."""

    def validate_images(self, batch: Batch) -> list[Captioned]:
        tokens = self.caption(batch, self.decoding)
        self.validate_captions(tokens, batch)
        captions = map(self.checkpoint.vocabulary.text, tokens.tolist())
        return [Captioned(*image) for image in zip(batch.image_ids, captions, batch.texts, strict=True)]

    def score_images(self, results: dict[int, Captioned]) -> dict[str, float]:
        _, captions, references = zip(*results.values(), strict=True)
        self.captioned, self.report = results, score_captions(captions, references, self.metrics)
        return self.report.corpus
