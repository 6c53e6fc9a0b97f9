"""The processes of one data-parallel job. With only one, every function here does the obvious thing at no cost."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from habitat_sdb.common import cluster
from habitat_sdb.common.errors import UserError

T = TypeVar("T")

_TIMEOUT = timedelta(hours=2)
_alone = False


@contextmanager
def process_group() -> Iterator[None]:
    """Joins the job that torchrun or srun started, if there is one. Only the first rank prints results."""
    cluster.adopt_slurm()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    gpu = None
    if torch.cuda.is_available():
        torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        gpu = str(torch.cuda.get_device_properties(index).uuid)
    store, own, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    # torchrun keeps its store when it restarts a job.
    store = dist.PrefixStore(f"habitat_sdb{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    with cluster.failing_together(store.clone(), own):
        backend = cluster.backend(store, own, size, gpu)
        dist.init_process_group(backend, timeout=_TIMEOUT, world_size=size, rank=own, store=store)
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
    return dist.get_world_size() if dist.is_initialized() and not _alone else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def quiet() -> bool | None:
    """For tqdm's `disable`."""
    return None if is_main() else True


def shard(items: Sequence[T]) -> Sequence[T]:
    """This rank's run of the items."""
    return items[len(items) * rank() // world_size() : len(items) * (rank() + 1) // world_size()]


def all_reduce(value: Tensor) -> Tensor:
    """The sum over ranks, without gradient."""
    value = value.detach()
    if world_size() > 1:
        dist.all_reduce(value := value.clone())
    return value


def mean(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """This rank's term of the mean over all ranks' values, or over `counted` of them."""
    return values.sum() / all_reduce(torch.tensor(values.numel()) if counted is None else counted).clamp_min(1)


def any_rank(flag: bool) -> bool:
    return bool(all_reduce(torch.tensor(int(flag)))) if world_size() > 1 else flag


def all_gather_object(value: T) -> list[T]:
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(source: int, value: T) -> T:
    held = [value]
    if world_size() > 1:
        dist.broadcast_object_list(held, source)
    return held[0]


def on_main(work: Callable[[], T]) -> T:
    """Only the first rank does the work. All get its result, or its error."""
    if world_size() == 1:
        return work()
    outcome: Any = None
    if is_main():
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
    if isinstance(outcome := broadcast(0, outcome), Exception):
        raise outcome
    return outcome


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor.detach(), 0)


def all_gather(rows_BH: Tensor) -> tuple[Tensor, int]:
    """All ranks' rows, with gradient, and where this rank's begin."""
    if world_size() == 1:
        return rows_BH, 0
    from torch.distributed.nn import functional as with_gradient

    sizes = all_gather_object(len(rows_BH))
    first = sum(sizes[: rank()])
    return with_gradient.all_reduce(
        torch.nn.functional.pad(rows_BH, (0, 0, first, sum(sizes) - first - len(rows_BH)))
    ), first


def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """A weight that no rank used keeps no gradient, so that the optimiser skips it as it would on one."""
    if world_size() == 1:
        return
    used = all_reduce(torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)).tolist()
    parameters = [p for p, users in zip(parameters, used, strict=True) if users]
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    dist.all_reduce(flat)
    for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = gradient.view_as(parameter)
