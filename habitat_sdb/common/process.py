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
    """Call it before importing PyTorch, which fixes its cache folder on import."""
    global governs_threads
    governs_threads = sys.platform == "linux" and {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}.isdisjoint(os.environ)
    _collect_seldom()
    _until_exit.enter_context(keeping_freed_memory())
    # PyTorch's default is under /tmp, which a cluster empties after each job. It fails on a folder it cannot write.
    if can_write(compiled := cache_folder() / "inductor"):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled.absolute()))


def _collect_seldom() -> None:
    """Importing PyTorch and reading a large split make millions of objects that all stay alive.

    Young cycles, such as a step's, are still collected as often as before.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * _FULL_COLLECTIONS_RARER_BY)
    atexit.register(gc.freeze)
