"""Episodes for a house that nobody has annotated: sampled paths, and any instructions that the user typed."""

import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.angles import direction_of
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.generated.stand_ins import room_types
from habitat_sdb.data.houses import House
from habitat_sdb.scans.edits import TypedInstruction
from habitat_sdb.scans.templates import describe_path

TRAINING_PATHS = 800
_HELD_OUT_PATHS = 200
# About one route in this many is held out.
_HOLD_OUT_EVERY = 5
# These are about R2R's. A house with too few such routes uses all that it has.
_LENGTH_M = (5, 20)
_MAX_HOPS = 6
_ENOUGH_ROUTES = 20
_MAX_USES_OF_A_ROUTE = 10
_SPOKEN = {
    "familyroom": "family room",
    "laundryroom": "laundry room",
    "meetingroom": "meeting room",
    "outdoor": "yard",
    "rec": "game room",
    "stairs": "staircase",
    "toilet": "bathroom",
    "tv": "tv room",
    "utilityroom": "utility room",
    "workout": "gym",
}

Ends = frozenset[str]  # a route's first and last viewpoints, whichever way it is walked


class HouseEpisodes(NamedTuple):
    """No route is in both, in either direction."""

    train: list[PathRecord]
    held_out: list[PathRecord]


def ends_of(path: Sequence[str]) -> Ends:
    return frozenset((path[0], path[-1]))


def is_held_out(ends: Ends) -> bool:
    """Depends on the two names alone, so that no edit moves a route that an agent has trained on into validation."""
    return sum(int(name) if name.isdecimal() else zlib.crc32(name.encode()) for name in ends) % _HOLD_OUT_EVERY == 1


def sample_episodes(
    house: House, rooms: Mapping[str, str], seed: int, count: int = TRAINING_PATHS, avoid: Collection[Ends] = ()
) -> HouseEpisodes:
    """Returns shortest routes with instructions from templates. A route may recur, from another heading."""
    rng = np.random.default_rng(seed)
    distance_NN = house.distance_NN
    usual_NN = (distance_NN >= _LENGTH_M[0]) & (distance_NN <= _LENGTH_M[1])
    wanted = math.ceil(count * _HOLD_OUT_EVERY / (_HOLD_OUT_EVERY - 1))
    for wanted_NN in (usual_NN, np.isfinite(distance_NN)):
        train: list[list[int]] = []
        held_out: list[list[int]] = []
        for route in islice(_routes(house, wanted_NN, avoid, rng), max(wanted, _ENOUGH_ROUTES)):
            (held_out if is_held_out(ends_of([house.viewpoints[index] for index in route])) else train).append(route)
        if held_out and len(train) + len(held_out) >= _ENOUGH_ROUTES:
            break

    def records(split: str, own: list[list[int]], most: int) -> list[PathRecord]:
        both_ways = [*own, *(route[::-1] for route in own)]
        made = []
        for number, route in enumerate(islice(cycle(both_ways), min(most, _MAX_USES_OF_A_ROUTE * len(own)))):
            heading = round(rng.uniform(0, math.tau), 3)
            text = describe_path(house, route, heading, rooms, rng)
            made.append(_record(house, f"{split}{number}", route, heading, text, "template"))
        return made

    return HouseEpisodes(records("train", train, count), records("val", held_out, _HELD_OUT_PATHS))


def labelled_rooms(data: DataFolder, scan: str) -> dict[str, str]:
    """Returns what people call the room of each viewpoint of a Matterport3D house, or nothing without the labels."""
    try:
        types = room_types(data).get(scan, {})
    except UserError:
        return {}
    return {name: _SPOKEN.get(room, room) for name, room in types.items() if room != "other room"}


def typed_episodes(house: House, instructions: Sequence[TypedInstruction], file: Path) -> HouseEpisodes:
    """Returns each instruction on the shortest route from its start to its goal."""
    episodes = HouseEpisodes([], [])
    for number, typed in enumerate(instructions, 1):
        for name in filter(None, (typed.start, typed.goal, typed.facing)):
            if name not in house.index:
                raise UserError(f"{file}: instruction {number} names {name}, which is not a connected viewpoint.")
        if typed.start in (typed.goal, typed.facing):
            raise UserError(f"{file}: instruction {number} must lead to, and face, another viewpoint than its start.")
        route = house.shortest_route(house.index[typed.start], house.index[typed.goal])
        faced = house.index[typed.facing] if typed.facing else route[1]
        heading = float(direction_of(house.position_N3[faced] - house.position_N3[route[0]])[0] % math.tau)
        own = episodes.held_out if is_held_out(ends_of([typed.start, typed.goal])) else episodes.train
        own.append(_record(house, f"typed{number}", route, round(heading, 3), typed.text, None))
    return episodes


def _routes(
    house: House, wanted_NN: np.ndarray, avoid: Collection[Ends], rng: np.random.Generator
) -> Iterator[list[int]]:
    for pair in rng.permutation(np.argwhere(np.triu(wanted_NN, 1))):
        route = house.shortest_route(*rng.permutation(pair).tolist())
        if len(route) <= _MAX_HOPS + 1 and ends_of([house.viewpoints[index] for index in pair]) not in avoid:
            yield route


def _record(
    house: House, name: str, route: Sequence[int], heading: float, text: str, generated: str | None
) -> PathRecord:
    return PathRecord(
        path_id=f"{house.scan}_{name}",
        scan=house.scan,
        path=[house.viewpoints[index] for index in route],
        heading=heading,
        instructions=[text],
        generated=generated,
    )
