"""Running a study's trials in parallel processes, spread over the GPUs."""

import os
import subprocess
import time
from collections.abc import Sequence

import torch

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError

_POLL_S = 0.2


def run_in_parallel(commands: Sequence[list[str]], jobs: int) -> None:
    """Runs the commands, `jobs` at a time. After a failure it lets those under way finish, and starts no more."""
    waiting = list(commands)
    running: dict[int, subprocess.Popen] = {}
    failed = False
    with preemption.deferred():
        while running or waiting:
            for slot, process in list(running.items()):
                if process.poll() is not None:
                    failed |= process.returncode != 0
                    del running[slot]
                elif preemption.requested():
                    process.terminate()
            if failed or preemption.requested():
                waiting.clear()
            for slot in range(jobs):
                if waiting and slot not in running:
                    running[slot] = subprocess.Popen(waiting.pop(0), env=_slot_environment(slot, jobs))
            time.sleep(_POLL_S)
        if preemption.requested():
            raise preemption.Preempted
    if failed:
        raise UserError("A trial failed, as it says above. Mend that and run the study again to resume.")


def _slot_environment(slot: int, jobs: int) -> dict[str, str]:
    """Returns the environment that gives one of `jobs` processes its GPU and its share of the CPU's threads."""
    environment = dict(os.environ)
    environment["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // jobs, 1))
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: len(gpus)]
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
    return environment
