"""Keeps loaded scenes within a memory budget, and loads the next ones in the background."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

import psutil
import torch


class Sized(Protocol):
    @property
    def bytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


def default_budget(device: torch.device) -> float:
    """Returns a third of the free memory, which leaves the rest to the encoder and the policy."""
    return (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available) / 3


class SceneLru(Generic[T]):
    """Evicts the least recently used scenes. A size is known only on loading, so room is made for the largest yet."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.evicting = False
        self._scenes: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self._largest = 0
        self._loader = ThreadPoolExecutor(1, "habitat-sdb-loader")

    @property
    def capacity(self) -> int:
        """Returns how many scenes can surely be held at once."""
        return max(int(self.budget // self._largest), 1) if self._largest else 1

    @property
    def bytes(self) -> int:
        return sum(map(self._size, self._scenes.values()))

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        if key not in self._scenes or self._scenes[key].cancel():
            self._scenes.pop(key, None)
            self._make_room(spared={})
            loaded = Future[T]()
            loaded.set_result(load())
            self._scenes[key] = loaded
        self._scenes.move_to_end(key)
        value = self._scenes[key].result()
        self._largest = max(self._largest, value.bytes)
        return value

    def prefetch(self, loads: Mapping[Hashable, Callable[[], T]]) -> None:
        """Starts loading as many of these, in order, as fit together."""
        wanted = dict(list(loads.items())[: self.capacity])
        for key, load in wanted.items():
            if key not in self._scenes and self._make_room(spared=wanted):
                self._scenes[key] = self._loader.submit(load)

    def drop(self, key: Hashable) -> None:
        future = self._scenes.pop(key, None)
        if future and not future.cancel():
            future.exception()  # a load under way holds memory until it ends

    def _size(self, future: Future[T]) -> int:
        return future.result().bytes if future.done() and not future.exception() else self._largest

    def _make_room(self, spared: Mapping[Hashable, object]) -> bool:
        for key in [key for key in self._scenes if key not in spared]:
            if self.bytes + self._largest <= self.budget:
                break
            self.evicting = True
            self.drop(key)
        return self.bytes + self._largest <= self.budget
