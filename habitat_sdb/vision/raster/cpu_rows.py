"""Shading's steps over a row of pixels at a time. Shapes: all scratch arrays are flat, a field after a field.

With fields at constant offsets, the compiler can prove that a loop's reads and writes never overlap, and vectorises it.
"""

from typing import Any

import numpy as np

from habitat_sdb.vision.raster import shading
from habitat_sdb.vision.raster.kernels import Array, f32, index, shared
from habitat_sdb.vision.raster.shading import HEIGHT, LAST_LEVEL, LEVELS, WIDTH, WRAP_U, WRAP_V, i32

ROW = 256
_LANES = 8
_FIELD = ROW + _LANES
_U, _V, _FOOTPRINT = range(3)
_TEXTURE, _WIDTH, _HEIGHT, _LAST, _SHARE, _FINE = range(6)
# Within each of the two levels:
_LEVEL, _FIRST, _STRIDE, _ACROSS, _DOWN, _TEXELS = range(6)
_COARSE = _FINE + _TEXELS + 4
_FIELDS = _COARSE + _TEXELS + 4


def scratch() -> tuple[np.ndarray, np.ndarray]:
    return np.empty(3 * _FIELD, np.float32), np.empty(_FIELDS * _FIELD, np.int32)


@shared
def _at(field: Any, place: Any) -> Any:
    return index(field * _FIELD + place)


@shared
def _fetch(ints: Array, level: Any, place: Any, texels: Array, first: Any, stride: Any) -> None:
    four = shading.four_texels(texels, first, stride)
    ints[_at(level + _TEXELS, place)] = four[0]
    ints[_at(level + _TEXELS + 1, place)] = four[1]
    ints[_at(level + _TEXELS + 2, place)] = four[2]
    ints[_at(level + _TEXELS + 3, place)] = four[3]


@shared
def _blended(ints: Array, level: Any, place: Any) -> Any:
    upper = ints[_at(level + _TEXELS, place)], ints[_at(level + _TEXELS + 1, place)]
    lower = ints[_at(level + _TEXELS + 2, place)], ints[_at(level + _TEXELS + 3, place)]
    return shading.bilinear(upper + lower, ints[_at(level + _ACROSS, place)], ints[_at(level + _DOWN, place)])


@shared
def _locate_runs(scene: Any, camera: Array, keys: Array, y: Any, left: Any, reals: Array, ints: Array) -> None:
    """Each run of one triangle is filled in whole vectors; the next run overwrites what spills over."""
    corners, uvs, texture_of, textures, _, _ = scene
    start = 0
    while start < len(keys):
        # An empty pixel passes as triangle 0, and is blanked at the end.
        triangle = keys[index(start)] & 0xFFFFFFFF
        end = start + 1
        while end < len(keys) and keys[index(end)] & 0xFFFFFFFF == triangle:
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
                u, v, footprint = shading.locate(planes, size, wraps, f32(i32(left + place)), f32(y))
                reals[_at(_U, place)] = u
                reals[_at(_V, place)] = v
                reals[_at(_FOOTPRINT, place)] = footprint
            for lane in range(_LANES):
                place = first + lane
                ints[_at(_TEXTURE, place)] = number
                ints[_at(_LAST, place)] = last
                ints[_at(_WIDTH, place)] = width
                ints[_at(_HEIGHT, place)] = height
        start = end


@shared
def _place_tap(reals: Array, ints: Array, field: Any, place: Any, level: Any) -> None:
    u = reals[_at(_U, place)]
    v = reals[_at(_V, place)]
    first, stride, across, down = shading.tap(u, v, ints[_at(_WIDTH, place)], ints[_at(_HEIGHT, place)], level)
    ints[_at(field + _LEVEL, place)] = level
    ints[_at(field + _FIRST, place)] = first
    ints[_at(field + _STRIDE, place)] = stride
    ints[_at(field + _ACROSS, place)] = across
    ints[_at(field + _DOWN, place)] = down


@shared
def _fetch_level(scene: Any, ints: Array, field: Any, place: Any) -> None:
    start = scene[3][index(ints[_at(_TEXTURE, place)]), index(LEVELS + ints[_at(field + _LEVEL, place)])]
    _fetch(ints, field, place, scene[4], start + ints[_at(field + _FIRST, place)], ints[_at(field + _STRIDE, place)])


@shared
def shade(scene: Any, camera: Array, keys: Array, colours: Array, y: Any, left: Any, reals: Array, ints: Array) -> None:
    """`keys` and `colours` are at most ROW pixels of row y, from column `left`."""
    count = min(len(keys), ROW)
    _locate_runs(scene, camera, keys, y, left, reals, ints)
    for place in range(count):
        fine, coarse, share = shading.mip_levels(reals[_at(_FOOTPRINT, place)], ints[_at(_LAST, place)])
        ints[_at(_SHARE, place)] = share
        _place_tap(reals, ints, _FINE, place, fine)
        _place_tap(reals, ints, _COARSE, place, coarse)
    for place in range(count):
        _fetch_level(scene, ints, _FINE, place)
        _fetch_level(scene, ints, _COARSE, place)
    for place in range(count):
        colour = shading.trilinear(
            _blended(ints, _FINE, place), _blended(ints, _COARSE, place), ints[_at(_SHARE, place)]
        )
        colours[index(place)] = colour if keys[index(place)] else i32(0)
    if scene[1].shape[1] > 6:
        for place in range(count):
            triangle = keys[index(place)] & 0xFFFFFFFF
            colours[place] = shading.tinted(colours[place], scene[0], scene[1], triangle, camera, left + place, y)


@shared
def resample(faces: Array, face_size: Any, taps: Array, rgb: Array, ints: Array) -> None:
    """At most ROW taps."""
    count = min(len(taps), ROW)
    for place in range(count):
        _fetch(ints, 0, place, faces, shading.cube_tap(taps[index(place)])[0], face_size)
    for place in range(count):
        _, ints[_at(_ACROSS, place)], ints[_at(_DOWN, place)] = shading.cube_tap(taps[index(place)])
    for place in range(count):
        shading.put_rgb(rgb, place, _blended(ints, 0, place))
