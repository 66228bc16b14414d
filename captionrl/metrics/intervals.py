"""How far a difference between two methods can be trusted, when both the seeds and the images are samples."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit  # the quantiles of Student's t

from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.scores import BLEU_NAMES, Scores

QUANTILE = 0.975  # of a two-sided 95% interval


@dataclass(frozen=True)
class Interval:
    difference: float
    low: float
    high: float
    seeds: int  # with one, the interval covers only the choice of images

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high


def paired_interval(differences: np.ndarray) -> Interval:
    """The mean of (seeds, images) differences between two methods, and its 95% interval.

    Seeds and images are crossed random effects. So the mean's variance is that of the seeds' means, plus that of the
    images' means, less the noise of single captions, which both hold. The first part rests on very few seeds, and
    Welch's interval alone covers as little as 92% with three. So it is never narrower than Student's over the seeds,
    nor than Student's over the images, which seeds that agree by luck would otherwise make it.
    """
    seeds, images = differences.shape
    mean = float(differences.mean())
    if images < 2:
        return Interval(mean, -math.inf, math.inf, seeds)
    of_seeds, of_images = differences.mean(1), differences.mean(0)
    image_variance = float(of_images.var(ddof=1)) / images
    half = _half_width((image_variance, images - 1))
    if seeds > 1:
        noise = np.square(differences - of_images - of_seeds[:, None] + mean).sum() / ((seeds - 1) * (images - 1))
        seed_part = float(of_seeds.var(ddof=1)) / seeds, seeds - 1
        image_part = max(0.0, image_variance - float(noise) / differences.size), images - 1
        half = max(half, _half_width(seed_part), _half_width(seed_part, image_part))
    return Interval(mean, mean - half, mean + half, seeds)


def _half_width(*parts: tuple[float, int]) -> float:
    """Welch's, for a sum of variances, each with its degrees of freedom."""
    total = sum(variance for variance, _ in parts)
    if total == 0:
        return 0.0
    freedom = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in parts)
    return float(stdtrit(freedom, QUANTILE)) * math.sqrt(total)


def image_values(scores: Scores, name: str) -> np.ndarray:
    """One value per image, whose mean is the corpus score and whose spread tells that score's sampling error.

    For CIDEr and ROUGE-L these are the images' own scores. Corpus BLEU is no mean of such, so it gets the jackknife's
    pseudo-values: how far the score moves when the image is left out, times the number of the others.
    """
    if name not in BLEU_NAMES:
        return np.array(scores.per_image[name])
    counts = scores.bleu_counts
    assert counts is not None
    without = bleu_from_counts(counts.sum(0) - counts)[:, BLEU_NAMES.index(name)].numpy()
    values: np.ndarray = scores.corpus[name] + (len(counts) - 1) * (without.mean() - without)
    return values
