"""Digests of files' contents, remembered so that an unchanged file is read only once."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from captionrl.runtime.files import file_digest, value_digest
from captionrl.runtime.progress import track
from datamodules.cache_files import read_cached_json, stamp_of, write_cached_json

FILES_PER_TASK = 256


def content_digests(paths: Sequence[Path], cache_dir: Path) -> list[str]:
    """Each file's digest. Images are identified by it, so a copied data set reuses its features and finished stages."""
    names = [os.fspath(path) for path in paths]
    memo_path = cache_dir / "digests" / f"{value_digest(os.path.commonpath([min(names), max(names)]))}.cache"
    memo: dict[str, list[str]] = read_cached_json(memo_path) or {}
    stamps = {name: stamp_of(os.stat(name)) for name in names}  # noqa: PTH116 (a Path per image doubles the time)
    changed = [name for name, stamp in stamps.items() if name not in memo or memo[name][0] != stamp]
    if changed:
        tasks = [changed[i : i + FILES_PER_TASK] for i in range(0, len(changed), FILES_PER_TASK)]
        with ThreadPoolExecutor(4) as pool:
            done = pool.map(lambda task: {name: [stamps[name], file_digest(Path(name))] for name in task}, tasks)
            for entries in track(done, "Checking images", len(tasks), quiet=len(tasks) < 40):
                memo.update(entries)
        write_cached_json(memo_path, memo)
    return [memo[name][1] for name in names]
