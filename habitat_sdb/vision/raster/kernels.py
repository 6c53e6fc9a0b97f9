"""What the rasteriser does to one cluster, triangle, tile or run of pixels.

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
f32, i64, index = np.float32, np.int64, np.uint64
ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)
HUGE = f32(1e30)

CLUSTER = 64
TILE = 16
REPEAT, CLAMP, MIRROR = 0, 1, 2
# Clusters are drawn in shells of growing distance (metres), so that near walls hide most of the far ones.
SHELLS = (f32(-1), f32(2.5), f32(5), f32(10), HUGE)

_NEARNESS_SCALE = f32(2**30)
_EDGE_SLACK_PIXELS = f32(0.004)  # neighbours overlap by this much, so that rounding leaves no cracks
_LANES = 0xFF00FF00FF

Array = Any
Vector = tuple[Any, Any, Any]

_OPTIONS = {"fastmath": {"contract", "arcp", "nsz", "nnan", "ninf"}, "error_model": "numpy", "_nrt": False}
shared = register_jitable(forceinline=True, **_OPTIONS)


def keep_nearest(keys: Array, y: Any, x: Any, key: Any) -> None:
    """The one step that differs by device: CPU threads never share a frame, but gpu.py makes this atomic."""
    keys[y, x] = max(keys[y, x], key)


@overload(keep_nearest, target="cpu", jit_options={"forceinline": True, **_OPTIONS}, strict=False)
def _keep_nearest_on_cpu(keys: Array, y: Any, x: Any, key: Any) -> Any:
    return keep_nearest


@shared
def _minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@shared
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@shared
def _dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@shared
def _mix(a: Vector, weight_a: Any, b: Vector, weight_b: Any) -> Vector:
    return (
        a[0] * weight_a + b[0] * weight_b,
        a[1] * weight_a + b[1] * weight_b,
        a[2] * weight_a + b[2] * weight_b,
    )


@shared
def _three(values: Array, first: Any) -> Vector:
    return values[index(first)], values[index(first + 1)], values[index(first + 2)]


@shared
def _project(camera: Array, point: Vector) -> Vector:
    offset = _minus(point, _three(camera, 0))
    return _dot(_three(camera, 3), offset), _dot(_three(camera, 6), offset), _dot(_three(camera, 9), offset)


@shared
def _corners(corners: Array, triangle: Any, camera: Array) -> tuple[Vector, Vector, Vector]:
    """Reversed, so that a front face's a.(b x c) is positive."""
    row = corners[index(triangle)]
    return (
        _project(camera, _three(row, 0)),
        _project(camera, _three(row, 6)),
        _project(camera, _three(row, 3)),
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
    left, right, top, bottom, nearest = HUGE, -HUGE, HUGE, -HUGE, HUGE
    for corner in range(8):
        world = box[(corner & 1) * 3], box[1 + (corner >> 1 & 1) * 3], box[2 + (corner >> 2) * 3]
        point = _project(camera, world)
        outside &= _sides_outside(point, width, height)
        nearness = ONE / max(point[2], ONE)
        left, right = min(left, point[0] * nearness), max(right, point[0] * nearness)
        top, bottom = min(top, point[1] * nearness), max(bottom, point[1] * nearness)
        nearest = min(nearest, point[2])
    if outside:
        return False
    x0, x1, y0, y1, key = 0, width, 0, height, i64(1) << 62
    if nearest > ONE:
        x0, x1 = _pixel_range(left, right, width)
        y0, y1 = _pixel_range(top, bottom, height)
        key = i64(f32(1.001) * _NEARNESS_SCALE / nearest) << 32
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
    a, b, c = _corners(corners, triangle, camera)
    ab, ac = _minus(b, a), _minus(c, a)
    normal = _cross(ab, ac)
    volume = _dot(a, normal)
    if volume <= ZERO:
        return True
    if _sides_outside(a, width, height) & _sides_outside(b, width, height) & _sides_outside(c, width, height):
        return True
    x0, x1, y0, y1 = 0, width, 0, height
    if min(a[2], b[2], c[2]) > HALF:
        xa, xb, xc = a[0] / a[2], b[0] / b[2], c[0] / c[2]
        ya, yb, yc = a[1] / a[2], b[1] / b[2], c[1] / c[2]
        x0, x1 = _pixel_range(min(xa, xb, xc), max(xa, xb, xc), width)
        y0, y1 = _pixel_range(min(ya, yb, yc), max(ya, yb, yc), height)
    if x0 >= x1 or y0 >= y1:
        return True
    if (x1 - x0) * (y1 - y0) > limit:
        return False

    # Crossing a corner with an edge, rather than with another corner, keeps small triangles precise.
    first, second = _edge_bound(_cross(a, ab)), _edge_bound(_cross(ac, a))
    third = _edge_bound(_cross(b, _minus(c, b)))
    scale = _NEARNESS_SCALE / volume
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
            if ONE <= nearness <= _NEARNESS_SCALE:
                keep_nearest(keys, index(y), index(x), i64(nearness) << 32 | triangle)
    return True


@shared
def _spread(colour: Any) -> Any:
    """0x00BBGGRR as three 16-bit lanes, so that one multiplication blends all of them."""
    return (i64(colour) | i64(colour) << 24) & _LANES


@shared
def _blend(a: Any, b: Any, weight: Any) -> Any:
    return (a * (256 - weight) + b * weight + 0x8000800080) >> 8 & _LANES


@shared
def _bilinear(pixels: Array, top: Any, bottom: Any, left: Any, right: Any, across: Any, down: Any) -> Any:
    upper = _blend(_spread(pixels[index(top + left)]), _spread(pixels[index(top + right)]), across)
    lower = _blend(_spread(pixels[index(bottom + left)]), _spread(pixels[index(bottom + right)]), across)
    return _blend(upper, lower, down)


@shared
def _wrapped(coordinate: Any, mode: Any) -> Any:
    if mode == MIRROR:
        coordinate = ONE - abs(coordinate - TWO * f32(math.floor(coordinate * HALF)) - ONE)
    elif mode == REPEAT:
        coordinate -= f32(math.floor(coordinate))
    return coordinate


@shared
def _fixed_point(coordinate: Any, mode: Any) -> Any:
    """In [0, 2^24]. The integer clamp keeps even a NaN inside the texture."""
    return min(max(i64(_wrapped(coordinate, mode) * f32(2**24)), 0), 1 << 24)


@shared
def _texel_pair(coordinate: Any, size: Any, mode: Any) -> Vector:
    position = (coordinate * size >> 16) - 128
    low, high = position >> 8, (position >> 8) + 1
    if low < 0:
        low = size - 1 if mode == REPEAT else 0
    if high >= size:
        high = 0 if mode == REPEAT else size - 1
    return low, high, position & 255


@shared
def _sample(texels: Array, texture: Array, level: Any, u: Any, v: Any) -> Any:
    """A texture's row is: width, height, the two wrap modes, the last level, then where each level starts."""
    width, height = max(texture[0] >> level, 1), max(texture[1] >> level, 1)
    left, right, across = _texel_pair(u, width, texture[2])
    top, bottom, down = _texel_pair(v, height, texture[3])
    start = texture[index(5 + level)]
    return _bilinear(texels, start + top * width, start + bottom * width, left, right, across, down)


@shared
def shade_run(scene: Any, camera: Array, keys: Array, colours: Array, y: Any, start: Any, stop: Any) -> Any:
    """Textures the pixels from `start` that show one triangle, and returns where they end."""
    corners, uvs, texture_of, textures, texels = scene
    keys_row, colours_row = keys[index(y)], colours[index(y)]
    if keys_row[index(start)] == 0:
        colours_row[index(start)] = 0
        return start + 1
    triangle = keys_row[index(start)] & 0xFFFFFFFF
    a, b, c = _corners(corners, triangle, camera)
    ab, ac = _minus(b, a), _minus(c, a)
    total, toward_b, toward_c = _cross(ab, ac), _cross(ac, a), _cross(a, ab)
    uv, texture = uvs[index(triangle)], textures[index(texture_of[index(triangle)])]
    u_plane = _mix(toward_b, uv[4] - uv[0], toward_c, uv[2] - uv[0])
    v_plane = _mix(toward_b, uv[5] - uv[1], toward_c, uv[3] - uv[1])
    width, height = f32(texture[0]), f32(texture[1])

    x = start
    while x < stop and keys_row[index(x)] != 0 and keys_row[index(x)] & 0xFFFFFFFF == triangle:
        ray = f32(x), f32(y), ONE
        scale = ONE / _dot(total, ray)
        du, dv = _dot(u_plane, ray) * scale, _dot(v_plane, ray) * scale
        u_per_x, u_per_y = (u_plane[0] - du * total[0]) * width, (u_plane[1] - du * total[1]) * width
        v_per_x, v_per_y = (v_plane[0] - dv * total[0]) * height, (v_plane[1] - dv * total[1]) * height
        u_per_x, u_per_y, v_per_x, v_per_y = (
            u_per_x * scale,
            u_per_y * scale,
            v_per_x * scale,
            v_per_y * scale,
        )
        footprint = max(u_per_x * u_per_x + v_per_x * v_per_x, u_per_y * u_per_y + v_per_y * v_per_y)
        # A float's bits are a piecewise-linear log2: this is the mip level, in 256ths.
        level = (i64(f32(footprint).view(np.int32)) - 0x3F800000) >> 16
        level = min(max(level, 0), texture[4] << 8)
        u, v = _fixed_point(uv[0] + du, texture[2]), _fixed_point(uv[1] + dv, texture[3])
        lanes = _sample(texels, texture, level >> 8, u, v)
        if level & 255:
            lanes = _blend(lanes, _sample(texels, texture, (level >> 8) + 1, u, v), level & 255)
        colours_row[index(x)] = (lanes | lanes >> 24) & 0xFFFFFF
        x += 1
    return x


@shared
def resample_pixel(faces: Array, face_size: Any, taps: Array, rgb: Array, pixel: Any) -> None:
    """A tap is the index of the upper-left source pixel above two 8-bit blend weights."""
    tap = taps[index(pixel)]
    lanes = _bilinear(faces, tap >> 16, (tap >> 16) + face_size, 0, 1, tap >> 8 & 255, tap & 255)
    rgb[index(3 * pixel)] = lanes & 255
    rgb[index(3 * pixel + 1)] = lanes >> 32
    rgb[index(3 * pixel + 2)] = lanes >> 16 & 255
