"""How far a difference between two methods can be trusted, when both the seeds and the images are samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit  # Student's distribution function, and its inverse

from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.scores import BLEU_NAMES, Scores

QUANTILE = 0.975  # of a two-sided 95% interval
SIGNIFICANCE = 0.05
LEAST_SEEDS, MOST_SEEDS = 3, 1000


type Part = tuple[float, float]  # a variance, and its degrees of freedom


@dataclass(frozen=True)
class Spread:
    """Where the differences between two methods vary, as variances of one seed's mean over the images."""

    images: int
    of_images: float  # what stays however many seeds there are
    of_noise: float  # from single captions, which each seed writes anew
    of_seeds: float  # between the seeds' means, so with that noise in it

    def estimates(self, seeds: int) -> list[Part]:
        """Of the variance of the mean over this many seeds. The widest interval that any of them gives is used."""
        over_images = self.of_images + self.of_noise / seeds, self.images - 1
        if seeds == 1:
            return [over_images]
        over_seeds = self.of_seeds / seeds, seeds - 1
        return [over_images, over_seeds, _welch(over_seeds, (max(0.0, self.of_images), self.images - 1))]

    def half_width(self, seeds: int) -> float:
        if self.images < 2:
            return math.inf
        return max(float(stdtrit(df, QUANTILE)) * math.sqrt(max(0, var)) for var, df in self.estimates(seeds))

    def p_value(self, difference: float, seeds: int) -> float:
        """Two-sided, for a true difference of 0. It is below 0.05 just where the interval leaves out 0."""
        if self.images < 2 or difference == 0:
            return 1.0
        tails = (stdtr(df, -abs(difference) / math.sqrt(var)) for var, df in self.estimates(seeds) if var > 0)
        return 2 * float(max(tails, default=0))

    def seeds_for(self, half_width: float, at_least: int) -> int | None:
        """The fewest seeds that are expected to give it, or None if the images alone vary too much."""
        return next((seeds for seeds in range(at_least, MOST_SEEDS + 1) if self.half_width(seeds) <= half_width), None)


@dataclass(frozen=True)
class Interval:
    difference: float
    half_width: float
    seeds: int  # with one, the interval covers only the choice of images
    spread: Spread

    @property
    def low(self) -> float:
        return self.difference - self.half_width

    @property
    def high(self) -> float:
        return self.difference + self.half_width

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def p_value(self) -> float:
        narrowest = self.spread.half_width(self.seeds)
        widening = self.half_width / narrowest if 0 < narrowest < self.half_width else 1
        return self.spread.p_value(self.difference / widening, self.seeds)


def paired_interval(differences: np.ndarray, resolution: float = 0.0) -> Interval:
    """The mean of (seeds, images) differences between two methods, and its 95% interval.

    Seeds and images are crossed random effects. The variance of the mean has a part from the per-seed means and a part
    from the per-image means. Both include the residual noise of single captions, so that is subtracted once.

    The seed part is estimated from very few seeds: with three, Welch's interval alone covers as little as 92%. Seeds
    that agree by luck would also make it too narrow. So the result is the widest of Welch's interval, Student's over
    the seeds, and Student's over the images.

    Where seeds were added until `is_resolved`, it is also at least ±`resolution`. Otherwise it would cover only 92%.
    """
    seeds, images = differences.shape
    mean, seed_means, image_means = float(differences.mean()), differences.mean(1), differences.mean(0)
    of_images = float(image_means.var(ddof=1)) / images if images > 1 else math.inf
    of_noise = of_seeds = 0.0
    if seeds > 1 and images > 1:
        residuals = differences - image_means - seed_means[:, None] + mean
        of_noise = float(np.square(residuals).sum()) / ((seeds - 1) * (images - 1) * images)
        of_seeds = float(seed_means.var(ddof=1))
    spread = Spread(images, of_images - of_noise / seeds, of_noise, of_seeds)
    return Interval(mean, max(resolution, spread.half_width(seeds)), seeds, spread)


def _welch(*parts: Part) -> Part:
    """The sum of variances, with Satterthwaite's degrees of freedom."""
    total = sum(variance for variance, _ in parts)
    return total, 1 / sum((variance / total) ** 2 / df for variance, df in parts) if total else 1


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected for their number: if nothing differs, the chance that any is below 0.05 is at most 0.05."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return list(corrected[order.argsort()].tolist())


def is_resolved(differences: np.ndarray, resolution: float) -> bool:
    """Whether a study may stop adding seeds: the interval is that narrow, and was so before the latest seed too.

    Stopping at the first narrow one would favour seeds that agree by luck.
    """
    with_and_without = differences, differences[:-1]
    return len(differences) > LEAST_SEEDS and all(paired_interval(d).half_width <= resolution for d in with_and_without)


def image_values(scores: Scores, name: str) -> np.ndarray:
    """One value per image, whose mean is the corpus score and whose spread gives that score's sampling error.

    For CIDEr and ROUGE-L these are the per-image scores. Corpus BLEU is not a mean of per-image scores, so it uses
    jackknife pseudo-values: how far the score moves when the image is left out, times the number of other images.
    Other scores that are no means have their images' values or influences moved to the corpus score.
    """
    if name not in BLEU_NAMES:
        given = np.array((scores.influences | scores.per_image)[name], float)
        return given if np.isclose(given.mean(), scores.corpus[name]) else given - given.mean() + scores.corpus[name]
    counts = scores.bleu_counts
    assert counts is not None
    leave_one_out = bleu_from_counts(counts.sum(0) - counts)[:, BLEU_NAMES.index(name)]
    values: np.ndarray = scores.corpus[name] + (len(counts) - 1) * (leave_one_out.mean() - leave_one_out)
    return values
