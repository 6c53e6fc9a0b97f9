"""R2R as Habitat and VLN-CE ship it: positions on the floor, Y-up, which are put back on the graph.

Shapes: P points of a path, N viewpoints, K viewpoints near a point.
"""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House

_CAMERA_HEIGHT_M = 1.5
# The camera's height above the floor varies, so a difference in height counts for less.
_HEIGHT_WEIGHT = 0.3
_FARTHEST_M = 2.0
# Each point was made from a viewpoint that is joined to the one before. Any other reading costs this much.
_BROKEN_STEP_M = 2.0

Point = Annotated[list[float], msgspec.Meta(min_length=3, max_length=3)]


class _Instruction(msgspec.Struct):
    instruction_text: str


class _Episode(msgspec.Struct):
    trajectory_id: int | str
    scene_id: str
    start_position: Point
    start_rotation: tuple[float, float, float, float]
    instruction: _Instruction
    reference_path: list[Point] | None = None


class _File(msgspec.Struct):
    episodes: list[_Episode]


def read_habitat_r2r(file: Path, data: DataFolder) -> list[PathRecord]:
    """Returns a record for each of the file's paths, with its instructions in the file's order."""
    records: dict[int | str, PathRecord] = {}
    for episode in read_json(file, _File).episodes:
        path_id = episode.trajectory_id
        if path_id not in records:
            house = data.house(Path(episode.scene_id).name.partition(".")[0])
            path = _nearest_walk(house, np.array(episode.reference_path or [episode.start_position]))
            if not path:
                raise UserError(f"{file}: path {path_id} strays from every walk in the graph of {house.scan}.")
            heading = -2 * math.atan2(episode.start_rotation[1], episode.start_rotation[3]) % math.tau
            names = [house.viewpoints[index] for index in path]
            records[path_id] = PathRecord(path_id=path_id, scan=house.scan, path=names, heading=heading)
        records[path_id].instructions.append(episode.instruction.instruction_text)
    return list(records.values())


def _nearest_walk(house: House, point_P3: np.ndarray) -> list[int]:
    """Returns the connected walk that lies nearest to the points, by Viterbi's algorithm. It is empty if none does."""
    x, y, z = point_P3.T
    offset_PN3 = np.stack([x, -z, y + _CAMERA_HEIGHT_M], 1)[:, None] - house.position_N3
    gap_PN = np.linalg.norm(offset_PN3 * (1, 1, _HEIGHT_WEIGHT), axis=2)
    near = [np.flatnonzero(gap_N < _FARTHEST_M) for gap_N in gap_PN]
    if not all(map(len, near)):
        return []
    cost_K = gap_PN[0, near[0]]
    best_before = []
    for gap_N, before_K, here_K in zip(gap_PN[1:], near[:-1], near[1:], strict=True):
        pairs = np.ix_(before_K, here_K)
        step_KK = np.where(house.joined_NN[pairs], 0, _BROKEN_STEP_M + house.distance_NN[pairs])
        total_KK = cost_K[:, None] + step_KK
        best_before.append(total_KK.argmin(0))
        cost_K = total_KK.min(0) + gap_N[here_K]
    if not np.isfinite(cost_K.min()):
        return []
    choices = [int(cost_K.argmin())]
    for choice_K in reversed(best_before):
        choices.insert(0, int(choice_K[choices[0]]))
    viewpoints = [int(near_K[choice]) for near_K, choice in zip(near, choices, strict=True)]
    walk = viewpoints[:1]
    for viewpoint in viewpoints[1:]:
        joined = house.joined_NN[walk[-1], viewpoint]
        walk += [viewpoint] if joined else house.shortest_route(walk[-1], viewpoint)[1:]
    return walk
