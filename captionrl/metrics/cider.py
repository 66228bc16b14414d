"""CIDEr-D on token ids, for both the RL reward and the reported score."""

from collections.abc import Mapping
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from captionrl.metrics.ngrams import MAX_ORDER, occurrences, positions_first, self_occurrences
from captionrl.text.special import PAD

LENGTH_SIGMA = 6.0
_LAST_KEY = torch.iinfo(torch.int64).max


class NgramWeights(Protocol):
    def weights(self, words: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight of the n-gram that starts at each position of `words` (T, ...), as (4, T, ...)."""


class IdfTable(nn.Module):
    """The document frequency of each n-gram: how many images have it in their references.

    The table is a trie of sorted keys. A word's key is its id. A longer n-gram's key combines the row of its prefix
    with the row of its last word, so keys never collide and their size does not depend on the ids.

    An n-gram that only one image has gets the same IDF as an unseen one, so it is not stored. The last row of each
    order stands for all of those. Buffers are integers, so casting a model to half precision does not change them.
    """

    images: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def from_references(cls, tokens: Tensor, lengths: Tensor, image: Tensor) -> Self:
        """Count the n-grams of concatenated `tokens` (total,). Captions must be sorted by `image`."""
        tokens, lengths = tokens.long(), lengths.long()
        images, image = image.unique_consecutive(return_inverse=True)
        tensors = {"images": torch.tensor(len(images), device=tokens.device)}
        image = image.int().repeat_interleave(lengths)
        # False where a new caption starts. The extra position lets us look one token past the last caption too.
        continues = torch.ones(len(tokens) + 1, dtype=torch.bool, device=tokens.device)
        continues[lengths.cumsum(0)] = False
        word_rows = torch.full_like(continues, -1, dtype=torch.int32)

        keys, ends = tokens, torch.arange(len(tokens), device=tokens.device)
        for order in range(1, MAX_ORDER + 1):
            shared, frequencies, rows = _shared_keys(keys, image[ends])
            tensors[f"keys{order}"] = torch.cat([shared, shared.new_tensor([_LAST_KEY])])
            tensors[f"frequencies{order}"] = torch.cat([frequencies, frequencies.new_ones(1)]).int()
            if order == 1:
                word_rows[:-1] = rows
            if order < MAX_ORDER:
                ends = ends + 1
                extends = ((rows >= 0) & continues[ends] & (word_rows[ends] >= 0)).nonzero().squeeze(1)
                ends = ends[extends]
                keys = rows[extends].long().mul_(len(tensors["keys1"])).add_(word_rows[ends])
        return cls(tensors)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(tensors)

    def to_tensors(self) -> dict[str, Tensor]:
        return dict(self.named_buffers())

    def weights(self, words: Tensor, dtype: torch.dtype) -> Tensor:
        """The IDF of the n-gram that starts at each position of `words` (T, ...), as (4, T, ...)."""
        frequencies = torch.ones((MAX_ORDER, *words.shape), dtype=dtype, device=words.device)
        word_rows = rows = self._rows(1, words)
        for order in range(1, MAX_ORDER + 1):
            if order > 1:
                rows = self._rows(order, rows[:-1] * len(self.get_buffer("keys1")) + word_rows[order - 1 :])
            frequencies[order - 1, : len(rows)] = self.get_buffer(f"frequencies{order}").take(rows)
        return (self.images.clamp(min=1) / frequencies).log()

    def _rows(self, order: int, keys: Tensor) -> Tensor:
        known = self.get_buffer(f"keys{order}")
        rows = torch.searchsorted(known, keys)
        return rows.masked_fill_(known.take(rows) != keys, len(known) - 1)


def _shared_keys(keys: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted keys that two or more images have, how many images have each, and each key's row there or -1."""
    keys, sort_order = keys.sort(stable=True)  # stable, so the images of one key stay in order
    image = image[sort_order]
    new_key = torch.ones_like(keys, dtype=torch.bool)
    new_key[1:] = keys[1:] != keys[:-1]
    new_image = new_key.clone()
    new_image[1:] |= image[1:] != image[:-1]
    distinct = keys[new_key]
    group = new_key.cumsum(0, dtype=torch.int32).sub_(1)
    frequencies = group[new_image].bincount()
    shared = frequencies > 1
    row_of_group = shared.cumsum(0, dtype=torch.int32).sub_(1).masked_fill_(~shared, -1)
    rows = torch.empty_like(group).scatter_(0, sort_order, row_of_group.index_select(0, group))
    return distinct[shared], frequencies[shared], rows


def cider_d(
    candidates: Tensor,
    image: Tensor,
    references: Tensor,
    table: NgramWeights,
    *,
    present: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """CIDEr-D (N,) of `candidates` (N, T) against `references[image]` (N, R, L), on the official scale of 0 to 10.

    An all-PAD reference is absent, unless `present` (B, R) says that it is there and empty.
    """
    words, reference_words = positions_first(candidates), positions_first(references)  # (T, N), (L, R, B)
    lengths, reference_lengths = (words != PAD).sum(0), (reference_words != PAD).sum(0)
    references_per_image = (reference_lengths > 0).sum(0) if present is None else present.sum(1)

    # The sums run over positions, not over distinct n-grams. An n-gram that occurs k times has k positions, so each
    # position adds 1/k of its term.
    candidate_counts = occurrences(words, words).to(dtype)  # (4, T, N)
    idf_squared = table.weights(words, dtype).square()
    reference_idf_squared = table.weights(reference_words, dtype).square()
    norm = (candidate_counts * idf_squared).sum(1).sqrt()  # (4, N)
    reference_norm = (self_occurrences(reference_words) * reference_idf_squared).sum(1).sqrt()  # (4, R, B)

    reference_counts = occurrences(words.unsqueeze(1), reference_words[..., image]).to(dtype)  # (4, T, R, N)
    clipped_counts = reference_counts.minimum(candidate_counts.unsqueeze(2))
    position_weight = (idf_squared / candidate_counts.clamp(min=1)).unsqueeze(2)
    overlap = (clipped_counts * reference_counts * position_weight).sum(1)  # (4, R, N)
    norms = norm.unsqueeze(1) * reference_norm[..., image]  # (4, R, N)
    similarity = overlap / norms.masked_fill(norms == 0, 1)
    length_penalty = ((lengths - reference_lengths[:, image]).to(dtype).square() / (-2 * LENGTH_SIGMA**2)).exp()
    return 10 * (similarity.mean(0) * length_penalty).sum(0) / references_per_image[image].clamp(min=1)
