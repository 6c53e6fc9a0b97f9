"""Draws one triangle into the z-buffer. kernels.py describes the coordinates."""

from typing import Any

from numba.extending import overload

from habitat_sdb.vision.raster import shading
from habitat_sdb.vision.raster.kernels import (
    EDGE_SLACK_PIXELS,
    HALF,
    HUGE,
    INVERSE_DEPTH_SCALE,
    ONE,
    OPTIONS,
    ZERO,
    Array,
    Vector,
    corners_of,
    cross,
    device_function,
    dot,
    f32,
    i64,
    index,
    minus,
    pixel_range,
    sides_outside,
)
from habitat_sdb.vision.raster.shading import CLEAR


def keep_nearest(zbuffer: Array, y: Any, x: Any, fragment: Any) -> None:
    """Keeps the nearer fragment. CPU threads never share a frame, but gpu.py swaps in an atomic version."""
    zbuffer[y, x] = max(zbuffer[y, x], fragment)


@overload(keep_nearest, target="cpu", jit_options={"forceinline": True, **OPTIONS}, strict=False)
def _keep_nearest_on_cpu(zbuffer: Array, y: Any, x: Any, fragment: Any) -> Any:
    return keep_nearest


@device_function
def _edge_bound(edge: Vector) -> Vector:
    """Returns an edge as a bound on x in each row: 1 for a left bound or else -1, its slope in y, and its offset."""
    size = abs(edge[0]) + abs(edge[1])
    along_x = edge[0] if abs(edge[0]) > f32(1e-7) * size else f32(1e-7) * size + f32(1e-20)
    scale = -ONE / along_x
    return (ONE if along_x > ZERO else -ONE), edge[1] * scale, (edge[2] + EDGE_SLACK_PIXELS * size) * scale


@device_function
def _narrow(left: Any, right: Any, bound: Vector, y: Any) -> tuple[Any, Any]:
    x = bound[1] * y + bound[2]
    return max(left, x if bound[0] > ZERO else -HUGE), min(right, HUGE if bound[0] > ZERO else x)


@device_function
def draw_triangle(scene: Any, triangle: Any, camera: Array, zbuffer: Array, lane: Any, limit: Any) -> bool:
    """Fills this thread's pixels of a triangle. `lane` is their first row, row step, first column and column step.

    Returns False, having drawn nothing, when its bounds hold more than `limit` pixels.
    """
    corners, uvs, texture_of, textures, texels, max_transparency = scene
    height, width = zbuffer.shape
    a, b, c = corners_of(corners, triangle, camera)
    ab = minus(b, a)
    ac = minus(c, a)
    normal = cross(ab, ac)
    volume = dot(a, normal)
    if volume <= ZERO:
        return True
    if sides_outside(a, width, height) & sides_outside(b, width, height) & sides_outside(c, width, height):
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
        x0, x1 = pixel_range(min(xa, xb, xc), max(xa, xb, xc), width)
        y0, y1 = pixel_range(min(ya, yb, yc), max(ya, yb, yc), height)
    if x0 >= x1 or y0 >= y1:
        return True
    if (x1 - x0) * (y1 - y0) > limit:
        return False

    # Crossing a corner with an edge, rather than with another corner, keeps small triangles precise.
    first = _edge_bound(cross(a, ab))
    second = _edge_bound(cross(ac, a))
    third = _edge_bound(cross(b, minus(c, b)))
    scale = INVERSE_DEPTH_SCALE / volume
    inverse_depth_per_x = normal[0] * scale
    number = index(texture_of[index(triangle)])
    cutoff = max_transparency[0, number]
    for y in range(y0 + lane[0], y1, lane[1]):
        left, right = _narrow(f32(x0) - HALF, f32(x1) - HALF, first, f32(y))
        left, right = _narrow(left, right, second, f32(y))
        left, right = _narrow(left, right, third, f32(y))
        if left > right:
            continue
        row_inverse_depth = (normal[1] * f32(y) + normal[2]) * scale
        first_x = i64(left + ONE) + lane[2]
        end_x = i64(right + ONE)
        # Opaque triangles have a loop of their own, which stays small enough to vectorise.
        if cutoff == CLEAR:
            for x in range(first_x, end_x, lane[3]):
                inverse_depth = row_inverse_depth + inverse_depth_per_x * f32(x)
                if ONE <= inverse_depth <= INVERSE_DEPTH_SCALE:
                    keep_nearest(zbuffer, index(y), index(x), i64(inverse_depth) << 32 | triangle)
            continue
        planes = shading.texture_planes(corners, uvs, triangle, camera)
        for x in range(first_x, end_x, lane[3]):
            inverse_depth = row_inverse_depth + inverse_depth_per_x * f32(x)
            if ONE <= inverse_depth <= INVERSE_DEPTH_SCALE and i64(inverse_depth) >= zbuffer[index(y), index(x)] >> 32:
                colour = shading.sample_texture(texels, textures[number], planes, x, y)
                if colour >> 24 & 255 <= cutoff:
                    keep_nearest(zbuffer, index(y), index(x), i64(inverse_depth) << 32 | triangle)
    return True
