"""`make test ARGS="tests/captionrl/metrics/test_intervals.py -s"` prints the coverages that docs/ablations.md gives."""

import numpy as np
import pytest
from scipy import stats

from captionrl.metrics import score_captions
from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.intervals import holm, image_values, is_resolved, paired_interval
from captionrl.metrics.scores import Scores

IMAGES, TRIALS, TRUTH = 100, 2000, 0.3
SEED_SHARES = (0, 0.2, 0.5, 0.8, 0.95, 1)


def simulate(generator, seeds, seed_share, noise_share):
    """Differences whose mean has variance 1: a share from the seeds, and of the rest a share from single captions."""
    rest = 1 - seed_share
    of_seeds = generator.normal(size=(TRIALS, seeds, 1)) * np.sqrt(seed_share * seeds)
    of_images = generator.laplace(size=(TRIALS, 1, IMAGES)) * np.sqrt(rest * (1 - noise_share) * IMAGES / 2)
    noise = generator.laplace(size=(TRIALS, seeds, IMAGES)) * np.sqrt(rest * noise_share * IMAGES * seeds / 2)
    return TRUTH + of_seeds + of_images + noise


def coverage(trials, truth=TRUTH):
    return np.mean([interval.low <= truth <= interval.high for interval in map(paired_interval, trials)])


@pytest.mark.parametrize(
    ("seeds", "noise_share", "most"), [(3, 0, 0.965), (3, 0.5, 0.985), (3, 1, 0.995), (2, 0.5, 0.995), (5, 0.5, 0.98)]
)
@pytest.mark.slow
def test_coverage_at_every_mix_of_variances(seeds, noise_share, most):
    generator = np.random.default_rng(seeds)
    found = [coverage(simulate(generator, seeds, seed_share, noise_share)) for seed_share in SEED_SHARES]
    print(f"\n{seeds} seeds, noise {noise_share}: {min(found):.1%} to {max(found):.1%}")
    assert min(found) > 0.935 and max(found) < most


def test_seeds_that_agree_by_luck_do_not_narrow_it():
    differences = np.random.default_rng(0).normal(size=(3, 50))
    differences += 0.05 - differences.mean(1, keepdims=True)
    assert paired_interval(differences).includes_zero


def test_one_seed_covers_only_the_images():
    generator = np.random.default_rng(1)
    images_only, half_seeds = (coverage(simulate(generator, 1, share, 0.5)) for share in (0, 0.5))
    print(f"\n1 seed: {images_only:.1%} if seeds do not matter, {half_seeds:.1%} if they are half of the variance")
    assert images_only == pytest.approx(0.95, abs=0.015) and half_seeds < 0.87


@pytest.mark.parametrize("shape", [(4, 1), (1, 30)], ids=["only seeds differ", "only images differ"])
def test_with_one_source_of_variance_it_is_students(shape):
    values = np.random.default_rng(0).normal(size=shape)
    interval = paired_interval(np.broadcast_to(values, (4, 30)))
    expected = stats.ttest_1samp(values.ravel(), 0).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


def test_equal_rows_and_a_single_image_decide_nothing():
    assert paired_interval(np.zeros((3, 10))).includes_zero
    assert paired_interval(np.ones((3, 1))).includes_zero


def test_image_values_average_to_the_corpus_scores():
    references = [["a dog runs on the grass"], ["two cats sleep on a red sofa"], ["a man rides a brown horse"]]
    scores = score_captions(["a dog runs on the beach", "two cats", "a man rides a brown horse today"], references)
    assert np.mean(scores.per_image["BLEU-4"]) != pytest.approx(scores.corpus["BLEU-4"], abs=0.01)
    for name in ("BLEU-4", "ROUGE-L", "CIDEr"):
        assert image_values(scores, name).mean() == pytest.approx(scores.corpus[name])


def test_coverage_of_corpus_bleu():
    """Two models' counts on a population of images, of which each trial draws a test set."""
    generator, population = np.random.default_rng(0), 20_000
    ease = generator.beta(4, 3, population)

    def counts(skill):
        totals = generator.integers(6, 14, population)[:, None] - np.arange(4)
        matched = generator.binomial(totals, (skill * ease[:, None]) ** np.arange(1, 5))
        return np.column_stack([matched, totals, np.full(population, 10)]).astype(float)

    def bleu(of):
        return bleu_from_counts(of.sum(0))[3].item()

    def values(of):
        return image_values(Scores({"BLEU-4": bleu(of)}, bleu_counts=of), "BLEU-4")

    first, second = counts(1), counts(0.9)
    draws = generator.integers(population, size=(1000, 200))
    found = coverage([(values(first[draw]) - values(second[draw]))[None] for draw in draws], bleu(first) - bleu(second))
    print(f"\nBLEU-4: {found:.1%}")
    assert found == pytest.approx(0.95, abs=0.02)


def test_the_p_value_agrees_with_the_interval():
    intervals = [
        paired_interval(trial - TRUTH + 2.5) for trial in simulate(np.random.default_rng(0), 3, 0.3, 0.5)[:300]
    ]
    undecided = [interval.includes_zero for interval in intervals]
    assert [interval.p_value >= 0.05 for interval in intervals] == undecided and 0.1 < np.mean(undecided) < 0.9


def test_holms_correction():
    assert holm([0.04, 0.001, 0.03, 0.5]) == pytest.approx([0.09, 0.004, 0.09, 0.5])
    assert holm([]) == []


def test_the_width_with_more_seeds_is_foreseen():
    trials = simulate(np.random.default_rng(0), 12, 0.5, 0.5)[:300]
    foreseen = np.mean([paired_interval(trial[:4]).spread.half_width(12) for trial in trials])
    assert foreseen == pytest.approx(np.mean([paired_interval(trial).half_width for trial in trials]), rel=0.1)
    spread = paired_interval(trials[0]).spread
    assert spread.seeds_for(spread.half_width(30), 3) == 30 and spread.seeds_for(1e-3, 3) is None


@pytest.mark.parametrize(("seed_share", "noise_share"), [(1, 0), (0.8, 0.5), (0, 1)])
@pytest.mark.parametrize("resolution", [2, 2.5, 4])  # with all twelve seeds, the usual half width is 2.2
@pytest.mark.slow
def test_adding_seeds_until_it_is_narrow_keeps_the_coverage(seed_share, noise_share, resolution):
    def stopped(trial):
        return trial[: next((seeds for seeds in range(4, 12) if is_resolved(trial[:seeds], resolution)), 12)]

    trials = simulate(np.random.default_rng(0), 12, seed_share, noise_share)[:1000]
    found = np.mean(
        [abs(i.difference - TRUTH) <= i.half_width for i in (paired_interval(stopped(t), resolution) for t in trials)]
    )
    print(f"\nAdding seeds, with {seed_share} of the variance from them, to ±{resolution}: {found:.1%}")
    assert found > 0.935
