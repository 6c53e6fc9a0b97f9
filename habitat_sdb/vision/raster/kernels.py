"""The rasteriser's vector arithmetic, and how it culls clusters of triangles.

These are plain functions, which numba compiles into the CPU's and CUDA's drivers alike. A camera is 12
floats: its position, then a matrix that takes a world offset to (x z, y z, z), where x and y are in pixels and
z is in units of the near distance. With corners a, b, c in those coordinates and a pixel's ray d = (x, y, 1),
d.(b x c), d.(c x a) and d.(a x b) are both the inside test and the perspective-correct weights, so nothing is
clipped. Each pixel keeps one 64-bit fragment: its 1 / z above its triangle's index; 0 is empty.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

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

INVERSE_DEPTH_SCALE = f32(2**30)
EDGE_SLACK_PIXELS = f32(0.004)  # neighbours overlap by this much, so that rounding leaves no cracks

Array = Any
Vector = tuple[Any, Any, Any]

OPTIONS = {"fastmath": {"contract", "arcp", "nsz", "nnan", "ninf"}, "error_model": "numpy", "_nrt": False}
device_function = register_jitable(forceinline=True, **OPTIONS)


@device_function
def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@device_function
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@device_function
def dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@device_function
def three(values: Array, first: Any) -> Vector:
    return values[index(first)], values[index(first + 1)], values[index(first + 2)]


@device_function
def _project(camera: Array, point: Vector) -> Vector:
    offset = minus(point, three(camera, 0))
    return dot(three(camera, 3), offset), dot(three(camera, 6), offset), dot(three(camera, 9), offset)


@device_function
def corners_of(corners: Array, triangle: Any, camera: Array) -> tuple[Vector, Vector, Vector]:
    """Returns a triangle's projected corners, reversed so that a front face's a.(b x c) is positive."""
    row = corners[index(triangle)]
    return (
        _project(camera, three(row, 0)),
        _project(camera, three(row, 6)),
        _project(camera, three(row, 3)),
    )


@device_function
def sides_outside(point: Vector, width: Any, height: Any) -> Any:
    x, y, z = point
    sides = i64(x < -z) | i64(x > f32(width) * z) << 1 | i64(y < -z) << 2 | i64(y > f32(height) * z) << 3
    return sides | i64(z < ONE) << 4


@device_function
def pixel_range(low: Any, high: Any, size: Any) -> tuple[Any, Any]:
    """Returns the pixels whose centres lie between two coordinates, as a half-open range."""
    low = min(max(low - EDGE_SLACK_PIXELS, -HALF), f32(size))
    high = min(max(high + EDGE_SLACK_PIXELS, -HALF), f32(size) - HALF)
    return i64(low + ONE), i64(high + ONE)


@device_function
def cluster_is_visible(box: Array, camera: Array, tiles: Array, shell: Any, width: Any, height: Any) -> bool:
    """Returns whether a box lies in this shell, in the frustum, and not behind what is already drawn."""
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
        outside &= sides_outside(point, width, height)
        inverse_depth = ONE / max(point[2], ONE)
        left = min(left, point[0] * inverse_depth)
        right = max(right, point[0] * inverse_depth)
        top = min(top, point[1] * inverse_depth)
        bottom = max(bottom, point[1] * inverse_depth)
        nearest = min(nearest, point[2])
    if outside:
        return False
    x0 = 0
    x1 = width
    y0 = 0
    y1 = height
    fragment = i64(1) << 62
    if nearest > ONE:
        x0, x1 = pixel_range(left, right, width)
        y0, y1 = pixel_range(top, bottom, height)
        fragment = i64(f32(1.001) * INVERSE_DEPTH_SCALE / nearest) << 32
    if x0 >= x1 or y0 >= y1:
        return False
    for row in range(y0 // TILE, (y1 - 1) // TILE + 1):
        for column in range(x0 // TILE, (x1 - 1) // TILE + 1):
            if tiles[index(row), index(column)] <= fragment:
                return True
    return False


@device_function
def find_farthest(zbuffer: Array, tiles: Array, row: Any, column: Any) -> None:
    farthest = i64(1) << 62
    for y in range(row * TILE, min((row + 1) * TILE, zbuffer.shape[0])):
        for x in range(column * TILE, min((column + 1) * TILE, zbuffer.shape[1])):
            farthest = min(farthest, zbuffer[index(y), index(x)])
    tiles[row, column] = farthest
