"""Works out which way is up in a mesh, and whether its size is a house's. Shapes: T triangles, P points, V voxels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.mesh import TO_Z_UP
from habitat_sdb.scans.voxels import CELL_M, LEVEL_M, X_STEP, Y_STEP, area_vectors, highest, is_free, keys_at, pieces_of

_UPSIDE_DOWN = np.diag([1.0, -1, -1])
_X_TO_Z_UP = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
# Points, as rows, times one of these are Z-up.
_TURNS = {"x": _X_TO_Z_UP, **TO_Z_UP}
_TURNS |= {f"-{axis}": turn @ _UPSIDE_DOWN for axis, turn in _TURNS.items()}
_UNITS = {"metres": 1, "millimetres": 0.001, "centimetres": 0.01, "inches": 0.0254, "feet": 0.3048}

_MIN_LENGTH_M = 1.5
_MAX_LENGTH_M = 500.0
_MAX_SURFACE_M2 = 200_000.0
_MAX_HEIGHT_M = 40.0
_MAX_ROOM_HEIGHT_M = 6.0
# The limit once the user has given the scale.
_MAX_HALL_HEIGHT_M = 15.0
_LIMITS = (
    f"a house is {_MIN_LENGTH_M} to {_MAX_LENGTH_M:.0f} m long, under {_MAX_HEIGHT_M:.0f} m high "
    f"and under {_MAX_SURFACE_M2:,.0f} m2 in surface"
)
_POINTS_PER_M2 = 100
_FEW_POINTS = 20_000
# Voxels here are this many times the size of those that the floor is found in.
_COARSE = 3
_FACING = np.cos(np.radians(20))
_LEVEL_ENOUGH_DEG = 1.5
_MARGIN = 1.5
# A lamp and a few shelves can hang this much from a ceiling.
_TELLING_M2 = 1.5


class Upright(NamedTuple):
    up: str  # the nearest of the mesh's own axes
    tilt_deg: float  # of the floor from that axis, which `turn_33` takes out
    turn_33: np.ndarray  # points, as rows, times this are Z-up


class _Evidence(NamedTuple):
    up_3: np.ndarray
    floor_m2: float  # what faces this way, weighted by how like a room's the height above it is
    joined_m2: float  # the largest piece of that: doors join floors, but nothing joins two rooms' walls
    furniture_m2: float  # what faces this way from a table's height above a floor
    room_height_m: float


def find_upright(corners_T33: np.ndarray, source: Path, up: str | None, scale: float | None) -> Upright:
    """`corners_T33` have been multiplied by any `scale`. Raises UserError unless they are metres and a way is up."""
    vector_T3 = area_vectors(corners_T33.astype(np.float64))
    surface_m2 = np.linalg.norm(vector_T3, axis=1).sum()
    if not surface_m2 > 0:
        raise UserError(f"{source} has no floor: its triangles have no area.")
    point_P3, normal_P3 = _sample(corners_T33, vector_T3, _FEW_POINTS)
    extent_3 = np.ptp(np.percentile(point_P3, [1, 99], axis=0), axis=0)
    too_large = extent_3.max() > _MAX_LENGTH_M or surface_m2 > _MAX_SURFACE_M2
    if too_large or extent_3.max() < _MIN_LENGTH_M or extent_3.min() > _MAX_HEIGHT_M:
        size = " x ".join(f"{side:,.3g}" if side < 100 else f"{side:,.0f}" for side in extent_3)
        remedy = _scale_remedy(extent_3.min(), 12, scale)
        raise UserError(f"{source} has an implausible scale: it measures {size} m, and {_LIMITS}. {remedy}")

    directions = [_levelled(_TURNS[up][:, 2], normal_P3)] if up else _flat_directions(normal_P3)
    centre_3 = np.median(point_P3, axis=0)
    point_P3, normal_P3 = _sample(corners_T33, vector_T3, int(_POINTS_PER_M2 * surface_m2) + 1)
    point_P3 = (point_P3 - centre_3).clip(-_MAX_LENGTH_M, _MAX_LENGTH_M)
    axes = [[_evidence(point_P3, normal_P3, sign * up_3) for sign in (1, -1)] for up_3 in directions]
    axes.sort(key=_likelihood, reverse=True)
    height = max(axes[0], key=lambda way: way.floor_m2).room_height_m
    if height > (_MAX_HALL_HEIGHT_M if scale else _MAX_ROOM_HEIGHT_M):
        remedy = _scale_remedy(height, 5, scale)
        if height <= _MAX_HALL_HEIGHT_M:
            remedy += " If they really are that high, pass --scale 1."
        raise UserError(f"{source} has an implausible scale: its rooms would be {height:.1f} m high. {remedy}")
    up_3 = directions[0] if up else _plain_winner(axes)
    if up_3 is None:
        raise UserError(f"Cannot tell which way is up in {source}. Pass --up y (as most phone apps export) or --up z.")
    return _upright(up_3)


def _scale_remedy(height: float, most_m: float, scale: float | None) -> str:
    height /= scale or 1
    likely = [f"{name}, pass --scale {metres}" for name, metres in _UNITS.items() if 1.8 <= height * metres <= most_m]
    if likely:
        return f"If its units are {'; if '.join(likely)}."
    return "Pass --scale with the metres in one of its units."


def _sample(corners_T33: np.ndarray, vector_T3: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns points spread evenly over the surface, and their normals."""
    area_T = np.linalg.norm(vector_T3, axis=1)
    triangle_P = np.searchsorted(np.cumsum(area_T), (np.arange(count) + 0.5) * area_T.sum() / count)
    weight_P3 = np.random.default_rng(0).dirichlet(np.ones(3), count)
    point_P3 = np.einsum("pc,pcx->px", weight_P3, corners_T33[triangle_P])
    return point_P3, vector_T3[triangle_P] / area_T[triangle_P, None]


