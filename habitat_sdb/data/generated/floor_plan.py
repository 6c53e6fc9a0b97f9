"""Lays rooms around a graph: a convex cell for each viewpoint, open wherever an edge of the graph passes."""

from typing import NamedTuple

import numpy as np

from habitat_sdb.data.houses import House

CAMERA_HEIGHT_M = 1.5
ROOM_HEIGHT_M = 2.7
_REACH_M = 2.6
_DOOR_HALF_WIDTH_M = 0.7
_OUTSIDE = -1


class Side(NamedTuple):
    """One side of a cell, running counter-clockwise seen from above."""

    start: np.ndarray
    end: np.ndarray
    neighbour: int
    openings: list[tuple[float, float]]  # in metres from `start`, sorted and disjoint


class Cell(NamedTuple):
    """The convex piece of floor around one viewpoint."""

    sides: list[Side]
    floor_z: float
    has_floor: bool
    has_ceiling: bool
    walkways_E22: np.ndarray  # the nearby edges, from above, which furniture must keep clear of


def plan_cells(house: House) -> list[Cell]:
    """Returns each viewpoint's cell."""
    segments_E23 = house.position_N3[np.argwhere(np.triu(house.joined_NN))]
    return [_plan_cell(house, viewpoint, segments_E23) for viewpoint in range(len(house))]


def _plan_cell(house: House, viewpoint: int, segments_E23: np.ndarray) -> Cell:
    corners, neighbours = _outline(house, viewpoint)
    floor_z = house.position_N3[viewpoint, 2] - CAMERA_HEIGHT_M
    low = np.append(corners.min(0), floor_z)
    high = np.append(corners.max(0), floor_z + ROOM_HEIGHT_M)
    near_E23 = segments_E23[((segments_E23.max(1) > low - 0.6) & (segments_E23.min(1) < high + 0.6)).all(1)]
    ends = np.roll(corners, -1, 0)
    sides = [
        Side(start, end, neighbour, _openings(start, end, near_E23, floor_z))
        for start, end, neighbour in zip(corners, ends, neighbours, strict=True)
        if np.hypot(*(end - start)) > 1e-3
    ]
    has_floor = not _pierced(corners, ends, near_E23, low[2])
    has_ceiling = not _pierced(corners, ends, near_E23, high[2])
    return Cell(sides, floor_z, has_floor, has_ceiling, near_E23[..., :2])


def _outline(house: House, viewpoint: int) -> tuple[np.ndarray, list[int]]:
    """Returns the Voronoi cell among viewpoints of the same storey, and the viewpoint beyond each of its sides."""
    offset_N3 = house.position_N3 - house.position_N3[viewpoint]
    apart_N = np.hypot(*offset_N3[:, :2].T)
    joined_N = house.joined_NN[viewpoint]
    reach = np.vstack([offset_N3[joined_N, :2] / 2, [0, 0]])
    x0, y0 = np.minimum(reach.min(0) - 1, -_REACH_M)
    x1, y1 = np.maximum(reach.max(0) + 1, _REACH_M)
    outline = [(x, y, _OUTSIDE) for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))]
    rivals = np.flatnonzero(((np.abs(offset_N3[:, 2]) < 2) | joined_N) & (apart_N > 0.25))
    for rival in rivals[np.argsort(apart_N[rivals])][:24].tolist():
        dx, dy = offset_N3[rival, :2].tolist()
        beyond = [x * dx + y * dy - (dx * dx + dy * dy) / 2 for x, y, _ in outline]
        clipped = []
        for index, (x, y, neighbour) in enumerate(outline):
            following = (index + 1) % len(outline)
            if beyond[index] <= 0:
                clipped.append((x, y, neighbour))
            if (beyond[index] <= 0) != (beyond[following] <= 0):
                fraction = beyond[index] / (beyond[index] - beyond[following])
                cut = x + fraction * (outline[following][0] - x), y + fraction * (outline[following][1] - y)
                clipped.append((*cut, rival if beyond[index] <= 0 else neighbour))
        outline = clipped
    return np.array(outline)[:, :2] + house.position_N3[viewpoint, :2], [side[2] for side in outline]


def cross_2d(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the z component of the cross product of vectors shaped (..., 2)."""
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _level_crossings(level_E2: np.ndarray, segments_E23: np.ndarray) -> np.ndarray:
    """Returns the points at which a quantity that is linear along each segment passes through zero."""
    crosses = (level_E2[:, 0] < 0) != (level_E2[:, 1] < 0)
    first, second = level_E2[crosses].T
    crossing = segments_E23[crosses]
    return crossing[:, 0] + (first / (first - second))[:, None] * (crossing[:, 1] - crossing[:, 0])


def _openings(start: np.ndarray, end: np.ndarray, segments_E23: np.ndarray, floor_z: float) -> list:
    length = np.hypot(*(end - start))
    along = (end - start) / length
    points = _level_crossings(cross_2d(along, segments_E23[..., :2] - start), segments_E23)
    points = points[(points[:, 2] > floor_z) & (points[:, 2] < floor_z + ROOM_HEIGHT_M)]
    openings: list[tuple[float, float]] = []
    for place in np.sort((points[:, :2] - start) @ along):
        low = max(place - _DOOR_HALF_WIDTH_M, 0)
        high = min(place + _DOOR_HALF_WIDTH_M, length)
        if openings and low <= openings[-1][1] + 0.3 and low < high:
            openings[-1] = openings[-1][0], high
        elif -0.3 < place < length + 0.3:
            openings.append((low, high))
    return openings


def _pierced(corners: np.ndarray, ends: np.ndarray, segments_E23: np.ndarray, z: float) -> bool:
    points = _level_crossings(segments_E23[..., 2] - z, segments_E23)
    return bool((cross_2d(ends - corners, points[:, None, :2] - corners) > -0.05).all(1).any())
