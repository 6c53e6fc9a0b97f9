"""Finds a pixel's colour from its triangle, and resamples cube faces into views.

Each step is a small function of one pixel, with no branch and in 32 bits. CUDA chains them in a thread. A CPU runs each
over a row of pixels before the next, which lets the compiler use vector instructions.

Colours are 0xTTBBGGRR, where T is transparency.
Every mip level has a border of one texel, so a tap's neighbours need no wrapping.
"""

from typing import Any

import numpy as np

from habitat_sdb.vision.raster.kernels import (
    HALF,
    ONE,
    TWO,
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
    three,
)

i32 = np.int32
u32 = np.uint32
REPEAT = 0
CLAMP = 1
MIRROR = 2
# The transparency of a texel that hides nothing. An opaque one has 0.
CLEAR = 255
# A texture's row holds these, and then where each level starts.
WIDTH, HEIGHT, WRAP_U, WRAP_V, LAST_LEVEL, LEVELS = range(6)

_TWO_CHANNELS = u32(0x00FF00FF)
_ROUNDING = u32(0x00800080)


@device_function
def _mix(a: Vector, weight_a: Any, b: Vector, weight_b: Any) -> Vector:
    return a[0] * weight_a + b[0] * weight_b, a[1] * weight_a + b[1] * weight_b, a[2] * weight_a + b[2] * weight_b


@device_function
def _weight_planes(corners: Array, triangle: Any, camera: Array) -> tuple[Vector, Vector, Vector]:
    """Returns three planes. A ray dotted with them gives 1 / z, and the second and third corners' weights over z."""
    a, b, c = corners_of(corners, triangle, camera)
    ab = minus(b, a)
    ac = minus(c, a)
    total = cross(ab, ac)
    scale = ONE / dot(a, total)
    return _mix(total, scale, total, ZERO), _mix(cross(a, ab), scale, a, ZERO), _mix(cross(ac, a), scale, a, ZERO)


@device_function
def texture_planes(corners: Array, uvs: Array, triangle: Any, camera: Array) -> Any:
    """Returns planes for 1 / z and for the change in u and v over z, and then the first corner's u and v."""
    total, second, third = _weight_planes(corners, triangle, camera)
    uv = uvs[index(triangle)]
    return (
        total,
        _mix(second, uv[2] - uv[0], third, uv[4] - uv[0]),
        _mix(second, uv[3] - uv[1], third, uv[5] - uv[1]),
        uv[0],
        uv[1],
    )


@device_function
def _floor(value: Any) -> Any:
    """Rounds down. Numba has np.floor only for a CPU, where math.floor goes through 64 bits and stops vectorising."""
    truncated = f32(i32(value))
    return truncated - ONE if truncated > value else truncated


@device_function
def _wrapped(coordinate: Any, mode: Any) -> Any:
    mirrored = ONE - abs(coordinate - TWO * _floor(coordinate * HALF) - ONE)
    return coordinate - _floor(coordinate) if mode == REPEAT else mirrored if mode == MIRROR else coordinate


@device_function
def pixel_uv(planes: Any, size: Any, wraps: Any, x: Any, y: Any) -> Any:
    """Returns a pixel's u and v, and the square of how many texels it spans."""
    total, u_plane, v_plane, first_u, first_v = planes
    ray = x, y, ONE
    z = ONE / dot(total, ray)
    du = dot(u_plane, ray) * z
    dv = dot(v_plane, ray) * z
    across = size[0] * z
    down = size[1] * z
    u_per_x = (u_plane[0] - du * total[0]) * across
    u_per_y = (u_plane[1] - du * total[1]) * across
    v_per_x = (v_plane[0] - dv * total[0]) * down
    v_per_y = (v_plane[1] - dv * total[1]) * down
    footprint = max(u_per_x * u_per_x + v_per_x * v_per_x, u_per_y * u_per_y + v_per_y * v_per_y)
    return _wrapped(first_u + du, wraps[0]), _wrapped(first_v + dv, wraps[1]), footprint


@device_function
def mip_levels(footprint: Any, last: Any) -> Any:
    """Returns the two levels to blend, and the coarser one's weight in 256ths. A float's bits serve as its log2."""
    level = min(max(i32(i32(f32(footprint).view(np.int32) - 0x3F800000) >> 16), i32(0)), i32(last << 8))
    return i32(level >> 8), min(i32((level >> 8) + 1), i32(last)), i32(level & 255)


@device_function
def _fixed_point(coordinate: Any, size: Any) -> Any:
    """Returns a coordinate in 256ths of a texel from the border's centre. Even a NaN is clamped into the texture."""
    return min(max(i32(coordinate * f32(i32(size << 8)) + f32(128)), i32(128)), i32((size << 8) + 128))


@device_function
def tap(u: Any, v: Any, width: Any, height: Any, level: Any) -> Any:
    """Returns the upper-left texel within a level, the length of a row, and the weights across and down."""
    width = max(i32(u32(width) >> u32(level & 31)), i32(1))
    height = max(i32(u32(height) >> u32(level & 31)), i32(1))
    x = _fixed_point(u, width)
    y = _fixed_point(v, height)
    stride = i32(width + 2)
    return i32(i32(y >> 8) * stride + i32(x >> 8)), stride, i32(x & 255), i32(y & 255)


