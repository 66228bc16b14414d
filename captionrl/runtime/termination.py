"""SIGTERM ends the process at once, except while there is training to save first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TERMINATED = 128 + signal.SIGTERM

requested = threading.Event()
_deferring = threading.Event()


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(TERMINATED)


def on_sigterm(*_: object) -> None:
    repeated = requested.is_set()
    requested.set()
    if not (repeated or _deferring.is_set()):
        raise Terminated


@contextmanager
def deferred() -> Iterator[None]:
    """The code inside looks at `requested`, and stops where it can."""
    _deferring.set()
    try:
        yield
    finally:
        _deferring.clear()
    if requested.is_set():
        raise Terminated
