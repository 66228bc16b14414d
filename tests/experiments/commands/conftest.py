import json
import random

import numpy as np
import pytest

from datamodules.sources.scenes import draw_scene


def write_data(folder, write_image):
    """Twelve training images, and four each for validation and test, with one to five captions."""
    lines = []
    for number in range(20):
        image, captions = draw_scene(random.Random(number))
        write_image(image, folder / f"{number}.png", number)
        split = "train" if number < 12 else "val" if number < 16 else "test"
        lines.append(json.dumps({"file_name": f"{number}.png", "caption": captions[: 1 + number % 5], "split": split}))
    (folder / "metadata.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture
def own_data(tmp_path):
    (tmp_path / "data").mkdir()
    return write_data(tmp_path / "data", lambda image, path, _: image.save(path))


@pytest.fixture(scope="session")
def region_data(tmp_path_factory):
    """Ready features, with two to five regions for an image."""

    def write_regions(_, path, number):
        np.save(path.with_suffix(".npy"), np.random.default_rng(number).random((2 + number % 4, 10), np.float32))

    return write_data(tmp_path_factory.mktemp("regions"), write_regions)
