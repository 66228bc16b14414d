"""Running the tensor kernels over a whole corpus of text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    candidates: Tensor  # (B, T)
    image: Tensor  # (B,)
    references: Tensor  # (B, R, L)
    present: Tensor  # (B, R)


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

    def bleu_counts(self) -> Tensor:
        return self._words.per_image(lambda batch: bleu_counts(*batch[:3], present=batch.present)).double()

    def cider(self) -> Tensor:
        table = self._words.idf_table()
        return self._words.per_image(
            lambda batch: cider_d(*batch[:3], table, present=batch.present, dtype=torch.float64)
        )

    def has_only_common_ngrams(self) -> bool:
        """Whether every n-gram of the references is in all images' references, which makes every IDF 0."""
        references = iter(self.references)
        images = (_ngrams(islice(references, number)) for number in self.reference_counts)
        first = next(images)
        return all(ngrams == first for ngrams in images)

    def rouge(self) -> Tensor:
        # The official ROUGE-L splits on plain spaces alone, which makes an empty caption one empty word.
        ids = self._tokens
        if not ids.lengths.all():
            ids = _Ids([tokens or [""] for tokens in self.predictions + self.references], self.reference_counts)
        return ids.per_image(lambda batch: rouge_l(*batch[:3], dtype=torch.float64))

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
    """Captions as one flat tensor of ids: each image's prediction, then each image's references."""

    def __init__(self, captions: list[list[str]], reference_counts: list[int]) -> None:
        self.vocabulary: dict[str, int] = defaultdict(count(PAD + 1).__next__)
        ids = chain(map(self.vocabulary.__getitem__, chain.from_iterable(captions)), [PAD])
        self.ids = torch.from_numpy(np.fromiter(ids, dtype=np.int64))
        self.lengths = torch.from_numpy(np.fromiter(map(len, captions), dtype=np.int64))
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.counts = torch.tensor(reference_counts)
        self.images = len(reference_counts)
        self.first_reference = self.images + self.counts.cumsum(0) - self.counts
        self.image_of_reference = torch.repeat_interleave(self.counts)

    def idf_table(self) -> IdfTable:
        references = self.ids[int(self.starts[self.images]) : -1]
        return IdfTable.from_references(references, self.lengths[self.images :], self.image_of_reference)

    def per_image(self, kernel: Callable[[_Batch], Tensor]) -> Tensor:
        groups = list(self._groups())
        values = torch.cat([kernel(self._batch(images)) for images in groups])
        return values[torch.cat(groups).argsort()]

    def _groups(self) -> Iterator[Tensor]:
        """Batches of images with captions of similar length, so that one long caption does not pad all the others."""
        longest = self.lengths[: self.images].scatter_reduce(
            0, self.image_of_reference, self.lengths[self.images :], "amax"
        )
        longest, order = longest.sort(stable=True)
        start = most_references = 0
        for index, (length, references) in enumerate(zip(longest.tolist(), self.counts[order].tolist(), strict=True)):
            most_references = max(most_references, references)
            if index > start and (index - start + 1) * most_references * length**2 > _WORD_PAIRS_PER_BATCH:
                yield order[start:index]
                start, most_references = index, references
        yield order[start:]

    def _batch(self, images: Tensor) -> _Batch:
        slots = torch.arange(int(self.counts[images].max()))
        present = slots < self.counts[images, None]
        rows = (self.first_reference[images, None] + slots) * present
        candidates = self._padded(self.starts[images], self.lengths[images])
        references = self._padded(self.starts[rows], self.lengths[rows] * present)
        return _Batch(candidates, torch.arange(len(images)), references, present)

    def _padded(self, starts: Tensor, lengths: Tensor) -> Tensor:
        positions = torch.arange(int(lengths.max()))
        # Index -1 is the PAD at the end of `ids`.
        return self.ids.take((starts[..., None] + positions).masked_fill_(positions >= lengths[..., None], -1))
