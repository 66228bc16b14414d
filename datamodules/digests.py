"""Digests of files' contents, remembered so that an unchanged file is read only once."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from captionrl.files import file_digest, value_digest, write_json
from captionrl.progress import track

FILES_PER_TASK = 256


def content_digests(paths: Sequence[Path], cache_dir: Path) -> list[str]:
    """Contents identify the images, so a copied data set keeps its features and its finished stages."""
    names = [os.fspath(path) for path in paths]
    memo_path = cache_dir / "digests" / f"{value_digest(os.path.commonpath([min(names), max(names)]))}.json"
    memo: dict[str, list[str]] = json.loads(memo_path.read_bytes()) if memo_path.exists() else {}
    stamps = {name: _stamp(name) for name in names}
    changed = [name for name, stamp in stamps.items() if name not in memo or memo[name][0] != stamp]
    if changed:
        tasks = [changed[i : i + FILES_PER_TASK] for i in range(0, len(changed), FILES_PER_TASK)]
        with ThreadPoolExecutor(4) as pool:
            done = pool.map(lambda task: {name: [stamps[name], file_digest(Path(name))] for name in task}, tasks)
            for entries in track(done, "Checking images", len(tasks), quiet=len(tasks) < 40):
                memo.update(entries)
        write_json(memo_path, memo)
    return [memo[name][1] for name in names]


def _stamp(name: str) -> str:
    status = os.stat(name)  # noqa: PTH116 (a Path per image doubles the time)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # ctime moves even when mtime is put back
