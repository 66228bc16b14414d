import json

import pytest

from datamodules.sources.dataset import load_dataset


@pytest.fixture
def root(tmp_path):
    folder = tmp_path.resolve() / "data"
    folder.mkdir()
    return folder


@pytest.fixture
def write(root):
    """Writes text as it is, and anything else as JSON."""

    def write_file(name, content=""):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return path

    return write_file


@pytest.fixture
def load(root, tmp_path):
    return lambda name="", features=None: load_dataset(str(root / name), tmp_path / "cache", features)


@pytest.fixture
def write_table(write):
    """A table with one caption for each name, and a file for each unless it is `absent`. No reader opens an image."""

    def write_rows(names, splits=None, absent=(), file="captions.csv", folder="images"):
        rows = [f"{name},about {name},{splits[place] if splits else ''}\n" for place, name in enumerate(names)]
        for name in set(names) - set(absent):
            write(f"{folder}/{name}")
        return write(file, "image,caption,split\n" + "".join(rows))

    return write_rows
