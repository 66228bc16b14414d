"""Damaged features are extracted again and never read, and sound ones are not checked over and over."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from captionrl.encoders import PATCHES, EncoderSpec
from captionrl.errors import UserError
from captionrl.features import GRID, POOLED
from datamodules.features import store_level
from datamodules.features.clip_store import StoredClip
from datamodules.features.store import FeatureStore
from datamodules.features.store_level import RECORD, StoredLevel
from tests.datamodules.features.damage import DAMAGES, edit

SPEC = EncoderSpec(PATCHES, image_size=64)
VECTORS = {f"{n:032x}": torch.rand(3, 64, generator=torch.Generator().manual_seed(n)).half() for n in range(10)}
DIGESTS = list(VECTORS)
IMAGE_BYTES = 3 * 64 * 2


def fill(folder, digests=DIGESTS):
    """Adds what the store lacks, as extraction does, and reads everything back. Returns what it lacked."""
    store, wanted = FeatureStore(folder), {digest: {GRID: VECTORS[digest]} for digest in digests}
    lacking = store.lacking(GRID, wanted)
    store.append(SPEC, lacking)
    read = store.reader(GRID, dict(enumerate(digests))).read(range(len(digests)))
    assert torch.equal(read.vectors, torch.stack([VECTORS[digest] for digest in digests]))
    assert store.encoder == SPEC
    return [DIGESTS.index(digest) for digest in lacking]


def zero(folder, start, stop):
    edit(lambda data: data[:start] + bytes(stop - start) + data[stop:])(folder / "grid.f16")


@pytest.fixture
def folder(tmp_path):
    fill(tmp_path)
    return tmp_path


@pytest.fixture
def without_checksums(folder):
    for name in ("grid.sums", "grid.checked"):
        (folder / name).unlink()
    return folder


@pytest.fixture
def checked(monkeypatch):
    """The images whose vectors are read for a check."""
    digests, read = [], StoredLevel._read
    monkeypatch.setattr(StoredLevel, "_read", lambda level, row: (digests.append(row[0].decode()), read(level, row))[1])
    return digests


def make_read_only(monkeypatch):
    def refuse(*_, **__):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(FileLock, "acquire", refuse)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", ["grid.f16", "grid.index", "grid.sums", "grid.checked", "store.json"])
def test_any_damage_to_any_file_is_repaired(folder, file, damage, capsys):
    index = (folder / "grid.index").read_bytes()
    DAMAGES[damage](folder / file)
    again = fill(folder)
    assert len(capsys.readouterr().err.splitlines()) == bool(again)
    if file in ("grid.index", "grid.checked"):
        assert not again and (folder / "grid.index").read_bytes() == index
    assert fill(folder) == [] and capsys.readouterr().err == ""


def test_only_the_damaged_images_are_extracted_again(folder):
    zero(folder, 4 * IMAGE_BYTES + 10, 4 * IMAGE_BYTES + 12)
    assert fill(folder) == [4]


def test_a_zeroed_file_does_not_grow(folder):
    DAMAGES["zeroed"](folder / "grid.f16")
    assert len(fill(folder)) == 10 and (folder / "grid.f16").stat().st_size == 10 * IMAGE_BYTES


@pytest.mark.parametrize(("right", "wrong"), [('"image_size": 64', '"image_size": 65'), ('"grid": 64', '"grid": 32')])
def test_a_wrong_number_in_the_header_is_noticed(folder, right, wrong):
    edit(lambda data: data.replace(right.encode(), wrong.encode()))(folder / "store.json")
    assert len(fill(folder)) == 10


def test_vectors_are_checked_only_after_a_change_from_outside(tmp_path, checked):
    fill(tmp_path, DIGESTS[:5])
    fill(tmp_path)
    assert checked == []
    edit(lambda data: data)(tmp_path / "grid.f16")
    assert fill(tmp_path) == fill(tmp_path) == [] and checked == DIGESTS


@pytest.mark.parametrize("writes", [0, 1, 2, 3])
def test_a_writer_killed_after_any_write_damages_nothing(tmp_path, monkeypatch, capsys, writes):
    fill(tmp_path, DIGESTS[:5])
    write_at, done = store_level._write_at, []

    def killed(*arguments):
        if len(done) < writes:
            done.append(write_at(*arguments))
        if len(done) == writes:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store_level, "_write_at", killed)
        fill(tmp_path)
    assert fill(tmp_path) == ([5, 6, 7, 8, 9] if writes < 2 else [])
    assert capsys.readouterr().err == ""


def test_a_read_only_store_checks_only_the_images_in_use(folder, monkeypatch, checked):
    zero(folder, 0, 2)
    make_read_only(monkeypatch)
    assert fill(folder, DIGESTS[3:5]) == [] and checked == DIGESTS[3:5]
    with pytest.raises(UserError, match=r"damaged in .* cannot be written .* Set cache_dir"):
        fill(folder)


@pytest.mark.parametrize("damage", ["zeroed", "cut-short", "deleted"])
def test_damage_during_a_run_stops_it(folder, damage):
    reader = FeatureStore(folder).reader(GRID, dict(enumerate(DIGESTS)))
    FeatureStore(folder).append(SPEC, {"f" * 32: {GRID: torch.ones(1, 64)}})
    assert torch.equal(reader.read([9]).vectors[0], VECTORS[DIGESTS[9]])
    DAMAGES[damage](folder / "grid.f16")
    with pytest.raises(UserError, match="damaged while it was in use"):
        reader.read([9])


def test_a_store_without_checksums_opens_whole_and_gets_them(without_checksums):
    assert fill(without_checksums) == []
    DAMAGES["one-bit"](without_checksums / "grid.f16")
    assert fill(without_checksums) == [5]


@pytest.mark.parametrize("damage", [name for name in DAMAGES if name != "one-bit"])
@pytest.mark.parametrize("file", ["grid.f16", "grid.index"])
def test_a_store_without_checksums_is_repaired(without_checksums, file, damage):
    DAMAGES[damage](without_checksums / file)
    assert fill(without_checksums)


def test_without_checksums_a_zeroed_vectors_neighbours_go_too(without_checksums):
    zero(without_checksums, 4 * IMAGE_BYTES - 10, 5 * IMAGE_BYTES + 10)
    assert fill(without_checksums) == [3, 4, 5]


@pytest.mark.parametrize("read_only", [False, True])
def test_zeroed_vectors_in_the_released_format_are_noticed(tmp_path, monkeypatch, read_only):
    example = Path(__file__).parents[2] / "stored" / "v1"
    folder = shutil.copytree(example / "features", tmp_path / "features")
    DAMAGES["zeroed"](folder / "grid.f16")
    if read_only:
        make_read_only(monkeypatch)
    assert len(FeatureStore(folder).digests(POOLED)) == (folder / "pooled.index").stat().st_size // RECORD.itemsize
    assert FeatureStore(folder).digests(GRID) == set()


def test_clips_vectors_are_embedded_again(tmp_path):
    clip = StoredClip(SimpleNamespace(device="cpu"), SPEC)
    arguments = tmp_path, "image", DIGESTS, DIGESTS, lambda digests: torch.stack([VECTORS[d][0] for d in digests])
    expected = clip._stored(*arguments)
    DAMAGES["half-zeroed"](*tmp_path.glob("features/*/image.f16"))
    assert torch.equal(clip._stored(*arguments), expected)


def test_a_file_larger_than_memory_is_read(tmp_path):
    FeatureStore(tmp_path).append(SPEC, {DIGESTS[0]: {GRID: VECTORS[DIGESTS[0]]}})
    level = StoredLevel(tmp_path, GRID, 64)
    assert level.load_if_intact()
    level.end = 10**12 // level.vector_bytes  # a hole, which takes no room on the disk
    level.append({DIGESTS[1]: VECTORS[DIGESTS[1]].numpy()})
    try:
        assert level.vectors.stat().st_size > 10**12
        assert fill(tmp_path, DIGESTS[:3]) == [2]
    finally:
        level.vectors.unlink()
