"""Whether one set of predictions really scores higher than another on the same images."""

from dataclasses import dataclass

import numpy as np

from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.scores import BLEU_NAMES, Scores

RESAMPLES = 2000


@dataclass(frozen=True)
class Difference:
    """The first score minus the second, its 95% interval, and the two-sided p-value for a true difference of 0."""

    difference: float
    low: float
    high: float
    p: float


def paired_bootstrap(first: Scores, second: Scores, resamples: int = RESAMPLES, seed: int = 0) -> dict[str, Difference]:
    """Compare every metric that both have, resampling the same images with replacement for both.

    BLEU is recomputed from each resample's counts. The others are means of per-image scores, so CIDEr keeps the IDF of
    the whole set, and METEOR's difference is not quite that of its corpus scores.
    """
    names = [name for name in first.per_image if name in second.per_image]
    if not names:
        return {}
    columns = [np.subtract(first.per_image[name], second.per_image[name])[:, None] for name in names]
    bleu_counts = [scores.bleu_counts for scores in (first, second) if scores.bleu_counts is not None]
    table = np.hstack(columns + bleu_counts)  # (images, columns)
    sums = np.vstack([table.sum(0), _resampled_sums(table, resamples, seed)])  # row 0 is the observed sample

    differences = dict(zip(names, sums.T / len(table), strict=False))
    if len(bleu_counts) == 2:
        first_bleu, second_bleu = map(bleu_from_counts, np.hsplit(sums[:, len(names) :], 2))
        differences.update(zip(BLEU_NAMES, (first_bleu - second_bleu).T, strict=True))
    return {name: _summary(values[0], values[1:]) for name, values in differences.items()}


def _resampled_sums(table: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    generator, images = np.random.default_rng(seed), len(table)
    return np.stack(
        [np.bincount(generator.integers(images, size=images), minlength=images) @ table for _ in range(resamples)]
    )


def _summary(observed: float, resampled: np.ndarray) -> Difference:
    low, high = np.quantile(resampled, [0.025, 0.975])
    rounded = resampled.round(12)  # equal scores must tie, whatever the order in which they were summed
    smaller_tail = min(np.sum(rounded <= 0), np.sum(rounded >= 0))
    p = min(1.0, 2 * (smaller_tail + 1) / (len(resampled) + 1))
    return Difference(float(observed), float(low), float(high), float(p))
