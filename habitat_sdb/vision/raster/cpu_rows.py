"""Runs shading's steps over a row of pixels at a time. The scratch arrays are flat, with one field after another.

With fields at constant offsets, the compiler can prove that a loop's reads and writes never overlap, and vectorises it.
"""

from typing import Any

import numpy as np

from habitat_sdb.vision.raster import shading
from habitat_sdb.vision.raster.kernels import Array, device_function, f32, index
from habitat_sdb.vision.raster.shading import HEIGHT, LAST_LEVEL, LEVELS, WIDTH, WRAP_U, WRAP_V, i32

ROW = 256
_LANES = 8
_FIELD = ROW + _LANES
_U, _V, _FOOTPRINT = range(3)
_TEXTURE, _WIDTH, _HEIGHT, _LAST, _COARSE_WEIGHT, _FINE = range(6)
# Within each of the two levels:
_LEVEL, _FIRST, _STRIDE, _ACROSS, _DOWN, _TEXELS = range(6)
_COARSE = _FINE + _TEXELS + 4
_FIELDS = _COARSE + _TEXELS + 4


def scratch() -> tuple[np.ndarray, np.ndarray]:
    return np.empty(3 * _FIELD, np.float32), np.empty(_FIELDS * _FIELD, np.int32)


@device_function
def _at(field: Any, place: Any) -> Any:
    return index(field * _FIELD + place)


@device_function
def _fetch(ints: Array, level: Any, place: Any, texels: Array, first: Any, stride: Any) -> None:
    four = shading.four_texels(texels, first, stride)
    ints[_at(level + _TEXELS, place)] = four[0]
    ints[_at(level + _TEXELS + 1, place)] = four[1]
    ints[_at(level + _TEXELS + 2, place)] = four[2]
    ints[_at(level + _TEXELS + 3, place)] = four[3]


@device_function
def _blended(ints: Array, level: Any, place: Any) -> Any:
    upper = ints[_at(level + _TEXELS, place)], ints[_at(level + _TEXELS + 1, place)]
    lower = ints[_at(level + _TEXELS + 2, place)], ints[_at(level + _TEXELS + 3, place)]
    return shading.bilinear(upper + lower, ints[_at(level + _ACROSS, place)], ints[_at(level + _DOWN, place)])


@device_function
def _fill_uv(scene: Any, camera: Array, zbuffer: Array, y: Any, left: Any, floats: Array, ints: Array) -> None:
    """Fills in each pixel's texture and coordinates.

    Each run of one triangle is filled in whole vectors, and the next run overwrites what spills over.
    """
    corners, uvs, texture_of, textures, _, _ = scene
    start = 0
    while start < len(zbuffer):
        # An empty pixel passes as triangle 0, and is blanked at the end.
        triangle = zbuffer[index(start)] & 0xFFFFFFFF
        end = start + 1
        while end < len(zbuffer) and zbuffer[index(end)] & 0xFFFFFFFF == triangle:
            end += 1
        planes = shading.texture_planes(corners, uvs, triangle, camera)
        number = texture_of[index(triangle)]
        texture = textures[index(number)]
        width = i32(texture[WIDTH])
        height = i32(texture[HEIGHT])
        last = i32(texture[LAST_LEVEL])
        wraps = (i32(texture[WRAP_U]), i32(texture[WRAP_V]))
        size = (f32(width), f32(height))
        for first in range(start, end, _LANES):
            for lane in range(_LANES):
                place = first + lane
                u, v, footprint = shading.pixel_uv(planes, size, wraps, f32(i32(left + place)), f32(y))
                floats[_at(_U, place)] = u
                floats[_at(_V, place)] = v
                floats[_at(_FOOTPRINT, place)] = footprint
            for lane in range(_LANES):
                place = first + lane
                ints[_at(_TEXTURE, place)] = number
                ints[_at(_LAST, place)] = last
                ints[_at(_WIDTH, place)] = width
                ints[_at(_HEIGHT, place)] = height
        start = end


@device_function
def _place_tap(floats: Array, ints: Array, field: Any, place: Any, level: Any) -> None:
    u = floats[_at(_U, place)]
    v = floats[_at(_V, place)]
    first, stride, across, down = shading.tap(u, v, ints[_at(_WIDTH, place)], ints[_at(_HEIGHT, place)], level)
    ints[_at(field + _LEVEL, place)] = level
    ints[_at(field + _FIRST, place)] = first
    ints[_at(field + _STRIDE, place)] = stride
    ints[_at(field + _ACROSS, place)] = across
    ints[_at(field + _DOWN, place)] = down


@device_function
def _fetch_level(scene: Any, ints: Array, field: Any, place: Any) -> None:
    start = scene[3][index(ints[_at(_TEXTURE, place)]), index(LEVELS + ints[_at(field + _LEVEL, place)])]
    _fetch(ints, field, place, scene[4], start + ints[_at(field + _FIRST, place)], ints[_at(field + _STRIDE, place)])


@device_function
def shade(
    scene: Any, camera: Array, zbuffer: Array, colours: Array, y: Any, left: Any, floats: Array, ints: Array
) -> None:
    """Colours at most ROW pixels of row y. `zbuffer` and `colours` start at column `left`."""
    count = min(len(zbuffer), ROW)
    _fill_uv(scene, camera, zbuffer, y, left, floats, ints)
    for place in range(count):
        fine, coarse, coarse_weight = shading.mip_levels(floats[_at(_FOOTPRINT, place)], ints[_at(_LAST, place)])
        ints[_at(_COARSE_WEIGHT, place)] = coarse_weight
        _place_tap(floats, ints, _FINE, place, fine)
        _place_tap(floats, ints, _COARSE, place, coarse)
    for place in range(count):
        _fetch_level(scene, ints, _FINE, place)
        _fetch_level(scene, ints, _COARSE, place)
    for place in range(count):
        colour = shading.trilinear(
            _blended(ints, _FINE, place), _blended(ints, _COARSE, place), ints[_at(_COARSE_WEIGHT, place)]
        )
        colours[index(place)] = colour if zbuffer[index(place)] else i32(0)
    if scene[1].shape[1] > 6:
        for place in range(count):
            triangle = zbuffer[index(place)] & 0xFFFFFFFF
            colours[place] = shading.apply_vertex_colours(
                colours[place], scene[0], scene[1], triangle, camera, left + place, y
            )


@device_function
def resample(faces: Array, face_size: Any, taps: Array, rgb: Array, ints: Array) -> None:
    """Writes the RGB of the first ROW taps, or of all if there are fewer."""
    count = min(len(taps), ROW)
    for place in range(count):
        _fetch(ints, 0, place, faces, shading.cube_tap(taps[index(place)])[0], face_size)
    for place in range(count):
        _, ints[_at(_ACROSS, place)], ints[_at(_DOWN, place)] = shading.cube_tap(taps[index(place)])
    for place in range(count):
        shading.put_rgb(rgb, place, _blended(ints, 0, place))
