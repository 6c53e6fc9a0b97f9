"""Joins regions of floor across what a scan missed, such as a wide hole or a straight flight of stairs.

Shapes: C floor cells, R regions, L lines, S samples along a line.
"""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from habitat_sdb.scans.floor import CAMERA_HEIGHT_M, CELL_M2, STEP_M, Floor, points_along
from habitat_sdb.scans.voxels import CELL_M, LEVEL_M, is_free, keys_at, levels

# More than the top of a bed or a table.
_ROOM_M2 = 4.0
_RAISED_ROOM_M2 = 8.0
_BESIDE_M = 2.5
_NOOK_M2 = 1.0
# Lower than a window's sill.
CLUTTER_M = 0.55
_FOOTHOLD_M2 = 0.15
_LANDING_SPACING_M = 0.6
_MAX_LENGTH_M = 5.0
_USUAL_LENGTH_M = 2.0
_MAX_GRADIENT = 1.2
_HALF_WIDTH_M = 0.15
_FURNITURE_M = 0.87
_CHEST_M = 1.2
_HEAD_M = 1.6
# Taller than the holes that scans leave in walls.
_OPENING = levels(0.95)
_ABOVE_WINDOWS_M = 2.2
_TRIES_AT_ONCE = 256


class Bridge(NamedTuple):
    start: int  # a floor cell
    end: int
    via_K3: np.ndarray = np.empty((0, 3))  # where feet would be at each turn on the way


def find_bridges(floor: Floor) -> tuple[list[Bridge], np.ndarray]:
    """Returns the fewest bridges that join the rooms, and which regions are floor rather than furniture."""
    area_R = np.bincount(floor.region_C, ~floor.patched_C) * CELL_M2
    pairs_L2 = _candidates(floor, area_R)
    is_room_R = _rooms(floor, pairs_L2, area_R)
    joined = DisjointSet(range(len(area_R)))
    bridges = []
    while len(pairs_L2):
        tried_L2, pairs_L2 = np.split(pairs_L2, [_TRIES_AT_ONCE])
        clear_L2 = tried_L2[_is_clear(floor, *floor.position_C3[tried_L2.T])]
        new = [pair for pair in clear_L2.tolist() if joined.merge(*floor.region_C[pair])]
        if new:
            bridges += new
            group_R = np.array([joined[region] for region in range(len(area_R))])
            pairs_L2 = pairs_L2[np.not_equal(*group_R[floor.region_C[pairs_L2.T]])]
    kept_L2 = _without_furniture(floor, np.array(bridges, int).reshape(-1, 2), area_R, is_room_R)
    is_floor_R = is_room_R.copy()
    is_floor_R[floor.region_C[kept_L2]] = True
    return [Bridge(*pair) for pair in kept_L2.tolist()], is_floor_R


