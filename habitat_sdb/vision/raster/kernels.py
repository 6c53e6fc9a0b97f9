"""What the rasteriser does to one cluster, triangle or tile.

These are plain functions, which numba compiles into the CPU's and CUDA's drivers alike. A camera is 12
floats: its position, then a matrix that takes a world offset to (x z, y z, z), where x and y are in pixels and
z is in units of the near distance. With corners a, b, c in those coordinates and a pixel's ray d = (x, y, 1),
d.(b x c), d.(c x a) and d.(a x b) are both the inside test and the perspective-correct weights, so nothing is
clipped. Each pixel keeps one 64-bit key: its nearness (1 / z) above its triangle's index; 0 is empty.
"""

import math
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

# Numba widens a bare literal to float64, which is slow on a GPU, and checks signed indices for wrapping.
f32 = np.float32
i64 = np.int64
index = np.uint64
ZERO = f32(0)
HALF = f32(0.5)
ONE = f32(1)
TWO = f32(2)
HUGE = f32(1e30)

CLUSTER = 64
TILE = 16
# Clusters are drawn in shells of growing distance (metres), so that near walls hide most of the far ones.
SHELLS = (f32(-1), f32(2.5), f32(5), f32(10), HUGE)

NEARNESS_SCALE = f32(2**30)
_EDGE_SLACK_PIXELS = f32(0.004)  # neighbours overlap by this much, so that rounding leaves no cracks

Array = Any
Vector = tuple[Any, Any, Any]

OPTIONS = {"fastmath": {"contract", "arcp", "nsz", "nnan", "ninf"}, "error_model": "numpy", "_nrt": False}
shared = register_jitable(forceinline=True, **OPTIONS)


def keep_nearest(keys: Array, y: Any, x: Any, key: Any) -> None:
    """The one step that differs by device: CPU threads never share a frame, but gpu.py makes this atomic."""
    keys[y, x] = max(keys[y, x], key)


@overload(keep_nearest, target="cpu", jit_options={"forceinline": True, **OPTIONS}, strict=False)
def _keep_nearest_on_cpu(keys: Array, y: Any, x: Any, key: Any) -> Any:
    return keep_nearest


@shared
def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@shared
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@shared
def dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@shared
def three(values: Array, first: Any) -> Vector:
    return values[index(first)], values[index(first + 1)], values[index(first + 2)]


@shared
def _project(camera: Array, point: Vector) -> Vector:
    offset = minus(point, three(camera, 0))
    return dot(three(camera, 3), offset), dot(three(camera, 6), offset), dot(three(camera, 9), offset)


@shared
def corners_of(corners: Array, triangle: Any, camera: Array) -> tuple[Vector, Vector, Vector]:
    """Reversed, so that a front face's a.(b x c) is positive."""
    row = corners[index(triangle)]
    return (
        _project(camera, three(row, 0)),
        _project(camera, three(row, 6)),
        _project(camera, three(row, 3)),
    )


@shared
def _sides_outside(point: Vector, width: Any, height: Any) -> Any:
    x, y, z = point
    sides = i64(x < -z) | i64(x > f32(width) * z) << 1 | i64(y < -z) << 2 | i64(y > f32(height) * z) << 3
    return sides | i64(z < ONE) << 4


@shared
def _pixel_range(low: Any, high: Any, size: Any) -> tuple[Any, Any]:
    """The pixels whose centres lie between two coordinates, as a half-open range."""
    low = min(max(low - _EDGE_SLACK_PIXELS, -HALF), f32(size))
    high = min(max(high + _EDGE_SLACK_PIXELS, -HALF), f32(size) - HALF)
    return i64(low + ONE), i64(high + ONE)


