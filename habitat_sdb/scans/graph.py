"""Viewpoints and edges on a floor, spaced as Matterport3D's are. Shapes: C floor cells, N viewpoints, E edges."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from habitat_sdb.scans.bridges import Bridge, find_bridges
from habitat_sdb.scans.floor import CELL_M2, Floor
from habitat_sdb.scans.stairwells import find_stairwells
from habitat_sdb.scans.voxels import keys_at

# These are shares of the spacing that is asked for, which comes out as the mean length of an edge.
_APART_SHARE = 1.9 / 2.2
_MERGED_SHARE = 0.46
LONGEST_EDGE_SHARE = 3.6 / 2.2
_NEARLY_THE_SAME_M = 1.02
_ELBOW_ROOM_M = 0.35
# A room too small for this many viewpoints gets them closer together.
FEWEST_VIEWPOINTS = 3
_CLOSER_SHARES = (0.53, 0.32)
_STOREY_M = 2.7
_ROW_M = 1.9
# Two neighbours need no edge of their own while the graph's route between them is at most this much longer.
_DETOUR_M = 3.0
_STRETCH = 1.2


class Layout(NamedTuple):
    """Every sizeable piece of floor has viewpoints here, whether or not it can be reached from the rest."""

    position_N3: np.ndarray  # on the floor
    edges: set[tuple[int, int]]  # the lower index first
    bridges: set[tuple[int, int]]  # those of the edges that have no continuous floor under them
    area_N: np.ndarray  # square metres of floor that are nearest to each viewpoint
    indoors_N: np.ndarray  # whether it has a ceiling


def lay_out(floor: Floor, spacing_m: float) -> Layout:
    bridges, is_floor_R = find_bridges(floor)
    bridges += find_stairwells(floor, bridges, is_floor_R)
    ends = list(dict.fromkeys(cell for bridge in bridges for cell in (bridge.start, bridge.end)))
    for share in (1, *_CLOSER_SHARES):
        cells = _spread(floor, ends, is_floor_R[floor.region_C], _APART_SHARE * share * spacing_m)
        if len(cells) >= FEWEST_VIEWPOINTS:
            break
    graph = _Graph(floor, cells, LONGEST_EDGE_SHARE * spacing_m)
    graph.join_neighbours()
    graph.merge_close(_MERGED_SHARE * share * spacing_m, keep=set(ends))
    graph.add_shortcuts()
    return graph.layout(bridges)


def _spread(floor: Floor, first: list[int], wanted_C: np.ndarray, apart_m: float) -> list[int]:
    """Takes the most open cell that is not yet a short walk from a viewpoint, until there is none."""
    tree = KDTree(floor.position_C3)
    walk_C = np.where(wanted_C, np.inf, 0)
    cells = []

    def take(cell: int) -> None:
        near = np.array(tree.query_ball_point(floor.position_C3[cell], 1.3 * apart_m, return_sorted=True))
        walk = dijkstra(floor.steps_CC[near][:, near], indices=np.searchsorted(near, cell))
        walk_C[near] = np.minimum(walk_C[near], walk)
        cells.append(cell)

    for cell in first:
        take(cell)
    # A cramped place gets a viewpoint only if it is further still from the others.
    needed_C = np.where(floor.clearance_C < _ELBOW_ROOM_M, 1.25 * apart_m, apart_m)
    for cell in np.argsort(-floor.clearance_C, kind="stable").tolist():
        if walk_C[cell] > needed_C[cell]:
            take(cell)
    return cells


class _Graph:
    def __init__(self, floor: Floor, cells: list[int], longest_m: float) -> None:
        self._longest_m = longest_m
        self._spread = set(cells)
        self._floor = floor
        self._neighbours: dict[int, dict[int, float]] = {cell: {} for cell in cells}

    def join_neighbours(self) -> None:
        """Joins viewpoints whose shares of the floor touch: straight if possible, or else through new viewpoints."""
        floor = self._floor
        steps = floor.steps_CC.tocoo()
        # Routes keep to the middle of doorways and corridors.
        crowding_C = 1 + _ELBOW_ROOM_M / floor.clearance_C
        cost = steps.data * (crowding_C[steps.row] + crowding_C[steps.col]) / 2
        costs_CC = csr_matrix((cost, (steps.row, steps.col)), steps.shape)
        cost_C, before_C, owner_C = dijkstra(
            costs_CC, indices=list(self._neighbours), min_only=True, return_predecessors=True
        )
        borders_E2 = np.column_stack([steps.row, steps.col])[owner_C[steps.row] < owner_C[steps.col]]
        borders_E2 = borders_E2[np.argsort(cost_C[borders_E2].sum(1), kind="stable")]
        borders_E2 = borders_E2[np.sort(np.unique(owner_C[borders_E2], axis=0, return_index=True)[1])]

        pairs_E2 = owner_C[borders_E2]
        straight_E = self._can_join(*pairs_E2.T)
        for start, end in pairs_E2[straight_E].tolist():
            self._join(start, end)
        for near, far in borders_E2[~straight_E].tolist():
            route = [*_back_from(near, before_C)[::-1], *_back_from(far, before_C)]
            length = np.linalg.norm(np.diff(floor.position_C3[route], axis=0), axis=1).sum()
            if not self._is_within(route[0], route[-1], length + _DETOUR_M):
                self._join_along(np.array(route))

    def merge_close(self, close_m: float, keep: set[int]) -> None:
        """Drops a viewpoint that is close to another, if that one can take over its edges."""
        for cell in [cell for cell in reversed(self._neighbours) if cell not in keep]:
            own = self._neighbours[cell]
            # One that covers floor of its own may be a room's only viewpoint, and its neighbour in the corridor.
            within_m = min(close_m, _NEARLY_THE_SAME_M) if cell in self._spread else close_m
            for heir in [other for other, length in own.items() if length < within_m]:
                others = [other for other in own if other != heir]
                if self._can_join(np.array([heir]), np.array(others, int)).all():
                    for other in self._neighbours.pop(cell):
                        del self._neighbours[other][cell]
                    for other in others:
                        self._join(heir, other)
                    break

    def add_shortcuts(self) -> None:
        """Joins viewpoints that are a straight walk apart, unless the graph already goes nearly straight."""
        cells = np.array(list(self._neighbours))
        pairs_E2 = cells[KDTree(self._floor.position_C3[cells]).query_pairs(self._longest_m, output_type="ndarray")]
        pairs_E2 = pairs_E2[self._can_join(*pairs_E2.T)]
        length_E = np.linalg.norm(np.subtract(*self._floor.position_C3[pairs_E2.T]), axis=1)
        for length, (start, end) in sorted(zip(length_E.tolist(), pairs_E2.tolist(), strict=True)):
            if not self._is_within(start, end, _STRETCH * length):
                self._join(start, end)

    def layout(self, bridges: list[Bridge]) -> Layout:
        """Numbers the viewpoints by storey, and then as one reads a plan."""
        floor = self._floor
        cells = list(self._neighbours)
        index = {cell: index for index, cell in enumerate(cells)}
        walked = [(index[start], index[end]) for start, ends in self._neighbours.items() for end in ends]
        bridged: list[tuple[int, int]] = []
        position_N3 = floor.position_C3[cells]
        for start, end, via_K3 in bridges:
            bridged += pairwise([index[start], *range(len(position_N3), len(position_N3) + len(via_K3)), index[end]])
            position_N3 = np.vstack([position_N3, via_K3])

        owner_C = dijkstra(floor.steps_CC, indices=cells, min_only=True, return_predecessors=True)[2]
        area_N = np.zeros(len(position_N3))
        area_N[: len(cells)] = np.bincount(owner_C[owner_C >= 0], minlength=len(floor))[cells] * CELL_M2
        east_N, north_N, up_N = position_N3.T
        order_N = np.lexsort((east_N, -north_N // _ROW_M, np.rint((up_N - up_N.min()) / _STOREY_M)))
        number = np.argsort(order_N).tolist()

        def numbered(edges: list[tuple[int, int]]) -> set[tuple[int, int]]:
            return {(min(number[start], number[end]), max(number[start], number[end])) for start, end in edges}

        indoors_N = floor.room_height(keys_at(position_N3)) < np.inf
        return Layout(
            position_N3[order_N], numbered(walked + bridged), numbered(bridged), area_N[order_N], indoors_N[order_N]
        )

    def _can_join(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        start_E3, end_E3 = np.broadcast_arrays(self._floor.position_C3[starts], self._floor.position_C3[ends])
        return self._floor.can_walk(start_E3, end_E3) & (np.linalg.norm(end_E3 - start_E3, axis=1) <= self._longest_m)

    def _join(self, start: int, end: int) -> None:
        length = float(np.linalg.norm(self._floor.position_C3[start] - self._floor.position_C3[end]))
        self._neighbours.setdefault(start, {})[end] = length
        self._neighbours.setdefault(end, {})[start] = length

    def _is_within(self, start: int, end: int, metres: float) -> bool:
        left = {start: metres}
        pending = [start]
        for cell in pending:
            for neighbour, length in self._neighbours[cell].items():
                if left[cell] - length > left.get(neighbour, 0):
                    left[neighbour] = left[cell] - length
                    pending.append(neighbour)
        return end in left

    def _join_along(self, route: np.ndarray) -> None:
        """Adds as few viewpoints along a route as straight edges need."""
        corners = [int(route[0])]
        while len(route) > 1:
            reached = self._can_join(route[:1], route)
            reached[1] = True
            both = np.flatnonzero(reached & self._can_join(route[-1:], route))
            if reached[-1] or not len(both):
                corner = np.flatnonzero(reached)[-1]
            else:
                corner = both[np.abs(both - len(route) / 2).argmin()]
            route = route[max(corner, 1) :]
            corners.append(int(route[0]))
        for start, end in pairwise(corners):
            self._join(start, end)


def _back_from(cell: int, before_C: np.ndarray) -> list[int]:
    route = [cell]
    while before_C[route[-1]] >= 0:
        route.append(int(before_C[route[-1]]))
    return route
