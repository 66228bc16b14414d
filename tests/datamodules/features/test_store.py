import errno
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from captionrl.encoders import PATCHES, Encoder, EncoderSpec
from captionrl.errors import UserError
from captionrl.features import GRID, POOLED
from datamodules.features import extraction
from datamodules.features.extraction import RankShard, extract
from datamodules.features.store import FeatureStore
from datamodules.features.store_level import StoredLevel
from datamodules.records import ImageRecord
from datamodules.sources.digests import content_digests

SPEC = EncoderSpec(PATCHES)


def image(number):
    return {f"{number:032x}": {GRID: torch.full((1 + number % 3, 4), float(number))}}


def assert_holds(store, numbers):
    assert store.digests(GRID) == {f"{number:032x}" for number in numbers}
    reader = pickle.loads(pickle.dumps(store.reader(GRID, {number: f"{number:032x}" for number in numbers})))
    assert reader.read(numbers).mean()[:, 0].tolist() == list(numbers)
    assert (store.folder / "grid.f16").stat().st_size == sum(8 * (1 + number % 3) for number in numbers)


def test_writers_at_once_store_each_image_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: FeatureStore(tmp_path).append(SPEC, image(n % 20) | image((n + 1) % 20)), range(60)))
    assert_holds(FeatureStore(tmp_path), range(20))


@pytest.mark.parametrize("file", ["grid.f16", "grid.index", "grid.sums", "grid.checked"])
def test_a_torn_write_does_not_count(tmp_path, file, capsys):
    store = FeatureStore(tmp_path)
    store.append(SPEC, image(0) | image(1))
    with (tmp_path / file).open("ab") as torn:
        torn.write(b"7" * 13)
    assert len(store.digests(GRID)) == 2
    store.append(SPEC, image(2))
    assert_holds(store, range(3))
    assert capsys.readouterr().err == ""


def test_an_index_is_read_once_and_follows_other_writers(tmp_path, monkeypatch):
    store, parsed, extend = FeatureStore(tmp_path / "store"), [], StoredLevel._extend
    with monkeypatch.context() as patch:
        patch.setattr(StoredLevel, "_extend", lambda level, added: (parsed.append(len(added)), extend(level, added)))
        for number in range(10):
            store.append(SPEC, image(number))
        assert_holds(store, range(10))
    assert sum(parsed) == 10
    FeatureStore(store.folder).append(SPEC, image(10))
    assert_holds(store, range(11))
    shutil.rmtree(store.folder)
    FeatureStore(store.folder).append(SPEC, {k: v for number in range(20, 35) for k, v in image(number).items()})
    assert_holds(store, range(20, 35))


def test_a_full_disk_corrupts_nothing(tmp_path, monkeypatch):
    store = FeatureStore(tmp_path)
    store.append(SPEC, image(0))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", full)
        store.append(SPEC, image(5))
    store.append(SPEC, image(1))
    assert_holds(store, range(2))


@pytest.fixture
def pictures(tmp_path):
    paths = [tmp_path / f"{number}.bmp" for number in range(20)]
    for number, path in enumerate(paths):
        Image.effect_noise((20, 20), 100 + number).save(path)
    return {
        d: ImageRecord(p.name, p, [], "train") for d, p in zip(content_digests(paths, tmp_path), paths, strict=True)
    }


def test_extraction_resumes_after_an_interruption(tmp_path, pictures, monkeypatch):
    store, encoded, forward = FeatureStore(tmp_path / "store"), [], Encoder.forward

    def interrupted_once(encoder, pixels):
        encoded.append(len(pixels))
        if len(encoded) == 2:
            raise KeyboardInterrupt
        return forward(encoder, pixels)

    monkeypatch.setattr(extraction, "IMAGES_PER_WRITE", 4)
    monkeypatch.setattr(Encoder, "_batch_size", lambda _: 8)
    monkeypatch.setattr(Encoder, "forward", interrupted_once)
    arguments = store, SPEC, pictures, [POOLED], torch.device("cpu"), RankShard()
    with pytest.raises(KeyboardInterrupt):
        extract(*arguments)
    assert extract(*arguments) == {} == extract(*arguments)
    assert encoded == [8, 8, 8, 4]
    direct = [levels[POOLED] for levels in Encoder(SPEC).encode([record.path for record in pictures.values()])]
    assert torch.equal(store.reader(POOLED, dict(enumerate(pictures))).read(range(20)).vectors, torch.stack(direct))


def test_extracting_a_grid_also_stores_the_pooled_level(tmp_path, pictures):
    store = FeatureStore(tmp_path / "store")
    extract(store, SPEC, pictures, [GRID], torch.device("cpu"), RankShard())
    assert store.digests(POOLED) == store.digests(GRID) == set(pictures)


def test_extraction_refuses_a_disk_that_is_too_small(tmp_path, pictures, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 100}))
    with pytest.raises(UserError, match=r"20 images take .* Lower grid_size"):
        extract(FeatureStore(tmp_path / "store"), SPEC, pictures, [GRID], torch.device("cpu"), RankShard())


def test_a_changed_image_gets_a_new_digest_even_with_its_size_and_time(tmp_path, pictures):
    first, second, *_ = paths = [record.path for record in pictures.values()]
    status = first.stat()
    first.write_bytes(second.read_bytes())
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content_digests(paths, tmp_path) == [list(pictures)[1], *list(pictures)[1:]]
