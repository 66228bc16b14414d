import os
from pathlib import Path

import pytest

from datamodules.annotations.grades import read_grades
from datamodules.corpus import Corpus
from datamodules.sources.dataset import load_dataset

pytestmark = pytest.mark.real_data


def test_flickr8k_keeps_the_papers_vocabulary_rule_and_its_grades_are_read(tmp_path):
    folder = Path(os.environ["CAPTIONRL_DATA"]) / "flickr8k"
    images = load_dataset(str(folder), tmp_path).images
    assert Corpus.build(images, None).vocabulary == Corpus.build(images, 5).vocabulary
    pairs = read_grades(folder, images)
    assert len(pairs) == 5822 - 158  # that many captions are their image's own references
    assert {images[pair.image].split for pair in pairs} == {"test"}
