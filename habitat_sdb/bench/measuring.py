"""How every benchmark is timed."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from habitat_sdb.common.tensors import synchronize


class Result(NamedTuple):
    """One measured figure."""

    value: float
    unit: str


def rate(work: Callable[[], float], device: torch.device) -> float:
    """Returns how much `work` does in a second. It must return how much it did."""
    synchronize(device)
    start = time.perf_counter()
    amount = work()
    synchronize(device)
    return amount / (time.perf_counter() - start)


def median_rate(work: Callable[[int], float], device: torch.device, seconds: float = 6.0, rounds: int = 3) -> float:
    """Returns the median rate of `work(i)`, which does round i and returns how much it did. Round 0 only warms up."""
    work(0)
    rates: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(rates) < rounds or time.perf_counter() < deadline:
        rates.append(rate(partial(work, len(rates) + 1), device))
    return statistics.median(rates)
