"""Settings for a process that is ours alone."""

import atexit
import gc
import os
import sys
from contextlib import ExitStack

from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.common.files import cache_folder, can_write

_FULL_COLLECTIONS_RARER_BY = 100

governs_threads = False
_until_exit = ExitStack()


def tune_process() -> None:
    """Tunes the allocator, the garbage collector and PyTorch's cache folder.

    Call it before importing PyTorch, which fixes that folder on import.
    """
    global governs_threads
    governs_threads = sys.platform == "linux" and {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}.isdisjoint(os.environ)
    _collect_seldom()
    _until_exit.enter_context(keeping_freed_memory())
    # PyTorch's default is under /tmp, which a cluster empties after each job. It fails on a folder it cannot write.
    compiled = cache_folder() / "inductor"
    if can_write(compiled):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled.absolute()))


def _collect_seldom() -> None:
    """Makes full garbage collections rarer.

    Importing PyTorch and reading a large split make millions of objects that all stay alive. Young cycles, such as a
    step's, are still collected as often as before.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * _FULL_COLLECTIONS_RARER_BY)
    atexit.register(gc.freeze)
