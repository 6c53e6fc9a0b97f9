"""Joins storeys through the air of a stairwell whose winding stairs the scan missed.

Shapes: C floor cells, R regions, P places on a lattice, K turns.
"""

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from habitat_sdb.scans.bridges import CLUTTER_M, Bridge, fits
from habitat_sdb.scans.floor import SIDES, Floor, has_headroom
from habitat_sdb.scans.voxels import X_STEP, Y_STEP, centres, highest, is_free, levels

_MIN_RISE = levels(1.0)
_MAX_MOVES = 100
_MAX_FLIGHT_M = 2.5
# A move goes two cells across, and stays level or climbs at 45 degrees.
_CLIMB = levels(0.15)
_MOVES = np.concatenate([2 * SIDES, 2 * SIDES + _CLIMB])
_BODY = [0, *SIDES, *(SIDES + np.roll(SIDES, 1))]
_SPANS = [*np.outer([X_STEP, Y_STEP], range(-7, 8)), *np.outer([X_STEP + Y_STEP, X_STEP - Y_STEP], range(-5, 6))]


def find_stairwells(floor: Floor, bridges: list[Bridge], is_floor_R: np.ndarray) -> list[Bridge]:
    """Returns ways up, under a roof all along, between floors that `bridges` leave apart."""
    joined = DisjointSet(np.flatnonzero(is_floor_R).tolist())
    for bridge in bridges:
        joined.merge(*floor.region_C[[bridge.start, bridge.end]])
    group_R = np.array([joined[region] if is_floor else -1 for region, is_floor in enumerate(is_floor_R)])
    group_C = group_R[floor.region_C]
    found = []
    for group in np.unique(group_R[is_floor_R]):
        others_C = (group_C != group) & (group_C >= 0)
        # A roof, which is the commonest floor that nothing leads to, is not worth a search.
        others_C[others_C] = floor.room_height(floor.keys_C[others_C]) < np.inf
        for start, end, route_P in _climbs(floor, group_C == group, np.where(others_C, group_C, -1)):
            if not joined.connected(group, group_C[end]) and (via_K3 := _turns(floor, start, end, route_P)) is not None:
                joined.merge(group, group_C[end])
                found.append(Bridge(start, end, via_K3))
    return found


def _climbs(floor: Floor, own_C: np.ndarray, goal_C: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
    """Floods the air above a floor. Returns the first and last cells and the places of each goal's shortest route."""
    keys_C = floor.keys_C
    height_C = keys_C % Y_STEP
    if not (height_C[goal_C >= 0] >= height_C[own_C].min() + _MIN_RISE).any():
        return []
    start_P = np.flatnonzero(own_C & (keys_C // X_STEP % 2 == 0) & (keys_C // Y_STEP % 2 == 0))
    front_P = keys_C[start_P] - height_C[start_P] % _CLIMB
    seen = np.sort(front_P)
    fronts = [(front_P, start_P)]
    climbs = {}
    while len(front_P) and len(fronts) < _MAX_MOVES:
        front_P, first_P = np.unique(front_P[:, None] + _MOVES, return_index=True)
        before_P = first_P // len(_MOVES)
        kept = np.flatnonzero(highest(seen, front_P, front_P) < 0)
        seen = np.sort(np.append(seen, front_P[kept]), kind="stable")
        for offset in _BODY:
            kept = kept[has_headroom(floor.voxels, front_P[kept] + offset, CLUTTER_M)]
        kept = kept[_is_in_an_opening(floor, front_P[kept])]
        kept = kept[floor.room_height(front_P[kept]) < np.inf]
        front_P = front_P[kept]
        start_P = start_P[before_P[kept]]
        fronts.append((front_P, before_P[kept]))

        cell_P = highest(keys_C, front_P - _CLIMB, front_P + _CLIMB)
        arrived_P = (cell_P >= 0) & (goal_C[cell_P] >= 0) & (height_C[cell_P] - height_C[start_P] >= _MIN_RISE)
        for place in np.flatnonzero(arrived_P):
            if goal_C[cell_P[place]] not in climbs:
                climbs[goal_C[cell_P[place]]] = int(start_P[place]), int(cell_P[place]), _route_to(place, fronts)
    return list(climbs.values())


def _is_in_an_opening(floor: Floor, keys_P: np.ndarray) -> np.ndarray:
    """Returns whether a head would have a metre's room one way or another, as it has not in a mere hole in a floor."""
    open_P = np.zeros(len(keys_P), bool)
    for span in _SPANS:
        along = keys_P[~open_P, None] + span
        open_P[~open_P] = is_free(floor.voxels.solid_V, along + levels(1.3), along + levels(1.7)).all(1)
    return open_P


def _route_to(place: int, fronts: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    route = []
    for front_P, before_P in reversed(fronts):
        route.append(front_P[place])
        place = before_P[place]
    return np.array(route[::-1])


def _turns(floor: Floor, start: int, end: int, route_P: np.ndarray) -> np.ndarray | None:
    """Returns the fewest places along a route that each have a clear view of the next, or None if there are none."""
    ahead_P3 = np.vstack([floor.position_C3[start], centres(route_P[1:-1]), floor.position_C3[end]])
    turns = []
    while len(ahead_P3) > 1:
        here_P3 = np.broadcast_to(ahead_P3[0], ahead_P3.shape)
        seen_P = floor.can_see(here_P3, ahead_P3) & (np.linalg.norm(ahead_P3 - here_P3, axis=1) <= _MAX_FLIGHT_M)
        # A short cut must not slip through a hole in a wall. The route's own next move is known to be clear.
        seen_P[2:] &= fits(floor, here_P3[2:], ahead_P3[2:])
        if not seen_P[1:].any():
            return None
        ahead_P3 = ahead_P3[np.flatnonzero(seen_P)[-1] :]
        turns.append(ahead_P3[0])
    return np.array(turns)[:-1]
