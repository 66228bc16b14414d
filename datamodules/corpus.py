"""A data set's captions as token ids, with the vocabulary and the IDF table of its training split."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import captionrl.metrics.cider
import captionrl.text
from captionrl.decoding.settings import LENGTH_LIMIT
from captionrl.metrics.cider import IdfTable
from captionrl.networks.reader import replace_unknown
from captionrl.policies.tokenizer import LENGTH_QUANTILE
from captionrl.runtime.files import file_digest, value_digest
from captionrl.text.special import EOS, PAD, SPECIAL_TOKENS
from captionrl.text.tokenizer import is_unspaced, tokenize_all
from captionrl.text.vocabulary import Vocabulary
from datamodules.annotations import gc_paused
from datamodules.cache_files import read_cached, write_cached
from datamodules.records import ImageRecord

USUAL_MIN_COUNT = 5
MAX_UNKNOWN_SHARE = 0.05  # of the training words; Flickr8k is below it at 5


@dataclass
class Corpus:
    """Every caption is whole and ends in EOS. Words outside the vocabulary keep ids of their own, above it."""

    vocabulary: Vocabulary
    rare_words: list[str]  # in the order of their ids
    tokens: Tensor  # (all tokens,)
    lengths: Tensor  # (captions,)
    counts: Tensor  # (images,) captions of each
    idf: dict[str, Tensor]
    max_length: int
    digest: str  # of the captions and their splits

    @classmethod
    def load(cls, images: Sequence[ImageRecord], min_count: int | None, cache_dir: Path) -> Corpus:
        """Built once for the same captions, and again when they or the code that reads them change."""
        digest = value_digest([[image.split for image in images], [image.captions for image in images]])
        sources = [*Path(captionrl.text.__file__).parent.glob("*.py"), captionrl.metrics.cider.__file__, __file__]
        key = value_digest([digest, min_count, sorted(file_digest(Path(str(source))) for source in sources)])
        path = cache_dir / "text" / f"{key}.cache"
        if cached := read_cached(path):
            stored: dict[str, Any] = torch.load(io.BytesIO(cached), weights_only=True)
            return cls(Vocabulary(**stored.pop("vocabulary")), **stored)
        with gc_paused():
            corpus = cls.build(images, min_count, digest)
        saved = io.BytesIO()
        torch.save(vars(corpus) | {"vocabulary": asdict(corpus.vocabulary)}, saved)
        write_cached(path, saved.getvalue())
        return corpus

    @classmethod
    def build(cls, images: Sequence[ImageRecord], min_count: int | None, digest: str = "") -> Corpus:
        # Data that is only scored has no training split. Its ids are then never used.
        training = "train" if any(image.split == "train" for image in images) else images[0].split
        by_character = is_unspaced([text for image in images if image.split == training for text in image.captions])
        captions = tokenize_all([text for image in images for text in image.captions], by_character)
        counts = torch.tensor([len(image.captions) for image in images])
        trains = torch.tensor([image.split == training for image in images]).repeat_interleave(counts)

        seen = Counter(
            chain.from_iterable(words for words, kept in zip(captions, trains.tolist(), strict=True) if kept)
        )
        min_count = min_count or _usual_min_count(seen)
        words = sorted((word for word, count in seen.items() if count >= min_count), key=lambda w: (-seen[w], w))
        rare = sorted(set(chain.from_iterable(captions)).difference(words))
        ids = {word: number for number, word in enumerate(words + rare, len(SPECIAL_TOKENS))}
        flat = chain.from_iterable(chain(map(ids.__getitem__, caption), (EOS,)) for caption in captions)
        tokens = torch.from_numpy(np.fromiter(flat, np.int32))
        lengths = torch.tensor([len(caption) + 1 for caption in captions])
        del captions

        image = torch.arange(len(images)).repeat_interleave(counts)
        idf = IdfTable.from_references(tokens[trains.repeat_interleave(lengths)], lengths[trains], image[trains])
        max_length = min(LENGTH_LIMIT, int(np.quantile(lengths[trains].numpy(), LENGTH_QUANTILE)) + 1)
        vocabulary = Vocabulary(words, by_character)
        table = {name: torch.from_numpy(array) for name, array in idf.arrays.items()}  # which torch.load reads safely
        return cls(vocabulary, rare, tokens, lengths, counts, table, max_length, digest)

    def word_counts(self, images: Sequence[int]) -> Tensor:
        """(V,), how often each token occurs in these images' captions, with rare words as UNK."""
        chosen = torch.zeros(len(self.counts), dtype=torch.bool).index_fill_(0, torch.tensor(images), True)
        tokens = self.tokens[chosen.repeat_interleave(self.counts).repeat_interleave(self.lengths)]
        return replace_unknown(tokens, len(self.vocabulary)).bincount(minlength=len(self.vocabulary))

    def references(self, images: Tensor) -> Tensor:
        """(B, R, L), padded along both of the last two axes."""
        first_captions, first_tokens = self._starts
        number = torch.arange(int(self.counts[images].max()))
        real = number < self.counts[images, None]
        caption = (first_captions[images, None] + number) * real
        lengths = self.lengths[caption] * real
        position = torch.arange(int(lengths.max()))
        inside = position < lengths[..., None]
        return self.tokens[(first_tokens[caption, None] + position) * inside].long().masked_fill_(~inside, PAD)

    @cached_property
    def _starts(self) -> tuple[Tensor, Tensor]:
        return self.counts.cumsum(0) - self.counts, self.lengths.cumsum(0) - self.lengths


def _usual_min_count(seen: Counter[str]) -> int:
    """UNK is never generated, so a model of a few hundred captions would otherwise have hardly a word to say."""
    for min_count in range(USUAL_MIN_COUNT, 1, -1):
        if sum(count for count in seen.values() if count < min_count) <= MAX_UNKNOWN_SHARE * seen.total():
            return min_count
    return 1
