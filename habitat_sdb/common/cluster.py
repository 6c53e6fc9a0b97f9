"""Finding the other processes of a job, and ending all of them when one fails."""

import ipaddress
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import ifcfg
import torch.distributed as dist

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.preemption import Preempted

_FAILURE = "failure"
_POLL_S = 0.2
# How long a failed rank stays, so that the others hear why before they find it gone.
_LINGER_S = 1.5


def adopt_slurm() -> None:
    """Gives a task of srun the variables that torchrun would have set."""
    env = os.environ
    if "WORLD_SIZE" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    env.update(WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"])
    # Rank 0 runs on the step's first node, which for gpu[03-05,09],cpu1 is gpu03.
    env.setdefault("MASTER_ADDR", re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0])
    env.setdefault("MASTER_PORT", str(20000 + (int(env["SLURM_JOB_ID"]) + 101 * int(env["SLURM_STEP_ID"])) % 10000))
    # gloo offers the address that the node's own name has, which no other node can reach if it is a loopback one.
    if int(env["SLURM_STEP_NUM_NODES"]) > 1 and _hostname_is_loopback():
        interface = ifcfg.default_interface()
        if interface:
            env.setdefault("GLOO_SOCKET_IFNAME", interface["device"])


def _hostname_is_loopback() -> bool:
    return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback


def choose_backend(store: dist.Store, rank: int, world_size: int, gpu: str | None) -> str:
    """Returns NCCL if every rank has a GPU of its own, as NCCL demands, and else gloo. `gpu` is this rank's UUID."""
    store.set(f"gpu{rank}", gpu or "")
    gpus = {store.get(f"gpu{other}") for other in range(world_size)} - {b""}
    return "cpu:gloo,cuda:nccl" if len(gpus) == world_size else "gloo"


@contextmanager
def failing_together(store: dist.Store, rank: int) -> Iterator[None]:
    """Ends every rank's process if one raises an error in the block, even a rank that waits in a collective.

    A thread polls `store`, so it must be a connection that nothing else uses.
    """
    finished = threading.Event()
    watcher = threading.Thread(target=_watch_for_failure, args=(store, rank, finished), daemon=True)
    watcher.start()
    try:
        yield
    except Preempted:
        # All ranks stop together, and have saved.
        dist.destroy_process_group()
        raise
    except Exception as error:
        finished.set()
        expected = isinstance(error, UserError | OSError)
        message = f"error: rank {rank}: {error if expected else repr(error)}"
        with suppress(dist.DistError):
            store.set(_FAILURE, message)
        if not expected:
            traceback.print_exc()
        _exit(message, _LINGER_S)
    finally:
        finished.set()
        watcher.join()


def _watch_for_failure(store: dist.Store, rank: int, finished: threading.Event) -> None:
    try:
        while not finished.wait(_POLL_S):
            if store.check([_FAILURE]) and not finished.is_set():
                _exit(store.get(_FAILURE).decode())
    except dist.DistError:
        # Rank 0 holds the store, and may just have been the first to finish.
        if not finished.wait(_LINGER_S):
            _exit(f"error: rank {rank}: rank 0 has gone.")


def _exit(message: str, after_s: float = 0) -> NoReturn:
    """Prints the message and exits without Python's clean-up, in which NCCL would wait for the other ranks."""
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    time.sleep(after_s)
    os._exit(1)
