"""All scores for a list of captions, in one call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.corpus import Corpus
from captionrl.metrics.diagnostics import describe

METRICS = ("bleu", "meteor", "rouge", "cider", "spice")
DEFAULT_METRICS = ("bleu", "rouge", "cider")
BLEU_NAMES = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4")


@dataclass
class Scores:
    corpus: dict[str, float] = field(default_factory=dict)
    per_image: dict[str, list[float]] = field(default_factory=dict)  # in the order of the predictions
    notes: list[str] = field(default_factory=list)  # to show to the user


def score_captions(
    predictions: Sequence[str], references: Sequence[Sequence[str]], metrics: Iterable[str] = DEFAULT_METRICS
) -> Scores:
    corpus = Corpus(predictions, references)
    scores = Scores()
    if "bleu" in metrics:
        counts = corpus.bleu_counts()
        scores.corpus.update(zip(BLEU_NAMES, bleu_from_counts(counts.sum(0)).tolist(), strict=True))
        scores.per_image.update(zip(BLEU_NAMES, bleu_from_counts(counts).T.tolist(), strict=True))
    for metric, name, compute in (("rouge", "ROUGE-L", corpus.rouge), ("cider", "CIDEr", corpus.cider)):
        if metric in metrics:
            values = compute()
            scores.corpus[name], scores.per_image[name] = values.mean().item(), values.tolist()
    scores.corpus |= describe(corpus.predictions)
    return scores
