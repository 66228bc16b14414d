"""Measuring in a process of its own, so that neither side inherits the other's memory or settings."""

import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CAPTIONRL = Path(sys.executable).with_name("captionrl")
# A child's ru_maxrss starts at its parent's, so a small process starts each command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds, kibibytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"{seconds:.1f} s, {kibibytes * 1024 / 1e9:.2f} GB")
"""


def isolated[T](function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*words: object) -> str:
    """The time and the peak memory of a whole process."""
    launch = [sys.executable, "-S", "-c", LAUNCHER, *map(str, words)]
    return subprocess.run(launch, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
