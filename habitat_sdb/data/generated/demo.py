"""The demo's houses and episodes, made from a seed and stored in the layout of real data."""

import math
import zlib
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
from filelock import FileLock
from scipy.sparse.csgraph import connected_components

from habitat_sdb.common.disk_cache import content_digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import cache_folder, can_write, write_bytes, write_json
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.boxes import BoxFile
from habitat_sdb.data.generated.builder import build_house
from habitat_sdb.data.generated.decor import ROOMS, Decor
from habitat_sdb.data.generated.demo_benchmarks import place_objects, write_other_benchmarks
from habitat_sdb.data.generated.floor_plan import CAMERA_HEIGHT_M
from habitat_sdb.data.generated.phrases import ROOM_NAMES, Speaker
from habitat_sdb.data.generated.tiles import write_scenes
from habitat_sdb.data.houses import House, connectivity_entries

SEEN_HOUSES = 24
UNSEEN_HOUSES = 8
TEST_HOUSES = 2
_GRIDS = ((3, 3), (3, 4), (4, 3), (2, 5), (2, 6))
_VAL_SEEN_PATHS = 8


def demo_folder() -> Path:
    """Returns the demo's data folder. It is written on first use, and again after damage or a change of the code."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = cache_folder() / f"demo-{zlib.crc32(sources):08x}"
    if not _is_whole(root):
        if not can_write(root):
            raise UserError(f"Cannot write the demo's houses to {root}. Set HABITAT_SDB_CACHE to a folder of your own.")
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "lock"):
            if not _is_whole(root):
                write_demo(root)
                write_bytes(root / "checksum", _checksum(root))
    return root


def _is_whole(root: Path) -> bool:
    with suppress(OSError):
        return (root / "checksum").read_bytes() == _checksum(root)
    return False


def _checksum(root: Path) -> bytes:
    files = sorted(path for path in root.glob("*/**/[!.]*") if path.is_file())
    return content_digest(files).encode() if files else b""


def write_demo(root: Path, seed: int = 0) -> None:
    """Writes the demo's graphs, scenes and annotations."""
    splits: dict[str, list[PathRecord]] = {"train": [], "val_seen": [], "val_unseen": [], "test": []}
    boxes: BoxFile = {}
    room_of: dict[str, str] = {}
    for number in range(SEEN_HOUSES + UNSEEN_HOUSES + TEST_HOUSES):
        rng = np.random.default_rng([seed, number])
        house, rooms = make_house(f"demo{number:02d}", rng)
        write_json(root / "connectivity" / f"{house.scan}_connectivity.json", connectivity_entries(house))
        surfaces = build_house(house, rooms, rng, own_looks(rooms, rng))
        records = make_paths(house, rooms, rng, 1000 * number, instructions=3 if number < SEEN_HOUSES else 1)
        objects = place_objects(house, rng)
        keys = [f"{house.scan}_{name}" for name in house.viewpoints]
        boxes.update(zip(keys, objects, strict=True))
        room_of.update(zip(keys, rooms, strict=True))
        write_scenes(root, "demo", house, surfaces, objects)
        if number < SEEN_HOUSES:
            splits["val_seen"] += records[:_VAL_SEEN_PATHS]
            splits["train"] += records[_VAL_SEEN_PATHS:]
        else:
            splits["val_unseen" if number < SEEN_HOUSES + UNSEEN_HOUSES else "test"] += records
    write_other_benchmarks(root, splits, boxes, room_of)
    for record in splits["test"]:
        del record.path[1:]
    for split, records in splits.items():
        write_json(root / "datasets" / "demo" / f"DEMO_{split}.json", records)


def make_house(scan: str, rng: np.random.Generator) -> tuple[House, list[str]]:
    """Returns a grid of rooms and their types. No two are alike, and their viewpoints are more than 3 m apart."""
    columns, rows = _GRIDS[rng.integers(len(_GRIDS))]
    grid_N2 = np.array(list(product(range(columns), range(rows))))
    xs = np.cumsum(rng.uniform(4.2, 5.2, columns))
    ys = np.cumsum(rng.uniform(4.2, 5.2, rows))
    position_N2 = np.stack([xs[grid_N2[:, 0]], ys[grid_N2[:, 1]]], 1)
    position_N3 = np.insert(position_N2, 2, CAMERA_HEIGHT_M, axis=1).round(4)

    joined_NN = np.abs(grid_N2[:, None] - grid_N2).sum(-1) == 1
    for a, b in rng.permutation(np.argwhere(np.triu(joined_NN)))[:2]:
        joined_NN[[a, b], [b, a]] = False
        if connected_components(joined_NN)[0] > 1:
            joined_NN[[a, b], [b, a]] = True
    rooms = rng.permutation(list(ROOM_NAMES))[: len(grid_N2)].tolist()
    return House(scan, [f"{scan}_{index:02d}" for index in range(len(grid_N2))], position_N3, joined_NN), rooms


def own_looks(rooms: list[str], rng: np.random.Generator) -> dict[str, Decor]:
    """Returns a house's decor by type of room. Each house has a favourite floor, laid in three of its rooms."""
    favourite = ROOMS[rng.choice(rooms)].floor
    return ROOMS | {room: ROOMS[room]._replace(floor=favourite) for room in rng.choice(rooms, 3, replace=False)}


def make_paths(
    house: House, rooms: list[str], rng: np.random.Generator, first_id: int, instructions: int
) -> list[PathRecord]:
    """Returns every shortest route of 3 to 5 viewpoints, shuffled, each with that many `instructions`."""
    speaker = Speaker(rooms, rng)
    routes = [house.shortest_route(start, goal) for start, goal in product(range(len(house)), repeat=2)]
    routes = [routes[index] for index in rng.permutation(len(routes)) if 3 <= len(routes[index]) <= 5]
    return [
        PathRecord(
            path_id=first_id + number,
            scan=house.scan,
            path=[house.viewpoints[index] for index in route],
            heading=round(rng.uniform(0, math.tau), 3),
            instructions=[speaker.describe([rooms[index] for index in route[1:]]) for _ in range(instructions)],
        )
        for number, route in enumerate(routes)
    ]
