"""Keeping freed memory for the next step."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # malloc.h
KEPT_BYTES = 2**30

is_kept = False


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    By default it returns each large tensor's memory to the kernel, and every step then pays for the same page faults.
    The setting affects the whole process, so commands call this and library code does not.
    """
    global is_kept
    if platform.libc_ver()[0] == "glibc":
        is_kept = all(ctypes.CDLL(None).mallopt(option, KEPT_BYTES) for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD))