def _candidates(floor: Floor, area_R: np.ndarray) -> np.ndarray:
    """Returns pairs of cells in different regions, the likeliest first."""
    cells = np.argsort(-floor.clearance_C, kind="stable")
    cells = cells[area_R[floor.region_C[cells]] >= _FOOTHOLD_M2]
    square_C2 = (floor.position_C3[cells, :2] // _LANDING_SPACING_M).astype(int)
    storey_C = (floor.position_C3[cells, 2] // CAMERA_HEIGHT_M).astype(int)
    first = np.unique(np.column_stack([floor.region_C[cells], square_C2, storey_C]), axis=0, return_index=True)[1]
    landings = cells[first]
    pairs_L2 = landings[KDTree(floor.position_C3[landings]).query_pairs(_MAX_LENGTH_M, output_type="ndarray")]
    pairs_L2 = pairs_L2[np.not_equal(*floor.region_C[pairs_L2.T])]

    offset_L3 = floor.position_C3[pairs_L2[:, 1]] - floor.position_C3[pairs_L2[:, 0]]
    run_L = np.hypot(offset_L3[:, 0], offset_L3[:, 1])
    rise_L = np.abs(offset_L3[:, 2])
    cost_L = np.abs(run_L - _USUAL_LENGTH_M) + rise_L - floor.clearance_C[pairs_L2].clip(max=0.8).sum(1)
    # A way over something as small as furniture is the last resort.
    cost_L += _MAX_LENGTH_M * (area_R[floor.region_C[pairs_L2]] < _ROOM_M2).sum(1)
    order = np.lexsort((*pairs_L2.T, cost_L))
    return pairs_L2[order[(run_L[order] > CELL_M) & (rise_L[order] <= _MAX_GRADIENT * run_L[order])]]


def _is_clear(floor: Floor, start_L3: np.ndarray, end_L3: np.ndarray) -> np.ndarray:
    """Returns whether a body could pass over clutter, or over furniture where no window's head is above it."""
    clear_L = floor.can_see(start_L3, end_L3)
    ends = start_L3[clear_L], end_L3[clear_L]
    clear_L[clear_L] = fits(floor, *ends, CLUTTER_M, _HEAD_M) | fits(floor, *ends, _FURNITURE_M, _ABOVE_WINDOWS_M)
    return clear_L


def fits(
    floor: Floor, start_L3: np.ndarray, end_L3: np.ndarray, over_m: float = _CHEST_M, under_m: float = _HEAD_M
) -> np.ndarray:
    """Returns whether a body is clear from `over_m` to `under_m` along each line, in an opening taller than a hole.

    `over_m` counts from the higher of the two floors, so a ledge is no obstacle but a banister on it is.
    """
    feet_LS3 = points_along(start_L3, end_L3)
    over_LS = np.minimum(np.maximum(start_L3, end_L3)[:, 2:] + over_m - feet_LS3[..., 2], _CHEST_M)
    across_L3 = np.cross(end_L3 - start_L3, [0, 0, 1])
    across_L13 = (across_L3 / np.linalg.norm(across_L3, axis=1, keepdims=True).clip(1e-9))[:, None]
    obstacle_V = floor.voxels.obstacle_V
    fits_L = np.ones(len(feet_LS3), bool)
    for shift_m in np.linspace(-_HALF_WIDTH_M, _HALF_WIDTH_M, 5):
        feet_LS = keys_at(feet_LS3 + shift_m * across_L13)
        low_LS = feet_LS + np.rint(over_LS / LEVEL_M).astype(int)
        high_LS = feet_LS + levels(under_m)
        upward_LS = is_free(obstacle_V, low_LS, np.maximum(high_LS, low_LS + _OPENING))
        downward_LS = is_free(obstacle_V, np.minimum(low_LS, high_LS - _OPENING), high_LS)
        fits_L &= (upward_LS | downward_LS).all(1)
    return fits_L


def _without_furniture(floor: Floor, pairs_L2: np.ndarray, area_R: np.ndarray, is_room_R: np.ndarray) -> np.ndarray:
    """Drops each bridge that leads only to a small region, unless that is a piece of a room's own floor."""
    region_L2 = floor.region_C[pairs_L2]
    level = DisjointSet(range(len(area_R)))
    for regions in region_L2[np.abs(np.subtract(*floor.position_C3[pairs_L2.T, 2])) <= STEP_M].tolist():
        level.merge(*regions)
    level_R = np.array([level[region] for region in range(len(area_R))])
    is_floor_R = np.isin(level_R, level_R[is_room_R]) & (is_room_R | (area_R >= _NOOK_M2))
    while True:
        is_leaf_R = np.bincount(region_L2.ravel(), minlength=len(area_R)) == 1
        kept_L = ~(is_leaf_R & ~is_floor_R)[region_L2].any(1)
        if kept_L.all():
            return pairs_L2
        pairs_L2 = pairs_L2[kept_L]
        region_L2 = region_L2[kept_L]


def _rooms(floor: Floor, pairs_L2: np.ndarray, area_R: np.ndarray) -> np.ndarray:
    """Returns which regions are surely floor. In a scan of one cramped room, that is the largest that is not raised."""
    pairs_L2 = np.take_along_axis(pairs_L2, floor.position_C3[pairs_L2, 2].argsort(1), 1)
    lower_L3, upper_L3 = floor.position_C3[pairs_L2.T]
    lower_top_L, upper_top_L = floor.position_C3[pairs_L2.T, 2] + floor.room_height(floor.keys_C[pairs_L2.T])
    lower_L, upper_L = floor.region_C[pairs_L2.T]
    # Furniture stands above a floor nearby, under the same ceiling.
    above_L = (upper_L3 - lower_L3)[:, 2] > STEP_M
    beside_L = (np.linalg.norm(upper_L3 - lower_L3, axis=1) < _BESIDE_M) & (area_R[lower_L] >= _NOOK_M2 / 2)
    is_raised_R = np.zeros(len(area_R), bool)
    is_raised_R[upper_L[above_L & beside_L & np.isclose(lower_top_L, upper_top_L, rtol=0, atol=0.15)]] = True
    is_room_R = area_R >= np.where(is_raised_R, _RAISED_ROOM_M2, _ROOM_M2)
    is_room_R[np.where(is_raised_R, 0, area_R).argmax()] = True
    return is_room_R