@shared
def cluster_is_visible(box: Array, camera: Array, tiles: Array, shell: Any, width: Any, height: Any) -> bool:
    """Whether a box lies in this shell, in the frustum, and not behind what is already drawn."""
    squared = ZERO
    for axis in range(3):
        gap = max(box[axis] - camera[axis], camera[axis] - box[axis + 3], ZERO)
        squared += gap * gap
    if not SHELLS[shell] < f32(math.sqrt(squared)) <= SHELLS[shell + 1]:
        return False
    outside = 31
    left = HUGE
    right = -HUGE
    top = HUGE
    bottom = -HUGE
    nearest = HUGE
    for corner in range(8):
        env = box[(corner & 1) * 3], box[1 + (corner >> 1 & 1) * 3], box[2 + (corner >> 2) * 3]
        point = _project(camera, env)
        outside &= _sides_outside(point, width, height)
        nearness = ONE / max(point[2], ONE)
        left = min(left, point[0] * nearness)
        right = max(right, point[0] * nearness)
        top = min(top, point[1] * nearness)
        bottom = max(bottom, point[1] * nearness)
        nearest = min(nearest, point[2])
    if outside:
        return False
    x0 = 0
    x1 = width
    y0 = 0
    y1 = height
    key = i64(1) << 62
    if nearest > ONE:
        x0, x1 = _pixel_range(left, right, width)
        y0, y1 = _pixel_range(top, bottom, height)
        key = i64(f32(1.001) * NEARNESS_SCALE / nearest) << 32
    if x0 >= x1 or y0 >= y1:
        return False
    for row in range(y0 // TILE, (y1 - 1) // TILE + 1):
        for column in range(x0 // TILE, (x1 - 1) // TILE + 1):
            if tiles[index(row), index(column)] <= key:
                return True
    return False


@shared
def find_farthest(keys: Array, tiles: Array, row: Any, column: Any) -> None:
    farthest = i64(1) << 62
    for y in range(row * TILE, min((row + 1) * TILE, keys.shape[0])):
        for x in range(column * TILE, min((column + 1) * TILE, keys.shape[1])):
            farthest = min(farthest, keys[index(y), index(x)])
    tiles[row, column] = farthest


@shared
def _edge_bound(edge: Vector) -> Vector:
    """An edge as a bound on x in each row: (1 for a left bound, else -1; slope in y; offset)."""
    size = abs(edge[0]) + abs(edge[1])
    along_x = edge[0] if abs(edge[0]) > f32(1e-7) * size else f32(1e-7) * size + f32(1e-20)
    scale = -ONE / along_x
    return (ONE if along_x > ZERO else -ONE), edge[1] * scale, (edge[2] + _EDGE_SLACK_PIXELS * size) * scale


@shared
def _narrow(left: Any, right: Any, bound: Vector, y: Any) -> tuple[Any, Any]:
    x = bound[1] * y + bound[2]
    return max(left, x if bound[0] > ZERO else -HUGE), min(right, HUGE if bound[0] > ZERO else x)


@shared
def draw_triangle(corners: Array, triangle: Any, camera: Array, keys: Array, lane: Any, limit: Any) -> bool:
    """Fills this thread's share, `lane` = (first row, row step, first column, column step), of a triangle.

    Returns False, having drawn nothing, when its bounds hold more than `limit` pixels.
    """
    height, width = keys.shape
    a, b, c = corners_of(corners, triangle, camera)
    ab = minus(b, a)
    ac = minus(c, a)
    normal = cross(ab, ac)
    volume = dot(a, normal)
    if volume <= ZERO:
        return True
    if _sides_outside(a, width, height) & _sides_outside(b, width, height) & _sides_outside(c, width, height):
        return True
    x0 = 0
    x1 = width
    y0 = 0
    y1 = height
    if min(a[2], b[2], c[2]) > HALF:
        xa = a[0] / a[2]
        xb = b[0] / b[2]
        xc = c[0] / c[2]
        ya = a[1] / a[2]
        yb = b[1] / b[2]
        yc = c[1] / c[2]
        x0, x1 = _pixel_range(min(xa, xb, xc), max(xa, xb, xc), width)
        y0, y1 = _pixel_range(min(ya, yb, yc), max(ya, yb, yc), height)
    if x0 >= x1 or y0 >= y1:
        return True
    if (x1 - x0) * (y1 - y0) > limit:
        return False

    # Crossing a corner with an edge, rather than with another corner, keeps small triangles precise.
    first = _edge_bound(cross(a, ab))
    second = _edge_bound(cross(ac, a))
    third = _edge_bound(cross(b, minus(c, b)))
    scale = NEARNESS_SCALE / volume
    nearness_per_x = normal[0] * scale
    for y in range(y0 + lane[0], y1, lane[1]):
        left, right = _narrow(f32(x0) - HALF, f32(x1) - HALF, first, f32(y))
        left, right = _narrow(left, right, second, f32(y))
        left, right = _narrow(left, right, third, f32(y))
        if left > right:
            continue
        row_nearness = (normal[1] * f32(y) + normal[2]) * scale
        for x in range(i64(left + ONE) + lane[2], i64(right + ONE), lane[3]):
            nearness = row_nearness + nearness_per_x * f32(x)
            if ONE <= nearness <= NEARNESS_SCALE:
                keep_nearest(keys, index(y), index(x), i64(nearness) << 32 | triangle)
    return True
