"""Using only as many threads as there are free cores.

PyTorch's threads spin while they wait for each other. If one of them shares a core with another program, every
operation waits for that thread's turn, and two threads run at a third of the speed of one.
"""

import os
import sys
import time
from typing import NamedTuple

import psutil
import torch

from habitat_sdb.common import process

_WINDOW_S = 0.5


class _Reading(NamedTuple):
    wall_s: float
    others_s: float  # the processor time that other processes have had on our cores


class ThreadGovernor:
    """Keeps PyTorch's number of threads at the number of cores that other programs leave free."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._cores = os.sched_getaffinity(0)
        self._last = self._read()
        self._has_said = False

    def adjust(self) -> None:
        """Sets the number of threads, at most twice a second. Call it between pieces of work."""
        if time.monotonic() - self._last.wall_s < _WINDOW_S:
            return
        now = self._read()
        taken = (now.others_s - self._last.others_s) / (now.wall_s - self._last.wall_s)
        self._last = now
        threads = min(max(round(len(self._cores) - taken), 1), self._most)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
            if not self._has_said:
                self._has_said = True
                print("Other programs are busy, so fewer threads run. OMP_NUM_THREADS fixes them.", file=sys.stderr)

    def _read(self) -> _Reading:
        times = [core for number, core in enumerate(psutil.cpu_times(percpu=True)) if number in self._cores]
        busy_s = sum(core.user + core.nice + core.system for core in times)
        return _Reading(time.monotonic(), busy_s - time.process_time())


_governor: ThreadGovernor | None = None


def follow_free_cores(device: torch.device) -> None:
    """Does nothing unless the work is on a CPU, the process is ours, and its user has not fixed the threads."""
    global _governor
    if process.governs_threads and device.type == "cpu":
        _governor = _governor or ThreadGovernor()
        _governor.adjust()
