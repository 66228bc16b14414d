import os
from collections import Counter
from pathlib import Path

import pytest

from captionrl.images.loading import find_images, load_image
from datamodules.annotations import read_references
from datamodules.sources.dataset import load_dataset

pytestmark = pytest.mark.real_data


@pytest.fixture
def folder():
    return Path(os.environ["CAPTIONRL_DATA"]) / "flickr8k"


@pytest.mark.parametrize("start", ["", "Flickr8k_text/Flickr8k.token.txt"])
def test_the_published_splits(folder, tmp_path, start):
    dataset = load_dataset(str(folder / start), tmp_path)
    assert Counter(image.split for image in dataset.images) == {"train": 6000, "val": 1000, "test": 1000}
    assert all(len(image.captions) == 5 and image.path.is_file() for image in dataset.images)
    assert len(dataset.notices) == 1
    assert load_image(dataset.images[0].path).mode == "RGB"


def test_every_caption_is_read_as_written(folder):
    lines = (folder / "Flickr8k_text/Flickr8k.token.txt").read_text().splitlines()
    read = [caption for record in read_references(folder) for caption in record.captions]
    assert read == [line.split("\t")[1].strip() for line in lines]


def test_every_image_is_found(folder):
    assert len(find_images([folder])) == 8091
