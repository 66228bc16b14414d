"""BLEU-1 to 4 on token ids, as pycocoevalcap computes them."""

from captionrl.metrics.arrays import Array, cast, library_of
from captionrl.metrics.ngrams import MAX_ORDER, occurrences, of_images, positions_first
from captionrl.text.special import PAD

# Pycocoevalcap's only smoothing: it adds these to the numerator and the denominator of every ratio.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9
_FAR = 2**31  # more words than any caption has


def bleu_counts(candidates: Array, image: Array, references: Array, *, present: Array | None = None) -> Array:
    """Per candidate (N, 9): matched n-grams of each order, n-grams of each order, and the nearest reference length.

    Their sum over a corpus gives corpus BLEU. An all-PAD reference is absent, unless `present` (B, R) says otherwise.
    """
    xp, words = library_of(candidates), positions_first(candidates)  # (T, N)
    reference_words = of_images(positions_first(references), image)  # (L, R, N)
    candidate_counts = occurrences(words, words)  # (4, T, N)
    clipped_counts = xp.minimum(candidate_counts, xp.amax(occurrences(words[:, None], reference_words), 2))
    # An n-gram that occurs k times has k positions, and each adds 1/k of its clipped count.
    matched = (cast(clipped_counts, "float32") / candidate_counts.clip(1)).sum(1).round()
    totals = (candidate_counts > 0).sum(1)

    reference_lengths = (reference_words != PAD).sum(0)  # (R, N)
    is_there = reference_lengths > 0 if present is None else present[image].T
    distance = abs(reference_lengths - totals[0])
    least_distance = xp.amin(xp.where(is_there, distance, _FAR), 0)
    is_nearest = is_there & (distance == least_distance)
    nearest = xp.amin(xp.where(is_nearest, reference_lengths, _FAR), 0)  # a tie goes to the shorter reference
    return xp.concatenate([cast(matched, "int64"), totals, nearest[None] * is_there.any(0)]).T


def bleu_from_counts(counts: Array) -> Array:
    """BLEU-1 to 4 (..., 4) from floating-point `bleu_counts` (..., 9) or sums of them."""
    xp = library_of(counts)
    matched, totals, reference_length = counts[..., :MAX_ORDER], counts[..., MAX_ORDER:-1], counts[..., -1:]
    # A product would underflow in float32.
    log_precision = xp.log(matched + _NUMERATOR_EPSILON) - xp.log(totals + _DENOMINATOR_EPSILON)
    orders = xp.arange(1, MAX_ORDER + 1, device=counts.device)
    log_brevity = 1 - (reference_length + _DENOMINATOR_EPSILON) / (totals[..., :1] + _NUMERATOR_EPSILON)
    return xp.exp(log_precision.cumsum(-1) / orders + log_brevity.clip(max=0))


def sentence_bleu(candidates: Array, image: Array, references: Array) -> Array:
    """BLEU-1 to 4 (N, 4) of `candidates` (N, T) against `references[image]` (N, R, L)."""
    return bleu_from_counts(cast(bleu_counts(candidates, image, references), "float32"))
