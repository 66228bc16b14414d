"""Running the kernels over a whole corpus of text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from captionrl.errors import UserError
from captionrl.metrics.bleu import bleu_counts
from captionrl.metrics.cider import IdfTable, cider_d
from captionrl.metrics.ngrams import MAX_ORDER
from captionrl.metrics.rouge import rouge_l
from captionrl.text.rules import NO_BREAK_SPACE
from captionrl.text.special import PAD
from captionrl.text.tokenizer import is_unspaced, tokenize_all

_WORD_PAIRS_PER_BATCH = 2_000_000


def check_captions(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    if isinstance(predictions, str) or not all(isinstance(caption, str) for caption in predictions):
        raise UserError("Predictions must be a list of strings, one for each image.")
    if len(predictions) != len(references):
        raise UserError(f"There are {len(predictions)} predictions but references for {len(references)} images.")
    for index, captions in enumerate(references):
        if isinstance(captions, str) or len(captions) == 0 or not all(isinstance(text, str) for text in captions):
            raise UserError(f"references[{index}] must be a list of one or more strings, not {captions!r:.80}.")


class _Batch(NamedTuple):
    candidates: np.ndarray  # (B, T)
    image: np.ndarray  # (B,)
    references: np.ndarray  # (B, R, L)
    present: np.ndarray  # (B, R)


class Corpus:
    """One prediction and some references for each image, tokenised once for all metrics."""

    def __init__(self, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        check_captions(predictions, references)
        if len(predictions) == 0:
            raise UserError("There are no captions to score.")
        all_references = list(chain.from_iterable(references))
        self.by_character = is_unspaced(all_references)
        self.only_references_segmented = not self.by_character and is_unspaced(predictions)
        self.predictions = tokenize_all(predictions, self.by_character)
        self.references = tokenize_all(all_references, self.by_character)
        self.reference_counts = [len(captions) for captions in references]

    def texts(self) -> tuple[list[str], list[list[str]]]:
        """The predictions and each image's references, as tokens joined by spaces."""
        references = map(" ".join, self.references)
        return list(map(" ".join, self.predictions)), [list(islice(references, n)) for n in self.reference_counts]

    def bleu_counts(self) -> np.ndarray:
        return self._words.per_image(lambda batch: bleu_counts(*batch[:3], present=batch.present)).astype(float)

    def cider(self) -> np.ndarray:
        table = self._words.idf_table()
        return self._words.per_image(lambda batch: cider_d(*batch[:3], table, present=batch.present, dtype="float64"))

    def has_only_common_ngrams(self) -> bool:
        """Whether every n-gram of the references is in all images' references, which makes every IDF 0."""
        references = iter(self.references)
        images = (_ngrams(islice(references, number)) for number in self.reference_counts)
        first = next(images)
        return all(ngrams == first for ngrams in images)

    def rouge(self) -> np.ndarray:
        # The official ROUGE-L splits on plain spaces alone, which makes an empty caption one empty word.
        ids = self._tokens
        if not ids.lengths.all():
            ids = _Ids([tokens or [""] for tokens in self.predictions + self.references], self.reference_counts)
        return ids.per_image(lambda batch: rouge_l(*batch[:3], dtype="float64"))

    @cached_property
    def _tokens(self) -> _Ids:
        return _Ids(self.predictions + self.references, self.reference_counts)

    @cached_property
    def _words(self) -> _Ids:
        """The official BLEU and CIDEr also split at the no-break space inside a token such as "2 1/2"."""
        if not any(NO_BREAK_SPACE in token for token in self._tokens.vocabulary):
            return self._tokens
        return _Ids([" ".join(tokens).split() for tokens in self.predictions + self.references], self.reference_counts)


def _ngrams(captions: Iterable[list[str]]) -> set[tuple[str, ...]]:
    return {
        tuple(words[start : start + order])
        for words in (" ".join(tokens).split() for tokens in captions)
        for start in range(len(words))
        for order in range(1, MAX_ORDER + 1)
    }


class _Ids:
    """Captions as one flat array of ids: each image's prediction, then each image's references."""

    def __init__(self, captions: list[list[str]], reference_counts: list[int]) -> None:
        self.vocabulary: dict[str, int] = defaultdict(count(PAD + 1).__next__)
        ids = chain(map(self.vocabulary.__getitem__, chain.from_iterable(captions)), [PAD])
        self.ids = np.fromiter(ids, dtype=np.int32)
        self.lengths = np.fromiter(map(len, captions), dtype=np.int64)
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.counts = np.array(reference_counts)
        self.images = len(reference_counts)
        self.first_reference = self.images + self.counts.cumsum(0) - self.counts
        self.image_of_reference = np.arange(self.images).repeat(self.counts)

    def idf_table(self) -> IdfTable:
        references = self.ids[int(self.starts[self.images]) : -1]
        return IdfTable.from_references(references, self.lengths[self.images :], self.image_of_reference)

    def per_image(self, kernel: Callable[[_Batch], np.ndarray]) -> np.ndarray:
        groups = list(self._groups())
        values = np.concatenate([kernel(self._batch(images)) for images in groups])
        return values[np.concatenate(groups).argsort()]

    def _groups(self) -> Iterator[np.ndarray]:
        """Batches of images with captions of similar length, so that one long caption does not pad all the others."""
        longest = np.maximum(self.lengths[: self.images], np.maximum.reduceat(self.lengths, self.first_reference))
        order = longest.argsort(stable=True)
        longest = longest[order]
        start = most_references = 0
        for index, (length, references) in enumerate(zip(longest.tolist(), self.counts[order].tolist(), strict=True)):
            most_references = max(most_references, references)
            if index > start and (index - start + 1) * most_references * length**2 > _WORD_PAIRS_PER_BATCH:
                yield order[start:index]
                start, most_references = index, references
        yield order[start:]

    def _batch(self, images: np.ndarray) -> _Batch:
        slots = np.arange(int(self.counts[images].max()))
        present = slots < self.counts[images, None]
        rows = (self.first_reference[images, None] + slots) * present
        candidates = self._padded(self.starts[images], self.lengths[images])
        references = self._padded(self.starts[rows], self.lengths[rows] * present)
        return _Batch(candidates, np.arange(len(images)), references, present)

    def _padded(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        positions = np.arange(int(lengths.max()))
        # Index -1 is the PAD at the end of `ids`.
        return self.ids.take(np.where(positions < lengths[..., None], starts[..., None] + positions, -1))
