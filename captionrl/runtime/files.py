"""Writing files so that a crash or a full disk never leaves half of one."""

import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

from captionrl.errors import UserError


@contextmanager
def errors_with_path(path: Path) -> Iterator[None]:
    """Add `path` to the OSError of a failed write, also when `torch.save` has wrapped it in a RuntimeError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` only once it is completely written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with errors_with_path(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def refuse_to_overwrite(output: Path, inputs: Iterable[Path], option: str) -> None:
    """Raise if `output` is one of `inputs`, even through a link. Call it before the work starts."""
    if not output.exists():
        return
    status = output.stat()
    for path in inputs:
        if path.exists() and os.path.samestat(status, path.stat()):
            raise UserError(f"{output} is a file that this command reads. Name another file with {option}.")


def remove_partial_files(folder: Path) -> None:
    """Delete the temporary files of killed writers. The caller must be sure that nothing else is writing there."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def is_intact_zip(path: Path) -> bool:
    """Check the archive's CRCs, which `torch.load` does not do. An unchanged file is read only once."""
    status = path.stat()
    return _is_intact_zip(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _is_intact_zip(path: Path, _stamp: object) -> bool:
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # a damaged archive raises almost anything
            return False


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def value_digest(value: Any) -> str:
    """A digest of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
