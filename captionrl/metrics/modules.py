"""The scores as torchmetrics `Metric`s, which give on any number of ranks what one process gives."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat, rank_zero_warn

from captionrl.errors import UserError
from captionrl.metrics.clip import Clip, ClipSpec, by_image, clip_score, ref_clip_score
from captionrl.metrics.corpus import check_captions
from captionrl.metrics.scores import BLEU_NAMES, DEFAULT_METRICS, Metrics, Scores, parse_metrics, score_captions

ImageKeys = Sequence[int] | Sequence[str] | Tensor | None
Picture = str | Path | Image.Image


class _RowsMetric(Metric):
    """Collects a row for each image. torchmetrics gathers only tensors, so rows are held as the bytes of JSON lines."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    lines: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("lines", default=[], dist_reduce_fx="cat")

    def sync(self, *args: Any, **kwargs: Any) -> None:
        # For a rank with no batch torchmetrics sends floats, which cannot be gathered with the others' bytes.
        if not self._is_synced and not self.lines:
            self._append("")
        super().sync(*args, **kwargs)

    def _add(self, images: ImageKeys, *columns: Sequence[Any]) -> None:
        keys: Sequence[Any] = [None] * len(columns[0])
        if images is not None:
            keys = images.tolist() if hasattr(images, "tolist") else images
        self._append("".join(json.dumps(row) + "\n" for row in zip(keys, *columns, strict=True)))

    def _append(self, text: str) -> None:
        self.lines.append(torch.frombuffer(bytearray(f"{text}\n".encode()), dtype=torch.uint8).to(self.device))

    def _rows(self) -> list[list[Any]]:
        """Each begins with its image's key. A key counts once."""
        text = dim_zero_cat(self.lines).cpu().numpy().tobytes() if len(self.lines) else b""
        rows = [json.loads(line) for line in text.splitlines() if line]
        named = {row[0]: row for row in reversed(rows) if row[0] is not None}
        return [named[image] for image in sorted(named)] + [row for row in rows if row[0] is None]

    def _tensor(self, value: float | list[float]) -> Tensor:
        return torch.tensor(value, device=self.device)


class ImageValues(_RowsMetric):
    """Gathers any JSON value for each image. An image that several ranks saw counts once."""

    def update(self, values: Sequence[Any], images: ImageKeys) -> None:
        self._add(images, values)

    def compute(self) -> dict[Any, Any]:
        """By the images' keys, in their order."""
        return {row[0]: row[1] for row in self._rows()}


class _CaptionMetric(_RowsMetric):
    """Collects raw text and scores all of it at once, because CIDEr's IDF depends on every image."""

    metrics: Metrics

    def update(
        self,
        predictions: Sequence[str],
        references: Sequence[Sequence[str]],
        images: ImageKeys = None,
        ids: Sequence[int | str] | None = None,
    ) -> None:
        """Add one caption for each image. Name the `images`, and the repeats of a distributed sampler count once.

        CHAIR looks up instance annotations by `ids`.
        """
        check_captions(predictions, references)
        self._add(images, predictions, list(map(list, references)), ids or [None] * len(predictions))

    def _scores(self, warn: bool = True) -> Scores:
        rows = self._rows()
        predictions, references, ids = ([row[column] for row in rows] for column in (1, 2, 3))
        scores = score_captions(predictions, references, self.metrics, None if None in ids else ids)
        for note in scores.notes if warn else ():
            rank_zero_warn(note)
        return scores


class Bleu(_CaptionMetric):
    """Corpus BLEU-1 to 4, as a tensor of four."""

    metrics = ("bleu",)

    def compute(self) -> Tensor:
        corpus = self._scores().corpus
        return self._tensor([corpus[name] for name in BLEU_NAMES])


class RougeL(_CaptionMetric):
    metrics = ("rouge",)

    def compute(self) -> Tensor:
        return self._tensor(self._scores().corpus["ROUGE-L"])


class CiderD(_CaptionMetric):
    metrics = ("cider",)

    def compute(self) -> Tensor:
        return self._tensor(self._scores().corpus["CIDEr"])


class CaptionScores(_CaptionMetric):
    """All that `score_captions` gives for the corpus, by name, from one gathering and one tokenising."""

    def __init__(self, metrics: Metrics = DEFAULT_METRICS, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.metrics = parse_metrics(metrics)

    def compute(self) -> dict[str, Tensor]:
        return {name: self._tensor(value) for name, value in self._scores().corpus.items()}

    def report(self) -> Scores:
        """Of all ranks' captions like `compute`, but in double precision, with each image's scores and the notes."""
        with self.sync_context():
            return self._scores(warn=False)


class _ClipMetric(_RowsMetric):
    def __init__(self, model: str | None = None, weights: str | None = None, **kwargs: Any) -> None:
        """`model` is one of open_clip's architectures, and `weights` a tag or a file. The paper's are the default."""
        super().__init__(**kwargs)
        self.clip = Clip(ClipSpec.named(model, weights))

    def _embed(self, predictions: Sequence[str], pictures: Sequence[Picture]) -> tuple[Tensor, Tensor]:
        if isinstance(predictions, str) or not 0 < len(predictions) == len(pictures):
            raise UserError("Give a list of captions, and a list of as many paths or PIL images.")
        self.clip.to(self.device)
        sources = [picture if isinstance(picture, Image.Image) else Path(picture) for picture in pictures]
        return self.clip.embed_captions(predictions), self.clip.embed_images(sources)

    def compute(self) -> Tensor:
        if not (rows := self._rows()):
            raise UserError("There are no captions to score.")
        return self._tensor([score for _, score in rows]).mean()


class CLIPScore(_ClipMetric):
    def update(self, predictions: Sequence[str], pictures: Sequence[Picture], images: ImageKeys = None) -> None:
        self._add(images, clip_score(*self._embed(predictions, pictures)).tolist())


class RefCLIPScore(_ClipMetric):
    def update(
        self,
        predictions: Sequence[str],
        pictures: Sequence[Picture],
        references: Sequence[Sequence[str]],
        images: ImageKeys = None,
    ) -> None:
        check_captions(predictions, references)
        embedded = self._embed(predictions, pictures)
        flat = self.clip.embed_captions([text for own in references for text in own])
        self._add(images, ref_clip_score(*embedded, by_image(flat, references)).tolist())
