"""Writes the smaller R2R and REVERIE of docs/results.md: 15 houses, in which a CPU can train a model until it overfits.

    python examples/few_houses.py data data_15

Give the new folder before the whole one, as in `--data data_15 --data data`. val_unseen stays whole.

Every fifth training path of R2R moves to val_seen, because a house has too few episodes there to score a personal
model. So score no model on this val_seen that was trained on the whole of R2R.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import DataFolder

HOUSES = 15
HELD_OUT_EVERY = 5


def few_houses(train: list[dict], val_seen: list[dict], skip: int, holds_out: bool) -> dict[str, list[dict]]:
    """Returns both splits in the houses with the most training paths, after the first `skip` of those."""
    sizes = Counter(record["scan"] for record in train)
    kept = sorted(sizes, key=lambda scan: (-sizes[scan], scan))[skip : skip + HOUSES]
    if len(kept) < HOUSES:
        raise UserError(f"The data has {len(sizes)} training houses, so --skip {skip} does not leave {HOUSES}.")
    splits = {"train": [], "val_seen": [record for record in val_seen if record["scan"] in kept]}
    for scan in kept:
        records = [record for record in train if record["scan"] == scan]
        held_out = sorted({tuple(record["path"]) for record in records})[::HELD_OUT_EVERY] if holds_out else []
        for record in records:
            splits["val_seen" if tuple(record["path"]) in held_out else "train"].append(record)
    return splits


def read_fewer(data: DataFolder, benchmark: str, skip: int) -> dict[str, list[dict]]:
    train, val_seen = (read_json(data.annotations(benchmark, split), list) for split in ("train", "val_seen"))
    return few_houses(train, val_seen, skip, holds_out=benchmark == "r2r")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the data folder with the whole benchmarks")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--skip", type=int, default=0, help="passes over this many of the largest houses first")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder.")
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Name a new folder.")
    if arguments.skip < 0:
        parser.error("--skip cannot be negative.")
    try:
        data = DataFolder(DataConfig(roots=[str(arguments.data)]))
        benchmarks = {benchmark: read_fewer(data, benchmark, arguments.skip) for benchmark in ("r2r", "reverie")}
    except UserError as error:
        parser.error(str(error))
    for benchmark, splits in benchmarks.items():
        folder = arguments.out / "datasets" / benchmark
        folder.mkdir(parents=True)
        for split, records in splits.items():
            file = folder / f"{benchmark.upper()}_{split}.json"
            file.write_text(json.dumps(records), "utf-8")
            print(f"{file}: {sum(len(record['instructions']) for record in records):,} episodes")


if __name__ == "__main__":
    main()
