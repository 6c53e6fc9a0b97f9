"""Splitting wall time into named parts for the training log."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Charges each moment to the innermost open section, so nested sections never count twice."""

    def __init__(self, *always_listed: str) -> None:
        self._always_listed = always_listed
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Charges the time within the block to `name`."""
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def take(self) -> dict[str, float]:
        """Returns the seconds in each part since the last call."""
        seconds = dict.fromkeys(self._always_listed, 0.0) | self._seconds
        self._seconds.clear()
        return seconds

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._open:
            self._seconds[self._open[-1]] += now - self._since
        self._since = now


# One for the process: rendering happens deep inside Habitat's environments, out of a trainer's reach.
stopwatch = Stopwatch("render", "encode", "policy", "world")
