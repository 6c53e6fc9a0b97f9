"""What a command costs from end to end, in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import psutil

from habitat_sdb.bench.measuring import Result
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config

_POLL_S = 0.02


class Cost(NamedTuple):
    """The time and peak memory of one command."""

    seconds: float
    peak_gb: float  # resident, with any child processes

    def results(self, name: str) -> Iterator[tuple[str, Result]]:
        """Yields the two figures under this name."""
        yield name, Result(self.seconds, "s")
        yield f"{name}_memory", Result(self.peak_gb, "GB")


class Workspace(NamedTuple):
    """An empty folder with a cache of its own. Its data/ comes after the user's data folders."""

    folder: Path
    roots: Sequence[str]

    def run(self, words: Sequence[str], until: str | None = None) -> Cost:
        """Runs `python -m` with these words and returns the cost. With `until`, it ends once that file exists."""
        roots = os.pathsep.join([*self.roots, str(self.folder / "data")])
        environment = os.environ | {"HABITAT_SDB_DATA": roots, "HABITAT_SDB_CACHE": str(self.folder / "cache")}
        start = time.perf_counter()
        peak = 0
        with TemporaryFile("w+") as log:
            command = [sys.executable, "-m", *words]
            with psutil.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log) as process:
                while process.poll() is None and not (until and (self.folder / until).exists()):
                    with suppress(psutil.NoSuchProcess):
                        peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(True)]))
                    with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                        process.wait(_POLL_S)
                seconds = time.perf_counter() - start
                failed = process.returncode
                if failed is None:
                    process.kill()
            if failed:
                log.seek(0)
                raise UserError(f"`{' '.join(words)}` failed: {['it was killed', *log.read().splitlines()][-1]}")
        return Cost(seconds, peak / 2**30)


@contextmanager
def workspace(config: Config) -> Iterator[Workspace]:
    """Yields a workspace that is deleted after the block."""
    with TemporaryDirectory(prefix="habitat-sdb-bench-") as folder:
        yield Workspace(Path(folder), config.data.roots)
