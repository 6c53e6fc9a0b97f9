"""R2R as Habitat and VLN-CE ship it: positions on the floor, Y-up, which are put back on the graph."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.folder import DataFolder

_CAMERA_HEIGHT_M = 1.5
_HEIGHT_WEIGHT = 0.3
_FARTHEST_M = 2.0

Point = Annotated[list[float], msgspec.Meta(min_length=3, max_length=3)]


class _Instruction(msgspec.Struct):
    instruction_text: str


class _Episode(msgspec.Struct):
    trajectory_id: int | str
    scene_id: str
    start_position: Point
    start_rotation: tuple[float, float, float, float]
    instruction: _Instruction
    reference_path: list[Point] = []


class _File(msgspec.Struct):
    episodes: list[_Episode]


def read_habitat_r2r(file: Path, data: DataFolder) -> list[PathRecord]:
    records: dict[int | str, PathRecord] = {}
    for episode in read_json(file, _File).episodes:
        if (path_id := episode.trajectory_id) not in records:
            house = data.house(Path(episode.scene_id).stem)
            x, y, z = np.array(episode.reference_path or [episode.start_position]).T
            offset_PN3 = np.stack([x, -z, y + _CAMERA_HEIGHT_M], 1)[:, None] - house.position_N3
            gap_PN = np.linalg.norm(offset_PN3 * (1, 1, _HEIGHT_WEIGHT), axis=2)
            if not gap_PN.min(1).max() < _FARTHEST_M:
                raise UserError(f"{file}: path {path_id} strays from every viewpoint of {house.scan}.")
            path = [int(gap_PN[0].argmin())]
            for viewpoint in gap_PN[1:].argmin(1).tolist():
                adjacent = house.joined_NN[path[-1], viewpoint]
                path += [viewpoint] if adjacent else house.shortest_route(path[-1], viewpoint)[1:]
            heading = -2 * math.atan2(episode.start_rotation[1], episode.start_rotation[3]) % math.tau
            names = [house.viewpoints[index] for index in path]
            records[path_id] = PathRecord(path_id=path_id, scan=house.scan, path=names, heading=heading)
        records[path_id].instructions.append(episode.instruction.instruction_text)
    return list(records.values())
