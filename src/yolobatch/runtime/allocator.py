"""Tuning the C library's allocator, for a process that runs a single pipeline step."""

import ctypes
import platform


def disable_malloc_trim() -> None:
    """Stop glibc from returning large arrays' pages to the kernel, which causes page faults in the next batch."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
