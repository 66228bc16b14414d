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

    Seeds and images are crossed random effects. The variance of the mean has a part from the per-seed means and a part
    from the per-image means. Both include the residual noise of single captions, so that is subtracted once.

    The seed part is estimated from very few seeds: with three, Welch's interval alone covers as little as 92%. Seeds
    that agree by luck would also make it too narrow. So the result is the widest of Welch's interval, Student's over
    the seeds, and Student's over the images.
    """
    seeds, images = differences.shape
    mean = float(differences.mean())
    if images < 2:
        return Interval(mean, -math.inf, math.inf, seeds)
    seed_means, image_means = differences.mean(1), differences.mean(0)
    image_variance = float(image_means.var(ddof=1)) / images
    half_width = _half_width((image_variance, images - 1))
    if seeds > 1:
        residuals = differences - image_means - seed_means[:, None] + mean
        noise = np.square(residuals).sum() / ((seeds - 1) * (images - 1))
        seed_part = float(seed_means.var(ddof=1)) / seeds, seeds - 1
        image_part = max(0.0, image_variance - float(noise) / differences.size), images - 1
        half_width = max(half_width, _half_width(seed_part), _half_width(seed_part, image_part))
    return Interval(mean, mean - half_width, mean + half_width, seeds)


def _half_width(*parts: tuple[float, int]) -> float:
    """Half the width of Welch's interval for a sum of variances. Each part is (variance, degrees of freedom)."""
    total = sum(variance for variance, _ in parts)
    if total == 0:
        return 0.0
    degrees_of_freedom = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in parts)
    return float(stdtrit(degrees_of_freedom, QUANTILE)) * math.sqrt(total)


def image_values(scores: Scores, name: str) -> np.ndarray:
    """One value per image, whose mean is the corpus score and whose spread gives that score's sampling error.

    For CIDEr and ROUGE-L these are the per-image scores. Corpus BLEU is not a mean of per-image scores, so it uses
    jackknife pseudo-values: how far the score moves when the image is left out, times the number of other images.
    """
    if name not in BLEU_NAMES:
        return np.array(scores.per_image[name])
    counts = scores.bleu_counts
    assert counts is not None
    leave_one_out = bleu_from_counts(counts.sum(0) - counts)[:, BLEU_NAMES.index(name)]
    values: np.ndarray = scores.corpus[name] + (len(counts) - 1) * (leave_one_out.mean() - leave_one_out)
    return values
