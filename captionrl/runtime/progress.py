"""Progress and notices. They go to standard error, so standard output holds only results."""

import re
import sys
import time
from collections.abc import Iterable, Iterator

lazy from rich.console import Console
lazy from rich.progress import track as rich_track

SECONDS_BETWEEN_LOG_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with its control characters escaped, so that it cannot send commands to a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def readable_size(size: int) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}"


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def track[T](items: Iterable[T], description: str, total: int, quiet: bool = False) -> Iterator[T]:
    """A progress bar in a terminal, and a line now and then in a log file."""
    if quiet:
        yield from items
    elif sys.stderr.isatty():
        yield from rich_track(items, description, total, console=Console(stderr=True))
    else:
        start = last = time.monotonic()
        for done, item in enumerate(items, 1):
            if (now := time.monotonic()) - last > SECONDS_BETWEEN_LOG_LINES:
                last = now
                notice(f"{description}: {done:,} of {total:,}, {(now - start) * (total - done) / done:.0f} s left")
            yield item