def _levelled(direction_3: np.ndarray, normal_P3: np.ndarray) -> np.ndarray:
    """Returns the mean normal of the surfaces that lie roughly across a direction."""
    for _ in range(8):
        along_P = normal_P3 @ direction_3
        total_3 = direction_3 + (np.sign(along_P) * (np.abs(along_P) > _FACING)) @ normal_P3
        direction_3 = total_3 / np.linalg.norm(total_3)
    return direction_3


def _flat_directions(normal_P3: np.ndarray) -> list[np.ndarray]:
    """Returns the three commonest directions of surfaces, each pointing along rather than against its nearest axis."""
    directions: list[np.ndarray] = []
    while len(directions) < 3 and len(normal_P3):
        tried_P3 = normal_P3[:: max(len(normal_P3) // 200, 1)]
        commonest_3 = tried_P3[(np.abs(tried_P3 @ normal_P3.T) > _FACING).sum(1).argmax()]
        direction_3 = _levelled(commonest_3, normal_P3)
        directions.append(direction_3 * np.sign(direction_3[np.abs(direction_3).argmax()]))
        normal_P3 = normal_P3[np.abs(normal_P3 @ direction_3) < 0.5]
    return directions


def _evidence(point_P3: np.ndarray, normal_P3: np.ndarray, up_3: np.ndarray) -> _Evidence:
    point_P3 = point_P3 @ _upright(up_3).turn_33
    keys_P = keys_at(point_P3 / _COARSE)
    solid_V = np.append(np.unique(keys_P), np.iinfo(np.int64).max)
    upward_V = np.unique(keys_P[normal_P3 @ up_3 > _FACING])
    upward_V = upward_V[is_free(upward_V, upward_V + 1, upward_V + 1)]
    rise_V = solid_V[np.searchsorted(solid_V, upward_V + 1, "right")] - upward_V
    covered_V = rise_V < Y_STEP // 2
    height_V = rise_V * _COARSE * LEVEL_M
    weight_V = np.where(covered_V, np.array([0.1, 0.4, 1, 0.4])[np.digitize(height_V, [1.3, 2.05, 3.2])], 0.6)
    # What nothing rises above is a roof, or the outside of a wall.
    level_V = upward_V % Y_STEP
    weight_V[~covered_V & (level_V >= np.percentile(keys_P % Y_STEP, 99) - 2)] = 0.05
    # These are about 0.9 m to each side, and 0.45 to 1.2 m below.
    beside_4V = upward_V + 4 * np.array([[X_STEP], [-X_STEP], [Y_STEP], [-Y_STEP]])
    lower_4V = highest(upward_V, beside_4V - 8, beside_4V - 3)
    # Unlike a raised floor, furniture is under the same ceiling as the floor beside it.
    ceiling_V = np.where(covered_V, level_V + rise_V, 0)
    raised_V = ((lower_4V >= 0) & (np.abs(ceiling_V[lower_4V] - ceiling_V) <= 1)).any(0) & (height_V > 1)
    # The underside of a lintel or a beam is too narrow to be a table's top.
    raised = upward_V[raised_V]
    for offset in (X_STEP, Y_STEP, X_STEP + Y_STEP):
        raised_V &= ~is_free(raised, upward_V + offset - 1, upward_V + offset + 1)
    roomy_V = covered_V & (height_V > 1.3)
    room_height_m = np.median(height_V[roomy_V]) if roomy_V.sum() > len(roomy_V) / 4 else 0
    if not room_height_m:
        room_height_m = np.ptp(np.percentile(point_P3[:, 2], [1, 99]))
    cell_m2 = (_COARSE * CELL_M) ** 2
    clear_V = height_V > 1.3
    joined = np.bincount(pieces_of(upward_V[clear_V]), weight_V[clear_V]).max() if clear_V.any() else 0
    return _Evidence(up_3, weight_V.sum() * cell_m2, joined * cell_m2, raised_V.sum() * cell_m2, float(room_height_m))


def _likelihood(ways: list[_Evidence]) -> float:
    """Returns a mean of an axis's whole and joined floor areas, halved unless it is the usual Y or Z."""
    is_usual = np.abs(ways[0].up_3[1:]).max() > _FACING
    return max((way.floor_m2 * way.joined_m2) ** 0.5 for way in ways) * (1 if is_usual else 0.5)


def _plain_winner(axes: list[list[_Evidence]]) -> np.ndarray | None:
    """Returns the way up, unless another axis, or the other way along the best one, has nearly as good a claim."""
    if len(axes) > 1 and _likelihood(axes[0]) < _MARGIN * _likelihood(axes[1]):
        return None
    along, against = axes[0]
    # Hardly any exporter's mesh is upside down, so a wall is the likelier cause unless the axis is beyond doubt.
    is_sure = len(axes) == 1 or _likelihood(axes[0]) > 2.5 * _likelihood(axes[1])
    reversed_3 = against.up_3 if is_sure and against.joined_m2 > 0.4 * against.floor_m2 else None
    if against.floor_m2 > 2 * along.floor_m2:
        return reversed_3
    if along.floor_m2 > 2 * against.floor_m2:
        return along.up_3
    # Floor and ceiling are alike but for what stands on the floor.
    if against.furniture_m2 < max(1.5 * along.furniture_m2, 0.01 * along.floor_m2, _TELLING_M2):
        return along.up_3
    return reversed_3 if against.furniture_m2 > 2.5 * along.furniture_m2 else None


def _upright(up_3: np.ndarray) -> Upright:
    up = max(_TURNS, key=lambda name: _TURNS[name][:, 2] @ up_3)
    east, north, height = up_3 @ _TURNS[up]
    tilt = np.arctan2(np.hypot(east, north), height)
    if np.degrees(tilt) < _LEVEL_ENOUGH_DEG:
        return Upright(up, 0.0, _TURNS[up])
    levelling = Rotation.from_rotvec(tilt * np.array([north, -east, 0]) / np.hypot(east, north))
    return Upright(up, float(np.degrees(tilt)), _TURNS[up] @ levelling.as_matrix().T)
