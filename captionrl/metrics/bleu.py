"""BLEU-1 to 4 on token ids, as pycocoevalcap computes them."""

import torch
from torch import Tensor

from captionrl.metrics.ngrams import MAX_ORDER, occurrences, positions_first
from captionrl.text.special import PAD

# Pycocoevalcap's only smoothing: it adds these to the numerator and the denominator of every ratio.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9


def bleu_counts(candidates: Tensor, image: Tensor, references: Tensor, *, present: Tensor | None = None) -> Tensor:
    """Per candidate (N, 9): matched n-grams of each order, n-grams of each order, and the nearest reference length.

    Their sum over a corpus gives corpus BLEU. An all-PAD reference is absent, unless `present` (B, R) says otherwise.
    """
    words, reference_words = positions_first(candidates), positions_first(references)[..., image]  # (T, N), (L, R, N)
    candidate_counts = occurrences(words, words)  # (4, T, N)
    max_reference_counts = occurrences(words.unsqueeze(1), reference_words).amax(2)
    # An n-gram that occurs k times has k positions, and each adds 1/k of its clipped count.
    matched = (
        (candidate_counts.minimum(max_reference_counts).float() / candidate_counts.clamp(min=1)).sum(1).round().long()
    )
    totals = (candidate_counts > 0).sum(1)

    reference_lengths = (reference_words != PAD).sum(0)  # (R, N)
    absent = reference_lengths == 0 if present is None else ~present[image].T
    excess = reference_lengths - totals[0]
    distance = 2 * excess.abs() + (excess > 0)  # a tie goes to the shorter reference
    nearest = distance.masked_fill(absent, torch.iinfo(torch.int64).max).argmin(0, keepdim=True)
    return torch.cat([matched, totals, reference_lengths.gather(0, nearest)]).T


def bleu_from_counts(counts: Tensor) -> Tensor:
    """BLEU-1 to 4 (..., 4) from floating-point `bleu_counts` (..., 9) or sums of them."""
    matched, totals, reference_length = counts.split(MAX_ORDER, dim=-1)
    log_precision = (matched + _NUMERATOR_EPSILON).log() - (
        totals + _DENOMINATOR_EPSILON
    ).log()  # a product would underflow in float32
    orders = torch.arange(1, MAX_ORDER + 1, device=counts.device)
    log_brevity = (1 - (reference_length + _DENOMINATOR_EPSILON) / (totals[..., :1] + _NUMERATOR_EPSILON)).clamp(max=0)
    return (log_precision.cumsum(-1) / orders + log_brevity).exp()


def sentence_bleu(candidates: Tensor, image: Tensor, references: Tensor) -> Tensor:
    """BLEU-1 to 4 (N, 4) of `candidates` (N, T) against `references[image]` (N, R, L)."""
    return bleu_from_counts(bleu_counts(candidates, image, references).float())
