"""Keeping freed memory in the process while a network runs."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The options of glibc's mallopt.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 1 << 26, _MMAP_THRESHOLD: 1 << 27}
# glibc cannot report its settings. These are where its own thresholds end up once large blocks have been freed.
_USUAL = {_TRIM_THRESHOLD: 1 << 26, _TOP_PAD: 1 << 17, _MMAP_THRESHOLD: 1 << 25}

_keeping = False


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stops glibc from giving large freed blocks back to the kernel, which a CPU would fault in again at every step."""
    global _keeping
    if _keeping or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _KEEPING.items():
        libc.mallopt(*option)
    _keeping = True
    try:
        yield
    finally:
        _keeping = False
        for option in _USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
