"""ROUGE-L on token ids, as pycocoevalcap computes it."""

import torch
from torch import Tensor

from captionrl.metrics.ngrams import positions_first
from captionrl.text.special import PAD

RECALL_WEIGHT = 1.2**2


def rouge_l(candidates: Tensor, image: Tensor, references: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
    """ROUGE-L (N,) of `candidates` (N, T) against `references[image]` (N, R, L)."""
    words, reference_words = positions_first(candidates), positions_first(references)[..., image]  # (T, N), (L, R, N)
    common = _common_subsequence_lengths(words, reference_words).to(dtype)  # (R, N)
    precision = common.amax(0) / (words != PAD).sum(0).clamp(min=1)
    recall = (common / (reference_words != PAD).sum(0).clamp(min=1)).amax(0)
    denominator = recall + RECALL_WEIGHT * precision
    return (1 + RECALL_WEIGHT) * precision * recall / denominator.masked_fill(denominator == 0, 1)


def _common_subsequence_lengths(words: Tensor, reference_words: Tensor) -> Tensor:
    """Fill the LCS dynamic-programming table by anti-diagonals, whose cells can be computed in parallel."""
    height, width = len(words), len(reference_words)
    words = words.masked_fill(words == PAD, -1).unsqueeze(1)
    backwards = reference_words.flip(0)
    dtype = torch.uint8 if height < 256 else torch.int32
    # Row i of a diagonal is its cell after i candidate words.
    second_last, last, current = words.new_zeros((3, height + 1, *reference_words.shape[1:]), dtype=dtype)
    for diagonal in range(height + width - 1):
        start, stop = max(0, diagonal - width + 1), min(height, diagonal + 1)
        offset = width - 1 - diagonal
        same = (words[start:stop] == backwards[offset + start : offset + stop]).view(torch.uint8)
        without_match = last[start:stop].maximum(last[start + 1 : stop + 1])
        torch.maximum(without_match, second_last[start:stop] + same, out=current[start + 1 : stop + 1])
        second_last, last, current = last, current, second_last
    return last[height]
