"""A damaged cache file is built again with one line of notice, and a read-only cache is only slower."""

import errno
from pathlib import Path

import pytest

from captionrl.runtime.files import file_digest
from datamodules.corpus import Corpus
from datamodules.features.ready_features import table_keys
from datamodules.records import ImageRecord
from datamodules.sources.digests import content_digests
from datamodules.sources.scenes import write_scenes
from tests.datamodules.features.damage import DAMAGES


def corpus(source, cache_dir):
    loaded = Corpus.load([ImageRecord(0, source, ["a dog runs", "a cat naps " * 500], "train")], 1, cache_dir)
    return loaded.vocabulary, loaded.tokens.tolist(), {name: table.tolist() for name, table in loaded.idf.items()}


def digests(source, cache_dir):
    return content_digests([source], cache_dir)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "features.tsv").write_text("1\trow\n2\trow\n")
    return tmp_path / "features.tsv"


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("load", [corpus, digests, table_keys])
def test_a_damaged_cache_file_is_built_again(source, tmp_path, capsys, load, damage):
    expected = load(source, tmp_path / "cache")
    DAMAGES[damage](*tmp_path.glob("cache/*/*"))
    assert load(source, tmp_path / "cache") == load(source, tmp_path / "cache") == expected
    assert capsys.readouterr().err.count("is damaged, so it is built again.\n") == (damage != "deleted")


@pytest.mark.parametrize("load", [corpus, digests, table_keys])
def test_a_read_only_cache_works(source, tmp_path, monkeypatch, load):
    def refuse(*_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    expected = load(source, tmp_path / "cache")
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert load(source, tmp_path / "read-only") == expected


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", ["images/00003.png", "metadata.jsonl"])
def test_damaged_scenes_are_drawn_again(tmp_path, capsys, file, damage):
    path = write_scenes(tmp_path, 8) / file
    expected = file_digest(path)
    write_scenes(tmp_path, 8)
    DAMAGES[damage](path)
    assert write_scenes(tmp_path, 8) == write_scenes(tmp_path, 8) and file_digest(path) == expected
    assert capsys.readouterr().err.count("drawn again") == 1
