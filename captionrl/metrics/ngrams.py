"""Counting n-grams in padded arrays of ids by comparing the ids themselves, so nothing can collide.

Arrays here have the word position first and the caption last. Every shift and sum then runs over long contiguous
rows, which is several times as fast on a CPU as summing over a short last axis.
"""

import numpy as np

from captionrl.metrics.arrays import Array, cast, library_of
from captionrl.text.special import PAD

MAX_ORDER = 4
USUAL_LENGTH = 64
PAIRS_AT_ONCE = 50_000_000


def positions_first(captions: Array) -> Array:
    """(..., T) ids with their axes reversed, and padded so that an n-gram of every order has room."""
    xp, (*others, length), axes = library_of(captions), captions.shape, tuple(range(captions.ndim))
    words = xp.full((max(length, MAX_ORDER), *others[::-1]), PAD, dtype=captions.dtype, device=captions.device)
    words[:length] = xp.moveaxis(captions, axes, axes[::-1])
    return words


def of_images(references: Array, image: Array) -> Array:
    """(..., B) to (..., N). NumPy's indexing would lay the result out with the last axis first."""
    return references.take(image, -1) if isinstance(references, np.ndarray) else references[..., image]


def occurrences(words: Array, within: Array) -> Array:
    """How often the n-gram at each position of `words` (T, ...) occurs in `within` (L, ...), as (4, T, ...).

    The trailing axes broadcast. The count is 0 where the n-gram would run past the caption's end.
    """
    xp = library_of(words)
    same_word = xp.where(words == PAD, -1, words)[:, None] == within  # (T, L, ...)
    dtype = xp.uint8 if len(within) < 256 else xp.int32
    counts = xp.zeros((MAX_ORDER, len(words), *same_word.shape[2:]), dtype=dtype, device=words.device)
    same = same_word
    for shift in range(MAX_ORDER):
        if shift:
            same = same[:-1, :-1] & same_word[shift:, shift:]
        counts[shift, : len(same)] = same.view(xp.uint8).sum(1, dtype=dtype)
    return counts


def self_occurrences(words: Array) -> Array:
    """The same as `occurrences(words, words)`, but cheaper when only a few captions are long.

    The cost grows with the square of the padded length, so only the long captions are compared at full length.
    """
    if len(words) <= USUAL_LENGTH:
        return occurrences(words, words)
    xp, captions, half = library_of(words), words.reshape(len(words), -1), len(words) // 2
    counts = xp.zeros((MAX_ORDER, *captions.shape), dtype=xp.int32, device=words.device)
    counts[:, :half] = self_occurrences(captions[:half])
    (long_captions,), at_once = xp.where(captions[half] != PAD), max(1, PAIRS_AT_ONCE // len(words) ** 2)
    for start in range(0, len(long_captions), at_once):
        part = long_captions[start : start + at_once]
        counts[..., part] = cast(occurrences(captions[:, part], captions[:, part]), "int32")
    return counts.reshape(MAX_ORDER, *words.shape)
