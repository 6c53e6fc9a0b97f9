"""Benchmarks that users add."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.datasets import DATASETS, REGISTERED, is_demo

Reader = Callable[[Path], Iterable[Mapping[str, Any]]]

READERS: dict[str, Reader] = {}
_LAYOUTS = ("r2r", "rxr", "reverie", "soon")


def register_benchmark(read: Reader | None = None, *, like: str = "r2r") -> Any:
    """Decorates a function that yields the records of a split's file, so that `benchmark=ITS_NAME` chooses it.

    The records, the success rule and the form of predictions are those of the benchmark `like`.
    """
    if like not in _LAYOUTS:
        raise UserError(f"register_benchmark: like must be one of {', '.join(_LAYOUTS)}, not {like!r}.")
    if read is None:
        return partial(register_benchmark, like=like)
    name = read.__name__
    if name in DATASETS or is_demo(name):
        raise UserError(f"The name '{name}' is kept for a built-in benchmark. Give the plug-in's function another.")
    READERS[name] = read
    REGISTERED[name] = like
    ConfigStore.instance().store(group="benchmark", name=name, node={"name": name})
    return read


def read_registered(name: str, file: Path) -> Iterator[Mapping[str, Any]]:
    """Yields the records that a plug-in reads from a file. Any failure names the plug-in, its line and the file."""
    try:
        records = READERS[name](file)
        if not isinstance(records, Iterable):
            raise UserError(f"The plug-in {name} returned {records!r:.40} for {file}. It must yield or return records.")
        yield from records
    except (UserError, MemoryError):
        raise
    except Exception as error:
        # The first frame is this function's, and the second is the reader's.
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        where = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise UserError(f"The plug-in {name} cannot read {file}: {type(error).__name__}: {error} ({where}).") from error
