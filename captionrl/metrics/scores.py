"""All scores for a list of captions, in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from captionrl.errors import UserError, unknown
from captionrl.metrics import java
from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.chair import CHAIR, CHAIR_NAMES, CHAIR_OPTIONS, Chair
from captionrl.metrics.corpus import Corpus
from captionrl.metrics.diagnostics import DIAGNOSTIC_NAMES, describe
lazy from captionrl.metrics.user_metrics import UserMetric

METRICS = ("bleu", "meteor", "rouge", "cider", "spice")
IMAGE_METRICS = {"clipscore": "CLIPScore", "refclipscore": "RefCLIPScore"}  # they need more than text
DEFAULT_METRICS = ("bleu", "rouge", "cider")
BLEU_NAMES = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")
ONE_IMAGE_NOTE = "CIDEr is always 0 for one image: it weighs words by how rare they are among the images scored."
SAME_REFERENCES_NOTE = (
    "CIDEr is always 0 when every image has the same references: "
    "it weighs words by how rare they are among the images scored."
)

SCORE_NAMES = {
    "bleu": BLEU_NAMES,
    "meteor": ("METEOR",),
    "rouge": ("ROUGE-L",),
    "cider": ("CIDEr",),
    "spice": ("SPICE",),
    CHAIR: CHAIR_NAMES,
}
LOWER_IS_BETTER = ("bad-endings", "repeats", *CHAIR_NAMES)
TAKEN_NAMES = {*chain(*SCORE_NAMES.values()), *IMAGE_METRICS.values(), *DIAGNOSTIC_NAMES, "reward", "images"}

type Metric = str | UserMetric | Chair
type Metrics = Iterable[Metric | Callable[..., Any]] | str


@dataclass
class Scores:
    """Scores on the official scale, by name. Show the `notes` to the user: one may say why a metric is missing."""

    corpus: dict[str, float] = field(default_factory=dict)
    per_image: dict[str, list[float]] = field(default_factory=dict, repr=False)  # in the order of the predictions
    notes: list[str] = field(default_factory=list)
    # Corpus BLEU is no mean of per-image values, so resampling images needs each image's counts.
    bleu_counts: np.ndarray | None = field(default=None, repr=False, compare=False)
    # For scores that have no value of each image, values that vary as the score does when the images are redrawn.
    influences: dict[str, list[float]] = field(default_factory=dict, repr=False, compare=False)

    def add(self, other: Scores) -> None:
        """Take in other metrics of the same captions."""
        self.corpus |= other.corpus
        self.per_image |= other.per_image
        self.influences |= other.influences
        self.notes += other.notes


def score_captions(
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    metrics: Metrics = DEFAULT_METRICS,
    image_ids: Sequence[int | str] | None = None,
) -> Scores:
    """Score one raw caption for each image against that image's raw references, as pycocoevalcap would.

    `metrics` names any of bleu, meteor, rouge, cider, spice and chair, as a list or joined by commas. METEOR and SPICE
    need Java; if one cannot run, a note says why and the others are still returned. A metric of your own is a function,
    or `file.py:function`, from the captions and the references to one number for each image.
    Only a `Chair` with instance annotations needs `image_ids`.
    """
    chosen = parse_metrics(metrics)
    corpus = Corpus(predictions, references)
    scores = Scores(notes=_notes(corpus))
    for metric in chosen:
        if isinstance(metric, Chair):
            in_caption, share, scores.influences[CHAIR_NAMES[1]] = metric.score(
                corpus.predictions, references, image_ids
            )
            scores.per_image[CHAIR_NAMES[0]] = in_caption
            scores.corpus.update(zip(CHAIR_NAMES, (fmean(in_caption), share), strict=True))
        elif not isinstance(metric, str):
            scores.per_image[metric.name] = metric.per_image(predictions, references)
            scores.corpus[metric.name] = fmean(scores.per_image[metric.name])
        elif metric == "bleu":
            counts = scores.bleu_counts = corpus.bleu_counts()
            scores.corpus.update(zip(BLEU_NAMES, bleu_from_counts(counts.sum(0)).tolist(), strict=True))
            scores.per_image.update(zip(BLEU_NAMES, bleu_from_counts(counts).T.tolist(), strict=True))
        elif metric in ("rouge", "cider"):
            name, values = ("ROUGE-L", corpus.rouge()) if metric == "rouge" else ("CIDEr", corpus.cider())
            scores.corpus[name], scores.per_image[name] = values.mean().item(), values.tolist()
        else:
            name, compute = ("METEOR", java.meteor) if metric == "meteor" else ("SPICE", java.spice)
            try:
                scores.corpus[name], scores.per_image[name] = compute(*corpus.texts())
            except java.Unavailable as reason:
                scores.notes.append(f"{name} was left out: {reason}")
    if "cider" in chosen and corpus.has_only_common_ngrams():
        scores.notes.append(ONE_IMAGE_NOTE if len(predictions) == 1 else SAME_REFERENCES_NOTE)
    diagnostics, influences = describe(corpus.predictions)
    scores.add(Scores(diagnostics, influences=influences))
    return scores


def parse_metrics(
    metrics: Metrics, with_images: bool = False, options: Mapping[str, Mapping[str, Any]] | None = None
) -> list[Metric]:
    """The built-in metrics that were asked for, in the order of the usual table, and then the user's own."""
    known, names = (*METRICS, CHAIR, *IMAGE_METRICS), []
    own: list[UserMetric | Chair] = []
    for metric in split_metrics(metrics) if isinstance(metrics, str) else metrics:
        if not isinstance(metric, str):
            name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
            own.append(metric if isinstance(metric, UserMetric | Chair) else UserMetric(name, metric))
        elif ":" in metric or metric.endswith(".py"):
            own.append(UserMetric.find(metric, options or {}))
        elif (name := metric.strip().lower()) in DIAGNOSTIC_NAMES:
            continue  # they are always given
        elif name not in known:
            raise unknown("metric", name, (*known, *DIAGNOSTIC_NAMES))
        elif name in IMAGE_METRICS and not with_images:
            raise UserError(f"{name} needs the images. Use captionrl.metrics.modules.{IMAGE_METRICS[name]}.")
        else:
            names.append(name)
    if CHAIR in names:
        own.insert(0, _chair((options or {}).get(CHAIR, {})))
    taken = set(TAKEN_NAMES)
    for metric in own:
        if metric.name in taken:
            raise UserError(f"Another score is already called '{metric.name}'. Rename your metric's function.")
        taken.add(metric.name)
    return [*(name for name in known if name in names and name != CHAIR), *own]


