"""ROUGE-L on token ids, as pycocoevalcap computes it."""

from captionrl.metrics.arrays import Array, cast, library_of
from captionrl.metrics.ngrams import of_images, positions_first
from captionrl.text.special import PAD

RECALL_WEIGHT = 1.2**2


def rouge_l(candidates: Array, image: Array, references: Array, *, dtype: str = "float32") -> Array:
    """ROUGE-L (N,) of `candidates` (N, T) against `references[image]` (N, R, L)."""
    xp, words = library_of(candidates), positions_first(candidates)  # (T, N)
    reference_words = of_images(positions_first(references), image)  # (L, R, N)
    common = cast(_common_subsequence_lengths(words, reference_words), dtype)  # (R, N)
    precision = xp.amax(common, 0) / (words != PAD).sum(0).clip(1)
    recall = xp.amax(common / (reference_words != PAD).sum(0).clip(1), 0)
    denominator = recall + RECALL_WEIGHT * precision
    return (1 + RECALL_WEIGHT) * precision * recall / xp.where(denominator == 0, 1, denominator)


def _common_subsequence_lengths(words: Array, reference_words: Array) -> Array:
    """Fill the LCS dynamic-programming table by anti-diagonals, whose cells can be computed in parallel."""
    xp, height, width = library_of(words), len(words), len(reference_words)
    words, backwards = xp.where(words == PAD, -1, words)[:, None], xp.flip(reference_words, (0,))
    dtype = xp.uint8 if height < 256 else xp.int32
    # Row i of a diagonal is its cell after i candidate words.
    second_last, last, current = xp.zeros((3, height + 1, *reference_words.shape[1:]), dtype=dtype, device=words.device)
    for diagonal in range(height + width - 1):
        start, stop = max(0, diagonal - width + 1), min(height, diagonal + 1)
        offset = width - 1 - diagonal
        same = (words[start:stop] == backwards[offset + start : offset + stop]).view(xp.uint8)
        without_match = xp.maximum(last[start:stop], last[start + 1 : stop + 1])
        xp.maximum(without_match, second_last[start:stop] + same, out=current[start + 1 : stop + 1])
        second_last, last, current = last, current, second_last
    return last[height]
