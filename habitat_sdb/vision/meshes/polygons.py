"""Turns faces into triangles. Shapes: F faces, C corners of all faces, N corners of one face, T triangles."""

import numpy as np

from habitat_sdb.data.mesh import MAX_TRIANGLES


def check_triangle_count(count: int) -> None:
    if count > MAX_TRIANGLES:
        raise ValueError(f"it must have 1 to {MAX_TRIANGLES:,} triangles")


def gather(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns those rows, and refuses an index that is out of range."""
    if indices.size and not 0 <= indices.min() <= indices.max() < len(values):
        raise ValueError(f"a face names a vertex or texture coordinate that is not among its {len(values):,}")
    return values.take(indices, axis=0)


def triangulate(position_C3: np.ndarray, size_F: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each triangle's three corners, as indices into C, and its face. Faces' corners follow each other."""
    check_triangle_count(int(np.maximum(size_F - 2, 0).sum()))
    first_F = size_F.cumsum() - size_F
    triangles = [np.empty((0, 3), int)]
    for size in np.unique(size_F[size_F >= 3]):
        corner_FN = first_F[size_F == size, None] + np.arange(size)
        triangles += [corner_FN] if size == 3 else _split_polygons(position_C3, corner_FN)
    corner_T3 = np.concatenate(triangles)
    return corner_T3, np.arange(len(size_F)).repeat(size_F)[corner_T3[:, 0]]


def _split_polygons(position_C3: np.ndarray, corner_FN: np.ndarray) -> list[np.ndarray]:
    """Splits faces of one size into fans, and by ear clipping where a fan would fold over itself."""
    offset_FN3 = position_C3[corner_FN] - position_C3[corner_FN[:, :1]]
    fan_normals = np.cross(offset_FN3[:, 1:-1], offset_FN3[:, 2:])
    normal_F3 = fan_normals.sum(1)
    folded_F = (np.einsum("fnc,fc->fn", fan_normals, normal_F3) < 0).any(1)
    fan = [(0, corner, corner + 1) for corner in range(1, corner_FN.shape[1] - 1)]
    triangles = [corner_FN[~folded_F][:, fan].reshape(-1, 3)]
    for face in np.flatnonzero(folded_F):
        triangles.append(corner_FN[face][_clip_ears(offset_FN3[face], normal_F3[face])])
    return triangles


def _clip_ears(position_N3: np.ndarray, normal_3: np.ndarray) -> np.ndarray:
    import mapbox_earcut

    axis = np.abs(normal_3).argmax()
    flat_N2 = np.ascontiguousarray(position_N3[:, [(axis + 1) % 3, (axis + 2) % 3]], np.float64)
    corner_T3 = mapbox_earcut.triangulate_float64(flat_N2, np.array([len(flat_N2)], np.uint32)).reshape(-1, 3)
    # Earcut winds every result one way, whichever way the face was wound.
    area = np.linalg.det(flat_N2[corner_T3[:, 1:]] - flat_N2[corner_T3[:, :1]]).sum()
    return corner_T3 if area * normal_3[axis] > 0 else corner_T3[:, ::-1]


def group_by(key_T: np.ndarray) -> dict[int, np.ndarray]:
    """Returns, for each key, the indices of the triangles that have it."""
    order_T = key_T.argsort(kind="stable")
    keys, starts = np.unique(key_T[order_T], return_index=True)
    return dict(zip(keys.tolist(), np.split(order_T, starts)[1:], strict=True))
