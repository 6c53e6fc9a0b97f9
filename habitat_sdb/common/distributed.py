"""Collectives over the ranks of a data-parallel job. In a single process they communicate nothing."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from habitat_sdb.common import cluster
from habitat_sdb.common.errors import UserError

T = TypeVar("T")

_TIMEOUT = timedelta(hours=2)
_alone = False
_group_numbers = itertools.count()


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """Returns the job's store, this rank and the world size. The store outlives each process group that uses it."""
    return next(dist.rendezvous("env://", timeout=_TIMEOUT))


@contextmanager
def process_group() -> Iterator[None]:
    """Joins the job that torchrun or srun started, if there is one. Only the first rank prints results."""
    cluster.adopt_slurm()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    gpu = None
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        gpu = str(torch.cuda.get_device_properties(index).uuid)
    store, own_rank, size = _rendezvous()
    # The store still holds the keys of earlier groups, and of this job's earlier attempts if torchrun restarted it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"habitat_sdb/{attempt}/{next(_group_numbers)}", store)
    with cluster.failing_together(store.clone(), own_rank):
        backend = cluster.choose_backend(store, own_rank, size, gpu)
        dist.init_process_group(backend, timeout=_TIMEOUT, world_size=size, rank=own_rank, store=store)
        with open(os.devnull, "w") as nowhere, redirect_stdout(sys.stdout if is_main() else nowhere):
            yield
        # No rank leaves while another could still fail.
        any_rank(False)
    dist.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """Within the block, this process works as if it were the only one."""
    global _alone
    before = _alone
    _alone = True
    try:
        yield
    finally:
        _alone = before


def world_size() -> int:
    """Returns the number of ranks in the job."""
    return dist.get_world_size() if dist.is_initialized() and not _alone else 1


def rank() -> int:
    """Returns this process's rank, counted from 0."""
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    """Returns whether this is rank 0, which prints and writes the results."""
    return rank() == 0


def quiet() -> bool | None:
    """Returns the value for tqdm's `disable` that shows a bar only on rank 0, and only on a terminal."""
    return None if is_main() else True


def shard(items: Sequence[T]) -> Sequence[T]:
    """Returns this rank's contiguous share of the items."""
    start = len(items) * rank() // world_size()
    stop = len(items) * (rank() + 1) // world_size()
    return items[start:stop]


def all_reduce(value: Tensor) -> Tensor:
    """Returns the sum of a tensor over all ranks, without gradient."""
    value = value.detach()
    if world_size() > 1:
        value = value.clone()
        dist.all_reduce(value)
    return value


def mean(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Returns this rank's term of the mean over all ranks. `counted` is how many of its values count, if not all."""
    if counted is None:
        counted = torch.tensor(values.numel())
    return values.sum() / all_reduce(counted).clamp_min(1)


def any_rank(flag: bool) -> bool:
    """Returns whether the flag is set on any rank."""
    return bool(all_reduce(torch.tensor(int(flag)))) if world_size() > 1 else flag


def all_gather_object(value: T) -> list[T]:
    """Returns every rank's value, in the order of the ranks."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(source: int, value: T) -> T:
    """Returns the value that rank `source` gave, on every rank."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, source)
    return values[0]


def on_main(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 alone. Every rank returns its result or raises its error."""
    if world_size() == 1:
        return work()
    outcome: Any = None
    if is_main():
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
    outcome = broadcast(0, outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrites these tensors on every rank with rank 0's values."""
    if world_size() == 1:
        return
    for tensor in tensors:
        dist.broadcast(tensor.detach(), 0)


def all_gather(rows_BH: Tensor) -> tuple[Tensor, int]:
    """Returns all ranks' rows, with gradient, and the index at which this rank's rows begin."""
    if world_size() == 1:
        return rows_BH, 0
    from torch.distributed.nn import functional as with_gradient

    sizes = all_gather_object(len(rows_BH))
    rows_before = sum(sizes[: rank()])
    rows_after = sum(sizes[rank() + 1 :])
    # Ranks may hold different numbers of rows, so each pads its own with zeros and the sum joins them.
    padded_NH = torch.nn.functional.pad(rows_BH, (0, 0, rows_before, rows_after))
    return with_gradient.all_reduce(padded_NH), rows_before


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """Replaces each parameter's gradient by its sum over all ranks.

    A parameter that no rank used keeps no gradient, so that the optimiser skips it as it would in a single process.
    """
    if world_size() == 1:
        return
    used = all_reduce(torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)).tolist()
    parameters = [p for p, users in zip(parameters, used, strict=True) if users]
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    dist.all_reduce(flat)
    for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = gradient.view_as(parameter)
