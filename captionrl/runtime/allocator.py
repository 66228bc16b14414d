"""Keeping freed memory for the next step."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # malloc.h
KEPT_BYTES = 2**30

is_kept = False


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and every step then faults the same pages in again.

    It holds for the whole process, so commands call it and library code does not.
    """
    global is_kept
    if platform.libc_ver()[0] == "glibc":
        is_kept = all(ctypes.CDLL(None).mallopt(option, KEPT_BYTES) for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD))
