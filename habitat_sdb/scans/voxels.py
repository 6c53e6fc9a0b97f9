"""A mesh as sparse voxels, stacked in columns. Shapes: T triangles, P points, V voxels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

CELL_M = 0.075
LEVEL_M = 0.05
REACH_M = 10_000.0
# A key packs x, y and z in that order, so sorted keys run up each column in turn.
_BITS = 20
_ORIGIN = 1 << (_BITS - 1)
X_STEP = 1 << 2 * _BITS
Y_STEP = 1 << _BITS
_SIZE_3 = np.array([CELL_M, CELL_M, LEVEL_M])
_SAMPLE_SPACING_M = 0.06
_BLOCK_VOXELS = 2
_SCRAP_VOXELS = 12
_CHUNK_POINTS = 1 << 20
_MIN_LEVEL = np.cos(np.radians(45))


class Voxels(NamedTuple):
    """Sorted keys."""

    solid_V: np.ndarray
    obstacle_V: np.ndarray  # those that hold anything but an underside
    upward_V: np.ndarray  # those that hold a surface which faces up


def levels(metres: float) -> int:
    return round(metres / LEVEL_M)


def keys_at(points: np.ndarray) -> np.ndarray:
    """Returns the voxels of points shaped (..., 3), which must lie within REACH_M of the origin."""
    # Rounding keeps a floor at a round height in the middle of a voxel, where noise does not split it in two.
    index = np.rint(points / _SIZE_3).astype(np.int64) + _ORIGIN
    return index[..., 0] * X_STEP + index[..., 1] * Y_STEP + index[..., 2]


def centres(keys: np.ndarray) -> np.ndarray:
    index = np.stack([keys // X_STEP, keys // Y_STEP % Y_STEP, keys % Y_STEP], -1)
    return (index - _ORIGIN) * _SIZE_3


def highest(keys_V: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Returns the index of the highest voxel from key `low` to key `high` of one column, or -1 if there is none."""
    if not len(keys_V):
        return np.full(np.shape(low), -1)
    index = np.searchsorted(keys_V, high, "right") - 1
    return np.where(keys_V[index] >= low, index, -1)


def is_free(keys_V: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return highest(keys_V, low, high) < 0


def area_vectors(corners_T33: np.ndarray) -> np.ndarray:
    """Returns each triangle's normal, scaled to its area."""
    return np.cross(corners_T33[:, 1] - corners_T33[:, 0], corners_T33[:, 2] - corners_T33[:, 0]) / 2


def voxelise(corners_T33: np.ndarray) -> Voxels:
    normal_T3 = area_vectors(corners_T33)
    level_T = np.abs(normal_T3[:, 2]) > _MIN_LEVEL * np.linalg.norm(normal_T3, axis=1)
    upward_V = _occupied(corners_T33[level_T & (normal_T3[:, 2] > 0)])
    obstacle_V = np.union1d(upward_V, _occupied(corners_T33[~level_T]))
    solid_V = np.union1d(obstacle_V, _occupied(corners_T33[level_T & (normal_T3[:, 2] < 0)]))
    scraps = _scraps(solid_V)
    return Voxels(*(keys[is_free(scraps, keys, keys)] for keys in (solid_V, obstacle_V, upward_V)))


def pieces_of(keys_V: np.ndarray) -> np.ndarray:
    """Returns a number for each voxel, which it shares with those that it touches."""
    beside = [keys_V + offset for offset in (X_STEP, Y_STEP, X_STEP + Y_STEP, X_STEP - Y_STEP)]
    touching = np.stack([highest(keys_V, keys_V, keys_V + 1), *(highest(keys_V, key - 1, key + 1) for key in beside)])
    pairs = np.nonzero(touching >= 0)[1], touching[touching >= 0]
    return connected_components(coo_matrix((np.ones(len(pairs[0]), bool), pairs), (len(keys_V),) * 2))[1]


def _scraps(solid_V: np.ndarray) -> np.ndarray:
    """Returns the voxels of the small pieces that a scanner leaves floating in the air."""
    blocks, block_V = np.unique(keys_at(centres(solid_V) / _BLOCK_VOXELS), return_inverse=True)
    piece_V = pieces_of(blocks)[block_V]
    return solid_V[np.bincount(piece_V)[piece_V] <= _SCRAP_VOXELS]


def _occupied(corners_T33: np.ndarray) -> np.ndarray:
    pieces = [np.unique(keys_at(points_P3)) for points_P3 in _surface_points(corners_T33)]
    return np.unique(np.concatenate([np.empty(0, np.int64), *pieces]))


def _surface_points(corners_T33: np.ndarray) -> Iterator[np.ndarray]:
    """Yields points that cover each triangle, in rows along its longest side. Random points would leave gaps."""
    side_T3 = np.linalg.norm(np.roll(corners_T33, -1, 1) - corners_T33, axis=2)
    order_T3 = (side_T3.argmax(1)[:, None] + np.arange(3)) % 3
    corners_T33 = np.take_along_axis(corners_T33, order_T3[..., None], 1)
    base_T = side_T3.max(1).clip(1e-9)
    height_T = 2 * np.linalg.norm(area_vectors(corners_T33), axis=1) / base_T
    columns_T = (base_T // _SAMPLE_SPACING_M).astype(np.int64) + 1
    rows_T = (height_T // _SAMPLE_SPACING_M).astype(np.int64) + 1
    first_T = np.append(0, np.cumsum(columns_T * rows_T))
    for start in range(0, first_T[-1], _CHUNK_POINTS):
        point_P = np.arange(start, min(start + _CHUNK_POINTS, first_T[-1]))
        triangle_P = np.searchsorted(first_T, point_P, "right") - 1
        row_P, column_P = np.divmod(point_P - first_T[triangle_P], columns_T[triangle_P])
        along_P1 = ((column_P + 0.5) / columns_T[triangle_P]).astype(np.float32)[:, None]
        inward_P1 = ((row_P + 0.5) / rows_T[triangle_P]).astype(np.float32)[:, None]
        left_P3, right_P3, tip_P3 = corners_T33[triangle_P].transpose(1, 0, 2)
        base_P3 = left_P3 + along_P1 * (right_P3 - left_P3)
        yield base_P3 + inward_P1 * (tip_P3 - base_P3)