def _chair(options: Mapping[str, Any]) -> Chair:
    for name in options.keys() - CHAIR_OPTIONS:
        raise unknown("key", f"metrics.chair.{name}", [f"metrics.chair.{known}" for known in CHAIR_OPTIONS])
    return Chair(**options)


def split_metrics(metrics: str) -> list[str]:
    return [name.strip() for name in metrics.split(",")]


def files_read_by(metrics: Iterable[Metric]) -> list[Path]:
    return [Path(file).expanduser() for metric in metrics if isinstance(metric, Chair) for file in metric.files]


def text_metrics(metrics: Iterable[Metric]) -> list[Metric]:
    return [metric for metric in metrics if not isinstance(metric, str) or metric in METRICS]


def image_metrics(metrics: Iterable[Metric]) -> list[str]:
    return [metric for metric in metrics if isinstance(metric, str) and metric in IMAGE_METRICS]


def _notes(corpus: Corpus) -> list[str]:
    notes = []
    if corpus.by_character:
        notes.append("The references are written without spaces between words, so all text was scored by character.")
    if corpus.only_references_segmented:
        notes.append("The references have spaces between words but the predictions do not. Segment both, or neither.")
    if empty := corpus.predictions.count([]):
        notes.append(f"Predictions without any word: {empty:,} of {len(corpus.predictions):,}.")
    return notes
