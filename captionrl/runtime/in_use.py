"""Marks that a process needs a file, so that `captionrl clean` leaves its folder alone.

A mark is a shared lock on the file itself. So it needs no right to write, and it ends with its process.
"""

import fcntl
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any


class InUse:
    """The mark lasts as long as this object."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with suppress(OSError):  # whoever reads a missing file reports it, and some file systems have no locks
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[Any, ...]:
        return InUse, (self.path,)


@contextmanager
def claimed(paths: Iterable[Path]) -> Iterator[bool]:
    """Whether no process has marked any of the files. If so, none can until the block ends."""
    with ExitStack() as stack:
        try:
            for path in paths:
                with suppress(FileNotFoundError):
                    fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # also where we cannot tell
            yield False
        else:
            yield True
