"""Conversions between Matterport3D's Z-up frame and Habitat's Y-up frame. Both are in metres."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import quaternion

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.angles import direction_of
from habitat_sdb.data.houses import House

Point = Sequence[float] | np.ndarray
# A point this close to a viewpoint counts as that viewpoint, which allows for rounded coordinates.
_TOLERANCE_M = 0.05


def to_habitat(position_mp3d: np.ndarray) -> list[float]:
    """Returns a Z-up position in Habitat's frame."""
    east, north, up = position_mp3d.tolist()
    return [east, up, -north]


def from_habitat(position_habitat: Point) -> np.ndarray:
    """Returns Habitat's positions or directions, shaped (..., 3), in the Z-up frame."""
    return np.asarray(position_habitat, np.float64)[..., [0, 2, 1]] * (1, -1, 1)


def heading_rotation(heading: float) -> list[float]:
    """Returns Habitat's x, y, z, w quaternion for a heading, which is a turn of minus the heading about +y."""
    return [0.0, -math.sin(heading / 2), 0.0, math.cos(heading / 2)]


def as_quaternion(rotation: Any) -> quaternion.quaternion:
    """Habitat gives a rotation either as a quaternion or as its x, y, z and w."""
    if isinstance(rotation, quaternion.quaternion):
        return rotation
    x, y, z, w = rotation
    return quaternion.quaternion(w, x, y, z)


def heading_of(rotation: Any) -> float:
    """Returns the heading that an agent with this rotation faces."""
    forward_3 = quaternion.rotate_vectors(as_quaternion(rotation), [0, 0, -1])
    return float(direction_of(from_habitat(forward_3))[0]) % math.tau


def nearest_viewpoint(house: House, position_habitat: Point) -> int:
    return int(np.linalg.norm(house.position_N3 - from_habitat(position_habitat), axis=1).argmin())


def is_viewpoint(house: House, position_habitat: Point) -> bool:
    nearest_3 = house.position_N3[nearest_viewpoint(house, position_habitat)]
    return math.dist(nearest_3, from_habitat(position_habitat)) <= _TOLERANCE_M


def viewpoint_at(house: House, position_habitat: Point, name: str) -> int:
    """Returns the viewpoint at a position. `name` says in the refusal where a position off the graph came from."""
    if not is_viewpoint(house, position_habitat):
        shown = np.round(np.asarray(position_habitat, np.float64), 2).tolist()
        raise UserError(
            f"{name} {shown} is not a viewpoint of house {house.scan}, and a graph has no other places. "
            "sim.pathfinder.snap_point gives the nearest one."
        )
    return nearest_viewpoint(house, position_habitat)