@device_function
def four_texels(texels: Array, first: Any, stride: Any) -> Any:
    below = i64(first) + stride
    return texels[index(first)], texels[index(i64(first) + 1)], texels[index(below)], texels[index(below + 1)]


@device_function
def _lerp(a: Any, b: Any, weight: Any) -> Any:
    """Interpolates two channels at once, which lie 16 bits apart."""
    return u32(u32(u32(a * u32(256 - weight)) + u32(b * u32(weight)) + _ROUNDING) >> u32(8) & _TWO_CHANNELS)


@device_function
def _bilinear_channels(four: Any, shift: Any, across: Any, down: Any) -> Any:
    a = u32(u32(four[0]) >> shift & _TWO_CHANNELS)
    b = u32(u32(four[1]) >> shift & _TWO_CHANNELS)
    c = u32(u32(four[2]) >> shift & _TWO_CHANNELS)
    d = u32(u32(four[3]) >> shift & _TWO_CHANNELS)
    return _lerp(_lerp(a, b, across), _lerp(c, d, across), down)


@device_function
def bilinear(four: Any, across: Any, down: Any) -> Any:
    """Blends four texels. Returns red packed with blue, and green packed with transparency."""
    return _bilinear_channels(four, u32(0), across, down), _bilinear_channels(four, u32(8), across, down)


@device_function
def trilinear(fine: Any, coarse: Any, coarse_weight: Any) -> Any:
    return i32(_lerp(fine[0], coarse[0], coarse_weight) | _lerp(fine[1], coarse[1], coarse_weight) << u32(8))


@device_function
def _sample_level(texels: Array, texture: Array, u: Any, v: Any, level: Any) -> Any:
    first, stride, across, down = tap(u, v, texture[WIDTH], texture[HEIGHT], level)
    return bilinear(four_texels(texels, texture[index(LEVELS + level)] + first, stride), across, down)


@device_function
def sample_texture(texels: Array, texture: Array, planes: Any, x: Any, y: Any) -> Any:
    """Returns the texture's colour at one pixel, by all the steps above."""
    size = f32(texture[WIDTH]), f32(texture[HEIGHT])
    u, v, footprint = pixel_uv(planes, size, (texture[WRAP_U], texture[WRAP_V]), f32(x), f32(y))
    fine, coarse, coarse_weight = mip_levels(footprint, texture[LAST_LEVEL])
    return trilinear(
        _sample_level(texels, texture, u, v, fine), _sample_level(texels, texture, u, v, coarse), coarse_weight
    )


@device_function
def apply_vertex_colours(colour: Any, corners: Array, uvs: Array, triangle: Any, camera: Array, x: Any, y: Any) -> Any:
    """Returns a pixel's colour times its corners' colours, which are stored after their texture coordinates."""
    total, second, third = _weight_planes(corners, triangle, camera)
    ray = (f32(x), f32(y), ONE)
    uv = uvs[index(triangle)]
    product = i64(colour) >> 24 << 24
    b = dot(second, ray) / dot(total, ray)
    c = dot(third, ray) / dot(total, ray)
    for shift in range(0, 24, 8):
        levels = f32(i32(uv[6]) >> shift & 255), f32(i32(uv[7]) >> shift & 255), f32(i32(uv[8]) >> shift & 255)
        tint = min(max(dot(levels, (ONE - b - c, b, c)) / f32(255), ZERO), ONE)
        product |= i32(f32(colour >> shift & 255) * tint + HALF) << shift
    return product


@device_function
def cube_tap(packed: Any) -> Any:
    """Unpacks a tap into the index of its upper-left source pixel and two 8-bit blend weights."""
    return packed >> 16, i32(packed >> 8 & 255), i32(packed & 255)


@device_function
def skybox_tap(rotation: Array, rays: Array, pixel: Any, size: Any) -> Any:
    """Returns a ray's tap in a Matterport skybox, whose bordered faces are up, back, left, front, right and down.

    `rotation` takes a ray to the skybox's right, down and forward.
    """
    ray = three(rays, 3 * pixel)
    x = dot(three(rotation, 0), ray)
    y = dot(three(rotation, 3), ray)
    z = dot(three(rotation, 6), ray)
    if abs(y) >= max(abs(x), abs(z)):
        face = 0 if y < ZERO else 5
        s = -x
        t = -z if y < ZERO else z
        reach = abs(y)
    elif abs(x) >= abs(z):
        face = 2 if x < ZERO else 4
        s = z if x < ZERO else -z
        t = y
        reach = abs(x)
    else:
        face = 1 if z < ZERO else 3
        s = -x if z < ZERO else x
        t = y
        reach = abs(z)
    first, _, across, down = tap(HALF + HALF * s / reach, HALF + HALF * t / reach, size - 2, size - 2, 0)
    return (face * size * size + first) << 16 | across << 8 | down


@device_function
def put_rgb(rgb: Array, pixel: Any, channels: Any) -> None:
    rgb[index(3 * pixel)] = channels[0]
    rgb[index(3 * pixel + 1)] = channels[1]
    rgb[index(3 * pixel + 2)] = channels[0] >> 16
