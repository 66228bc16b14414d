"""CIDEr-D on token ids, for both the RL reward and the reported score."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np

from captionrl.metrics.arrays import Array, cast, library_of
from captionrl.metrics.ngrams import MAX_ORDER, occurrences, of_images, positions_first, self_occurrences
from captionrl.text.special import PAD

LENGTH_SIGMA = 6.0
_LAST_KEY = np.iinfo(np.int64).max


class NgramWeights(Protocol):
    def weights(self, words: Array, dtype: str) -> Array:
        """The weight of the n-gram that starts at each position of `words` (T, ...), as (4, T, ...)."""


class IdfTable:
    """The document frequency of each n-gram: how many images have it in their references.

    The table is a trie of sorted keys. A word's key is its id. A longer n-gram's key combines the row of its prefix
    with the row of its last word, so keys never collide and their size does not depend on the ids.

    An n-gram that only one image has gets the same IDF as an unseen one, so it is not stored. The last row of each
    order stands for all of those.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        self._on_device: dict[Any, dict[str, Array]] = {}

    @classmethod
    def from_references(cls, tokens: Array, lengths: Array, image: Array) -> Self:
        """Count the n-grams of concatenated `tokens` (total,), whose captions have `lengths` and are of `image`."""
        tokens, lengths = np.asarray(tokens), np.asarray(lengths)
        images, image = np.unique(np.asarray(image), return_inverse=True)
        image = image.astype(np.int32).repeat(lengths)
        arrays: dict[str, Array] = {"images": np.array(len(images))}
        # False where a new caption starts. The extra position lets us look one token past the last caption too.
        continues = np.ones(len(tokens) + 1, bool)
        continues[lengths.cumsum()] = False
        word_rows = np.full(len(continues), -1, np.int32)

        keys, ends = tokens, np.arange(len(tokens))
        for order in range(1, MAX_ORDER + 1):
            shared, frequencies, rows = _shared_keys(keys, image[ends], len(images))
            arrays[f"keys{order}"] = np.append(shared.astype(np.int64), _LAST_KEY)
            arrays[f"frequencies{order}"] = np.append(frequencies, 1).astype(np.int32)
            if order == 1:
                word_rows[:-1] = rows
            if order < MAX_ORDER:
                ends = ends + 1
                extends = (rows >= 0) & continues[ends] & (word_rows[ends] >= 0)
                ends = ends[extends]
                keys = rows[extends] * len(arrays["keys1"]) + word_rows[ends]
        return cls(arrays)

    def weights(self, words: Array, dtype: str) -> Array:
        """The IDF of the n-gram that starts at each position of `words` (T, ...), as (4, T, ...)."""
        xp, table = library_of(words), self._beside(words)

        def rows_of(order: int, keys: Array) -> Array:
            known = table[f"keys{order}"]
            rows = xp.searchsorted(known, keys)
            return xp.where(known.take(rows) == keys, rows, len(known) - 1)

        frequencies = xp.ones((MAX_ORDER, *words.shape), dtype=getattr(xp, dtype), device=words.device)
        word_rows = rows = rows_of(1, words)
        for order in range(1, MAX_ORDER + 1):
            if order > 1:
                rows = rows_of(order, rows[:-1] * len(table["keys1"]) + word_rows[order - 1 :])
            frequencies[order - 1, : len(rows)] = table[f"frequencies{order}"].take(rows)
        return xp.log(table["images"].clip(1) / frequencies)

    def _beside(self, words: Array) -> dict[str, Array]:
        """The table in their library and on their device, where it is copied once."""
        if (place := (type(words), words.device)) not in self._on_device:
            asarray = library_of(words).asarray
            self._on_device[place] = {name: asarray(array, device=words.device) for name, array in self.arrays.items()}
        return self._on_device[place]


def _shared_keys(keys: np.ndarray, image: np.ndarray, images: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted keys that two or more images have, how many images have each, and each key's row there or -1."""
    distinct, group = np.unique(keys, return_inverse=True)
    pairs = np.sort(group * images + image)
    frequencies = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] // images)
    shared = frequencies > 1
    return distinct[shared], frequencies[shared], np.where(shared, shared.cumsum() - 1, -1)[group]


def cider_d(
    candidates: Array,
    image: Array,
    references: Array,
    table: NgramWeights,
    *,
    present: Array | None = None,
    dtype: str = "float32",
) -> Array:
    """CIDEr-D (N,) of `candidates` (N, T) against `references[image]` (N, R, L), on the official scale of 0 to 10.

    An all-PAD reference is absent, unless `present` (B, R) says that it is there and empty.
    """
    xp = library_of(candidates)
    words, reference_words = positions_first(candidates), positions_first(references)  # (T, N), (L, R, B)
    lengths, reference_lengths = (words != PAD).sum(0), (reference_words != PAD).sum(0)
    references_per_image = (reference_lengths > 0).sum(0) if present is None else present.sum(1)

    # The sums run over positions, not over distinct n-grams. An n-gram that occurs k times has k positions, so each
    # position adds 1/k of its term.
    candidate_counts = cast(occurrences(words, words), dtype)  # (4, T, N)
    idf_squared = table.weights(words, dtype) ** 2
    reference_idf_squared = table.weights(reference_words, dtype) ** 2
    norm = xp.sqrt((candidate_counts * idf_squared).sum(1))  # (4, N)
    reference_norm = xp.sqrt((self_occurrences(reference_words) * reference_idf_squared).sum(1))  # (4, R, B)

    reference_counts = cast(occurrences(words[:, None], of_images(reference_words, image)), dtype)  # (4, T, R, N)
    clipped_counts = xp.minimum(reference_counts, candidate_counts[:, :, None])
    position_weight = (idf_squared / candidate_counts.clip(1))[:, :, None]
    overlap = (clipped_counts * reference_counts * position_weight).sum(1)  # (4, R, N)
    norms = norm[:, None] * reference_norm[..., image]  # (4, R, N)
    similarity = overlap / xp.where(norms == 0, 1, norms)
    length_penalty = xp.exp(cast(lengths - reference_lengths[:, image], dtype) ** 2 / (-2 * LENGTH_SIGMA**2))
    return 10 * (similarity.mean(0) * length_penalty).sum(0) / references_per_image[image].clip(1)
