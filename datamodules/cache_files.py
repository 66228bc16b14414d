"""Cache files that can be built again. Each ends in a checksum, so that a damaged one is never used."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from captionrl.runtime.files import atomic_write
from captionrl.runtime.progress import notice

CHECKSUM_BYTES = 32


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` wrote, or None if the caller has to build it."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    contents = data[:-CHECKSUM_BYTES]
    if hashlib.sha256(contents).digest() == data[-CHECKSUM_BYTES:]:
        return contents
    notice(f"{path} is damaged, so it is built again.")
    with suppress(OSError):
        path.unlink()
    return None


def write_cached(path: Path, contents: bytes) -> None:
    with suppress(OSError), atomic_write(path) as file:  # if the cache is read-only, the next run builds it again
        file.write(contents)
        file.write(hashlib.sha256(contents).digest())


def read_cached_json(path: Path) -> Any:
    return json.loads(read_cached(path) or "null")


def write_cached_json(path: Path, value: Any) -> None:
    write_cached(path, json.dumps(value).encode())


def stamp_of(status: os.stat_result) -> str:
    """Changes whenever a file is written. The ctime changes even if the mtime is restored."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
