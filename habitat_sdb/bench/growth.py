"""How time and memory grow with ten times the episodes, clients or steps, in the demo's houses."""

import shutil
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from habitat_sdb.bench.measuring import Result
from habitat_sdb.bench.processes import workspace
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder, open_data, scene_file

_PER_CLIENT = 16
_UNVALIDATED = "benchmark.validation_splits=[]"


def _records(demo: DataFolder, split: str) -> list[dict[str, Any]]:
    records = read_json(demo.annotations("demo", split), list[dict[str, Any]])
    return [record | {"instructions": record["instructions"][:1]} for record in records]


def _repeated(demo: DataFolder, split: str, count: int, path: Path) -> None:
    """Writes a split's paths over and over, laid out as PREVALENT's are: an instruction and its ids to a record."""
    plain = _records(demo, split)
    ids = {"instr_encodings": [list(range(1000, 1030))]}
    write_json(path, [record | ids | {"path_id": n} for n, record in enumerate(islice(cycle(plain), count))])


def _augmented_episodes(demo: DataFolder, folder: Path, count: int) -> str:
    _repeated(demo, "train", count, folder / "more.json")
    return f"train demo benchmark.augmented=more.json train.iterations=2 {_UNVALIDATED} --out {count}"


def _evaluated_episodes(demo: DataFolder, folder: Path, count: int) -> str:
    _repeated(demo, "val_unseen", count, folder / "more.json")
    return "eval run --split more.json"


def _clients(demo: DataFolder, folder: Path, count: int) -> str:
    """Prepares clients that are copies of one house. Their state goes to disk beyond a budget that ten of them fill."""
    records = _records(demo, "train")
    scans = [f"copy{number}" for number in range(count)]
    original = records[0]["scan"]
    own = [record for record in records if record["scan"] == original]
    graph = next(demo.roots[0].glob(f"connectivity/{original}_*"))
    for scan in scans:
        for source, copy in (
            (graph, folder / "data/connectivity" / graph.name.replace(original, scan)),
            (demo.scene("demo", original), folder / "data" / scene_file("stand_ins", scan)),
        ):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    copies = [record | {"scan": scan} for scan in scans for record in own[:_PER_CLIENT]]
    write_json(folder / "more.json", [record | {"path_id": number} for number, record in enumerate(copies)])
    return (
        f"train demo_pfednavi benchmark=r2r vision=stand_ins_small benchmark.train_split=more.json {_UNVALIDATED} "
        "federated.rounds=2 federated.participation=1 federated.local_epochs=1 "
        f"federated.w_max_steps=2 federated.memory_gb=0.01 --out {count}"
    )


def _iterations(demo: DataFolder, folder: Path, count: int) -> str:
    return f"train demo train.iterations={count} {_UNVALIDATED} --out {count}"


def _rounds(demo: DataFolder, folder: Path, count: int) -> str:
    return f"train demo_pfednavi federated.rounds={count} federated.local_epochs=0.1 {_UNVALIDATED} --out {count}"


# What prepares a command for a given count, and the smaller count.
KINDS: dict[str, tuple[Callable[[DataFolder, Path, int], str], int]] = {
    "augmented_episodes": (_augmented_episodes, 100_000),
    "evaluated_episodes": (_evaluated_episodes, 5_000),
    "clients": (_clients, 20),
    "iterations": (_iterations, 100),
    "rounds": (_rounds, 10),
}


def time_growth(config: Config, kind: str) -> Iterator[tuple[str, Result]]:
    """Yields the cost of a command at two sizes, and the ratios between them."""
    prepare, fewer = KINDS[kind]
    demo = open_data(DataConfig(), "demo")
    costs = []
    with workspace(config) as space:
        # So that neither count pays for generating houses or rendering them.
        for line in ("features demo --out warm.hdf5", f"train demo train.iterations=1 {_UNVALIDATED} --out run"):
            space.run(["habitat_sdb", *line.split()])
        for count in (fewer, 10 * fewer):
            costs.append(space.run(["habitat_sdb", *prepare(demo, space.folder, count).split()]))
            yield from costs[-1].results(f"{kind}_{count}")
    yield f"{kind}_time_growth", Result(costs[1].seconds / costs[0].seconds, "x")
    yield f"{kind}_memory_growth", Result(costs[1].peak_gb / costs[0].peak_gb, "x")
