"""The scores as torchmetrics `Metric`s, which give on any number of ranks what one process gives."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat, rank_zero_warn

from captionrl.metrics.corpus import check_captions
from captionrl.metrics.scores import BLEU_NAMES, DEFAULT_METRICS, Scores, parse_metrics, score_captions


class _CaptionMetric(Metric):
    """Collects raw text and scores all of it at once, because CIDEr's IDF depends on every image.

    torchmetrics gathers only tensors, so the text is held as the bytes of JSON lines.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    metrics: Sequence[str]
    lines: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("lines", default=[], dist_reduce_fx="cat")

    def update(
        self,
        predictions: Sequence[str],
        references: Sequence[Sequence[str]],
        images: Sequence[int] | Sequence[str] | Tensor | None = None,
    ) -> None:
        """Add one caption for each image. Name the `images`, and the repeats of a distributed sampler count once."""
        check_captions(predictions, references)
        keys: Sequence[Any] = [None] * len(predictions)
        if images is not None:
            keys = images.tolist() if hasattr(images, "tolist") else images
        rows = zip(keys, predictions, map(list, references), strict=True)
        self._append("".join(json.dumps(row) + "\n" for row in rows))

    def sync(self, *args: Any, **kwargs: Any) -> None:
        # For a rank with no batch torchmetrics sends floats, which cannot be gathered with the others' bytes.
        if not self._is_synced and not self.lines:
            self._append("")
        super().sync(*args, **kwargs)

    def _append(self, text: str) -> None:
        self.lines.append(torch.frombuffer(bytearray(f"{text}\n".encode()), dtype=torch.uint8).to(self.device))

    def _scores(self) -> Scores:
        text = dim_zero_cat(self.lines).cpu().numpy().tobytes() if len(self.lines) else b""
        rows = [json.loads(line) for line in text.splitlines() if line]
        named = {row[0]: row for row in reversed(rows) if row[0] is not None}
        rows = [named[image] for image in sorted(named)] + [row for row in rows if row[0] is None]
        scores = score_captions([row[1] for row in rows], [row[2] for row in rows], self.metrics)
        for note in scores.notes:
            rank_zero_warn(note)
        return scores

    def _tensor(self, value: float | list[float]) -> Tensor:
        return torch.tensor(value, device=self.device)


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

    def __init__(self, metrics: Iterable[str] | str = DEFAULT_METRICS, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.metrics = parse_metrics(metrics)

    def compute(self) -> dict[str, Tensor]:
        return {name: self._tensor(value) for name, value in self._scores().corpus.items()}
