"""Where a person could stand, on every storey and stair. Shapes: C floor cells, L lines, S samples along a line."""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, dijkstra

from habitat_sdb.scans.voxels import CELL_M, X_STEP, Y_STEP, Voxels, centres, highest, is_free, keys_at, levels

CAMERA_HEIGHT_M = 1.5
STEP_M = 0.25
CELL_M2 = CELL_M**2
TO_CAMERA_3 = np.array([0, 0, CAMERA_HEIGHT_M])
_STEP = levels(STEP_M)
_WAIST = levels(1.1)
_HEADROOM = levels(1.7)
_HOLE_RADIUS_CELLS = 8
_DROP = levels(1.0)
# Cells this near the floor's edge are left out, which closes any gap narrower than about 0.4 m.
_MARGIN_M = 0.14
_OFF_SLOPE_M = 0.5
SIDES = np.array([X_STEP, Y_STEP, -X_STEP, -Y_STEP])
_CELL_CORNERS = CELL_M / 2 * np.array([[1, 1, 0], [1, -1, 0], [-1, 1, 0], [-1, -1, 0]])
_HALF_OF_NEIGHBOURS = {X_STEP: 1, Y_STEP: 1, X_STEP + Y_STEP: 2**0.5, X_STEP - Y_STEP: 2**0.5}


class Floor:
    """Cells that have headroom and lie clear of walls and drops, joined where one could step between them."""

    def __init__(self, voxels: Voxels) -> None:
        keys = _standing_room(voxels)
        patches = _hole_patches(keys, voxels)
        keys = np.union1d(keys, patches)
        # A hole that has been patched is no way through to another storey.
        self.voxels = Voxels(*(np.insert(part, np.searchsorted(part, patches), patches) for part in voxels))
        steps = _steps(keys)
        at_edge = np.flatnonzero(np.diff(steps.indptr) < 2 * len(_HALF_OF_NEIGHBOURS))
        clearance = dijkstra(steps, indices=at_edge, min_only=True) if len(keys) else np.empty(0)
        kept = np.flatnonzero(clearance >= _MARGIN_M)
        # A straight edge may shave a corner that a route of cells goes round.
        self._passable = keys[clearance > 0]
        self.keys_C = keys[kept]
        self.patched_C = np.isin(self.keys_C, patches)
        self.position_C3 = centres(self.keys_C)
        self.clearance_C = clearance[kept] + CELL_M
        self.steps_CC = steps[kept][:, kept]
        self.region_C = connected_components(self.steps_CC, directed=False)[1]

    def __len__(self) -> int:
        return len(self.keys_C)

    def room_height(self, keys: np.ndarray) -> np.ndarray:
        """Returns the metres from each foot up to whatever is overhead, or infinity under the open sky."""
        solid_V = self.voxels.solid_V
        rise = solid_V[np.searchsorted(solid_V, keys + _HEADROOM, "right").clip(max=len(solid_V) - 1)] - keys
        return np.where((rise > _HEADROOM) & (rise < Y_STEP // 2), rise / levels(1), np.inf)

    def can_walk(self, start_L3: np.ndarray, end_L3: np.ndarray) -> np.ndarray:
        """Returns whether each straight line between two places on the floor stays on it, with a clear view."""
        keys_LS = keys_at(points_along(start_L3, end_L3))
        cell_LS = highest(self._passable, keys_LS - levels(_OFF_SLOPE_M), keys_LS + levels(_OFF_SLOPE_M))
        rise_LS = np.abs(np.diff(self._passable[cell_LS] % Y_STEP))
        return (cell_LS >= 0).all(1) & (rise_LS <= _STEP).all(1) & self.can_see(start_L3, end_L3)

    def can_see(self, start_L3: np.ndarray, end_L3: np.ndarray) -> np.ndarray:
        """Returns whether nothing lies between the cameras above two places on the floor."""
        camera_LS3 = points_along(start_L3, end_L3) + TO_CAMERA_3
        # A line with no width could slip between the corners of two voxels.
        clear_L = np.ones(len(camera_LS3), bool)
        for corner in _CELL_CORNERS:
            keys_LS = keys_at(camera_LS3[clear_L] + corner)
            clear_L[clear_L] = is_free(self.voxels.solid_V, keys_LS - 2, keys_LS + 2).all(1)
        return clear_L


def points_along(start_L3: np.ndarray, end_L3: np.ndarray) -> np.ndarray:
    """Returns (L, S, 3) points, at most half a cell apart."""
    longest = np.linalg.norm(end_L3 - start_L3, axis=-1).max(initial=0)
    share_S1 = np.linspace(0, 1, int(2 * longest / CELL_M) + 2)[:, None]
    return start_L3[:, None] + share_S1 * (end_L3 - start_L3)[:, None]


def has_headroom(voxels: Voxels, keys: np.ndarray, over_m: float = STEP_M) -> np.ndarray:
    """Returns whether a body fits above each foot, if it may step over anything up to `over_m` high."""
    # A low underside with no top is a lower room's ceiling that pokes through this floor, unseen from above.
    below_waist = is_free(voxels.obstacle_V, keys + levels(over_m) + 1, keys + _WAIST)
    return below_waist & is_free(voxels.solid_V, keys + _WAIST, keys + _HEADROOM)


def _standing_room(voxels: Voxels) -> np.ndarray:
    """Returns the surfaces that face up and have nothing above them but, at most, the side of a step."""
    keys = voxels.upward_V
    keys = keys[is_free(keys, keys + 1, keys + _STEP)]
    return keys[has_headroom(voxels, keys)]


def _hole_patches(keys: np.ndarray, voxels: Voxels) -> np.ndarray:
    """A morphological closing: the floor spreads into empty space, then draws back wherever it found no far side."""
    grown = keys
    rim = keys
    for _ in range(_HOLE_RADIUS_CELLS):
        beside = _open_beside(rim, grown, voxels)
        rim = beside[is_free(voxels.obstacle_V, beside - _DROP, beside - _STEP - 1)]
        grown = np.sort(np.append(grown, rim), kind="stable")
    patches = np.setdiff1d(grown, keys, assume_unique=True)
    rim = _open_beside(patches, grown, voxels)
    for _ in range(_HOLE_RADIUS_CELLS):
        beside = (SIDES[:, None] + rim).ravel()
        touched = np.setdiff1d(highest(patches, beside - _STEP, beside + _STEP), [-1])
        rim = patches[touched]
        patches = np.delete(patches, touched)
    return patches


def _open_beside(rim: np.ndarray, floor: np.ndarray, voxels: Voxels) -> np.ndarray:
    """Returns the places next to `rim` that have headroom but no floor, one for each column and storey."""
    beside = (SIDES[:, None] + rim).ravel()
    beside = np.unique(beside[is_free(floor, beside - _STEP, beside + _STEP)])
    beside = beside[has_headroom(voxels, beside)]
    return beside[is_free(beside, beside - _HEADROOM, beside - 1)]


def _steps(keys: np.ndarray) -> csr_matrix:
    """Returns the metres, seen from above, between neighbouring cells that are within a step of each other."""
    sources, targets, lengths = [], [], []
    for offset, cells in _HALF_OF_NEIGHBOURS.items():
        neighbour = highest(keys, keys + offset - _STEP, keys + offset + _STEP)
        sources.append(np.flatnonzero(neighbour >= 0))
        targets.append(neighbour[neighbour >= 0])
        lengths.append(np.full(len(sources[-1]), cells * CELL_M))
    one_way = csr_matrix((np.hstack(lengths), (np.hstack(sources), np.hstack(targets))), shape=(len(keys),) * 2)
    return one_way + one_way.T
