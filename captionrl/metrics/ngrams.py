"""Counting n-grams in padded id tensors by comparing the ids themselves, so nothing can collide.

Tensors here have the word position first and the caption last. Every shift and sum then runs over long contiguous
rows, which is several times as fast on a CPU as summing over a short last axis.
"""

import torch
from torch import Tensor
from torch.nn import functional

from captionrl.text.special import PAD

MAX_ORDER = 4
USUAL_LENGTH = 64
PAIRS_AT_ONCE = 50_000_000


def positions_first(captions: Tensor) -> Tensor:
    """(..., T) ids with their axes reversed, and padded so that an n-gram of every order has room."""
    if captions.shape[-1] < MAX_ORDER:
        captions = functional.pad(captions, (0, MAX_ORDER - captions.shape[-1]), value=PAD)
    return captions.permute(*reversed(range(captions.ndim))).contiguous()


def occurrences(words: Tensor, within: Tensor) -> Tensor:
    """How often the n-gram at each position of `words` (T, ...) occurs in `within` (L, ...), as (4, T, ...).

    The trailing axes broadcast. The count is 0 where the n-gram would run past the caption's end.
    """
    same_word = words.masked_fill(words == PAD, -1).unsqueeze(1) == within  # (T, L, ...)
    dtype = torch.uint8 if len(within) < 256 else torch.int32
    counts = words.new_zeros((MAX_ORDER, len(words), *same_word.shape[2:]), dtype=dtype)
    same = same_word
    for shift in range(MAX_ORDER):
        if shift:
            same = same[:-1, :-1] & same_word[shift:, shift:]
        counts[shift, : len(same)] = same.view(torch.uint8).sum(1, dtype=dtype)
    return counts


def self_occurrences(words: Tensor) -> Tensor:
    """The same as `occurrences(words, words)`, but cheaper when only a few captions are long.

    The cost grows with the square of the padded length, so only the long captions are compared at full length.
    """
    if len(words) <= USUAL_LENGTH:
        return occurrences(words, words)
    captions, half = words.flatten(1), len(words) // 2
    counts = words.new_zeros((MAX_ORDER, *captions.shape), dtype=torch.int32)
    counts[:, :half] = self_occurrences(captions[:half])
    for long_captions in (captions[half] != PAD).nonzero()[:, 0].split(max(1, PAIRS_AT_ONCE // len(words) ** 2)):
        counts[..., long_captions] = occurrences(captions[:, long_captions], captions[:, long_captions]).int()
    return counts.view(MAX_ORDER, *words.shape)
