"""Keeping freed memory in the process."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


@cache
def keep_freed_memory() -> None:
    """glibc gives large freed blocks back to the kernel, and a CPU then faults each page in again at every step."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_TOP_PAD, 1 << 26), (_M_MMAP_THRESHOLD, 1 << 27)):
            ctypes.CDLL(None).mallopt(option, size)
