"""Running trials side by side, dealt out over the GPUs."""

import os
import subprocess
import time
from collections.abc import Sequence

import torch

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError

_POLL_S = 0.2


def run_side_by_side(commands: Sequence[list[str]], jobs: int) -> None:
    """A failure lets the trials under way finish, and starts no more."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(jobs)))).split(",")[
        : torch.cuda.device_count()
    ]
    waiting = list(commands)
    running = dict[int, subprocess.Popen]()
    failed = False
    with preemption.deferred():
        while running or (waiting and not failed and not preemption.requested()):
            for slot in range(jobs):
                if slot in running and (status := running[slot].poll()) is not None:
                    failed |= status != 0
                    del running[slot]
                elif slot in running and preemption.requested():
                    running[slot].terminate()
                elif slot not in running and waiting and not failed and not preemption.requested():
                    own = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))}
                    own |= {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                    running[slot] = subprocess.Popen(waiting.pop(0), env=os.environ | own)
            time.sleep(_POLL_S)
        if preemption.requested():
            raise preemption.Preempted
    if failed:
        raise UserError("A trial failed, as it says above. Mend that and run the study again to resume.")
