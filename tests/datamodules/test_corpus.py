import math
from pathlib import Path

import pytest
import torch

from captionrl.metrics.cider import IdfTable
from captionrl.text.special import EOS
from datamodules.corpus import Corpus
from datamodules.features.extraction import RankShard
from datamodules.loading import TrainingSampler
from datamodules.records import ImageRecord
from tests import parts

IMAGES = [
    ImageRecord(0, Path(), ["A man's (red) hat.", "a " * 25 + "yak"], "train"),
    ImageRecord(1, Path(), ["Zebra zebra zebra."], "val"),
    ImageRecord(2, Path(), ["A man's (red) hat!", "...", "a gnu"], "train"),
]


def test_the_vocabulary_is_the_training_splits_and_references_stay_whole(tmp_path):
    built, cached = (Corpus.load(IMAGES, 2, tmp_path) for _ in range(2))
    assert built.vocabulary == cached.vocabulary
    assert set(cached.vocabulary.words) == {"a", "man", "'s", "-lrb-", "red", "-rrb-", "hat"}
    hats, zebras, others = map(parts.trimmed, cached.references(torch.tensor([0, 1, 2])))
    assert cached.vocabulary.text(hats[0]) == "a man's (red) hat"
    assert [len(caption) for caption in hats + zebras + others] == [8, 27, 0, 4, 0, 0, 8, 1, 3]
    rare = hats[1][-2], zebras[0][0], others[2][1]
    assert len(set(rare)) == 3 and min(rare) >= len(cached.vocabulary)
    assert cached.word_counts([0, 2])[[EOS, EOS + 1, EOS + 2]].tolist() == [5, 2, 28]  # EOS, UNK and "a"


def test_the_cached_idf_table_gives_the_weights_of_the_training_split(tmp_path):
    _, cached = (Corpus.load(IMAGES, 2, tmp_path) for _ in range(2))
    words = cached.references(torch.tensor([0]))[0, :2, :4].T  # "a man 's (", which both have, and "a a a a"
    assert IdfTable(cached.idf).weights(words, "float64")[3, 0].tolist() == pytest.approx([0, math.log(2)])


def test_an_epoch_holds_each_image_once_in_a_new_order():
    draws, epochs = TrainingSampler(range(10, 22), 4, seed=0, share=RankShard()), []
    for epoch in (0, 1, 0):
        draws.set_epoch(epoch)
        epochs.append([image for draw in draws for image in draw.images])
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10, 22))
    assert epochs[0] == epochs[2] != epochs[1]


def test_a_short_epoch_passes_over_the_images_again():
    batches = [draw.images for draw in TrainingSampler(range(6), 3, seed=0, share=RankShard(), at_least=5)]
    assert [sorted(batches[i] + batches[i + 1]) for i in range(0, len(batches), 2)] == [list(range(6))] * 3


@pytest.mark.parametrize(("common", "known"), [(200, {"a"}), (40, {"a", "dog"}), (5, {"a", "dog", "yak"})])
def test_the_default_min_count_falls_for_small_data(common, known):
    images = [ImageRecord(0, Path(), ["a " * common, "dog dog dog yak"], "train")]
    assert set(Corpus.build(images, None).vocabulary.words) == known
