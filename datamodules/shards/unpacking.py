"""Unpacks each shard's images into the cache once, since encoders and users' rewards take an image by its path."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from captionrl.errors import UserError
from captionrl.runtime.files import value_digest
from captionrl.runtime.in_use import InUse
from captionrl.runtime.progress import notice, readable_size, track
from datamodules.cache_files import read_cached_json, stamp_of, write_cached
from datamodules.shards.samples import Sample, read_samples

UNPACKED = "unpacked"  # in the cache
SAMPLES_FILE = "samples.cache"  # written last, and checked against its checksum
IN_USE_FILE = "in-use"  # one for all shards, since a mark on each could pass the limit on open files
SOURCE_FILE = "source"  # the shard's path, by which `captionrl clean` knows whose images these are


def unpacked_folder(shard: Path, cache_dir: Path) -> Path:
    """A changed shard gets another folder, so that a job that reads the old one is not disturbed."""
    return cache_dir.absolute() / UNPACKED / value_digest([str(shard.resolve()), stamp_of(shard.stat())])


def samples_of(shards: Sequence[Path], cache_dir: Path | None) -> Iterator[list[Sample]]:
    """Each shard's samples in turn. Without a `cache_dir`, nothing is written."""
    if cache_dir is None:
        for shard in track(shards, "Reading shards", len(shards), quiet=len(shards) < 2):
            yield read_samples(shard, _file_name)
        return
    folders = {shard: unpacked_folder(shard, cache_dir) for shard in shards}
    lacking = [shard for shard in shards if not (folders[shard] / SAMPLES_FILE).exists()]
    if lacking:
        _require_space(lacking, cache_dir / UNPACKED)
        (cache_dir / UNPACKED / IN_USE_FILE).touch()
    _mark = InUse(cache_dir / UNPACKED / IN_USE_FILE)
    # Ranks share the work: each passes over the shards that another is unpacking, and waits for them below.
    for shard in track(lacking, "Unpacking shards", len(lacking), quiet=len(lacking) < 2):
        with suppress(Timeout):
            _unpack(shard, folders[shard], wait=False)
    for shard, folder in folders.items():
        yield _unpacked_samples(folder) or _unpack(shard, folder, wait=True)


def _unpacked_samples(folder: Path) -> list[Sample]:
    samples = [Sample(*stored) for stored in read_cached_json(folder / SAMPLES_FILE) or ()]
    files = {sample.file for sample in samples} - {""}
    return samples if not files or files <= set(os.listdir(folder)) else []  # noqa: PTH208 (a Path each is slow)


def _unpack(shard: Path, folder: Path, wait: bool) -> list[Sample]:
    with FileLock(folder.with_suffix(".lock"), blocking=wait):
        if samples := _unpacked_samples(folder):
            return samples
        folder.mkdir(exist_ok=True)
        (folder / SOURCE_FILE).write_bytes(os.fsencode(shard.absolute()))
        samples = read_samples(shard, partial(_write_image, folder))
        stored = [(sample.name, sample.file, sample.fields) for sample in samples]
        write_cached(folder / SAMPLES_FILE, json.dumps(stored, default=str).encode())  # a date becomes text
        return samples


def _file_name(contents: bytes) -> str:
    """Never a name out of the shard, which could point anywhere."""
    return hashlib.sha256(contents).hexdigest()[:32]


def _write_image(folder: Path, contents: bytes) -> str:
    name = _file_name(contents)
    (folder / name).write_bytes(contents)
    return name


def _require_space(shards: Sequence[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    needed, free = sum(shard.stat().st_size for shard in shards), shutil.disk_usage(folder).free
    size = f"The shards' images take about {readable_size(needed)} in {folder}"
    if needed > free:
        raise UserError(f"{size}, where {readable_size(free)} is free. Set cache_dir to a larger disk.")
    notice(f"{size}.")
