"""Runs the rasteriser's kernels on CPU threads, a frame to a thread."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from habitat_sdb.vision.raster import cpu_rows, kernels, shading, triangles
from habitat_sdb.vision.raster.cpu_rows import ROW
from habitat_sdb.vision.raster.kernels import CLUSTER, SHELLS, TILE, Array
from habitat_sdb.vision.scene import Scene

_RESAMPLE_CHUNK = 1 << 18


def _jit(function: Callable[..., int]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, **kernels.OPTIONS)
    except RuntimeError:
        # Numba found no folder that it may write its cache to.
        return numba.njit(function, nogil=True, **kernels.OPTIONS)


def _compile(checksum: int) -> tuple[Any, ...]:
    """Returns the compiled loops. Numba's disk cache watches only this file, so the checksum stands in for the rest."""

    @_jit
    def draw_frame(scene: Any, boxes: Array, camera: Array, zbuffer: Array, tiles: Array) -> int:
        height, width = zbuffer.shape
        for shell in range(len(SHELLS) - 1):
            drew = False
            for cluster in range(len(boxes)):
                if kernels.cluster_is_visible(boxes[cluster], camera, tiles, shell, width, height):
                    drew = True
                    for triangle in range(cluster * CLUSTER, min((cluster + 1) * CLUSTER, len(scene[0]))):
                        triangles.draw_triangle(scene, triangle, camera, zbuffer, (0, 1, 0, 1), width * height)
            if drew and shell < len(SHELLS) - 2:
                for row in range(tiles.shape[0]):
                    for column in range(tiles.shape[1]):
                        kernels.find_farthest(zbuffer, tiles, row, column)
        return checksum

    @_jit
    def shade_frame(scene: Any, camera: Array, zbuffer: Array, colours: Array, floats: Array, ints: Array) -> int:
        for left in range(0, zbuffer.shape[1], ROW):
            for y in range(len(zbuffer)):
                cpu_rows.shade(
                    scene, camera, zbuffer[y, left : left + ROW], colours[y, left : left + ROW], y, left, floats, ints
                )
        return checksum

    @_jit
    def resample_range(faces: Array, face_size: int, taps: Array, rgb: Array, ints: Array) -> int:
        for start in range(0, len(taps), ROW):
            cpu_rows.resample(faces, face_size, taps[start:], rgb[3 * start :], ints)
        return checksum

    @_jit
    def find_skybox_taps(rotation: Array, rays: Array, face_size: int, taps: Array) -> int:
        for pixel in range(len(taps)):
            taps[pixel] = shading.skybox_tap(rotation, rays, pixel, face_size)
        return checksum

    return draw_frame, shade_frame, resample_range, find_skybox_taps


_draw_frame, _shade_frame, _resample_range, _find_skybox_taps = _compile(
    zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
)


def _on_threads(work: Callable[[int], object], count: int) -> None:
    # Plain threads rather than numba's pool, whose OpenMP would clash with PyTorch's and with forking.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(work, range(count)))


def draw(scenes: Sequence[Scene], cameras_F12: Tensor, height: int, width: int, shaded: bool = True) -> Tensor:
    """Returns (F, H, W) int32 colours or, if not `shaded`, scaled inverse depths."""
    # NumPy asks the kernel for huge pages, which makes fresh memory several times quicker to fill than PyTorch's.
    cameras = cameras_F12.numpy()
    colours = np.empty((len(scenes), height, width), np.int32)
    arrays = {id(scene): tuple(part.numpy() for part in scene) for scene in scenes}

    def draw_one(frame: int) -> None:
        parts = arrays[id(scenes[frame])]
        zbuffer = np.zeros((height, width), np.int64)
        tiles = np.zeros((-(-height // TILE), -(-width // TILE)), np.int64)
        _draw_frame(parts[:-1], parts[-1], cameras[frame], zbuffer, tiles)
        if shaded:
            _shade_frame(parts[:-1], cameras[frame], zbuffer, colours[frame], *cpu_rows.scratch())
        else:
            colours[frame] = zbuffer >> 32

    _on_threads(draw_one, len(scenes))
    return torch.from_numpy(colours)


def _resample(cubes: Sequence[Tensor], pixels: int, taps_of: Callable[[int, slice], Array]) -> Tensor:
    rgb_NP3 = np.empty((len(cubes), pixels, 3), np.uint8)

    def resample_chunk(task: int) -> None:
        chunk, cube = divmod(task, len(cubes))
        span = slice(chunk * _RESAMPLE_CHUNK, (chunk + 1) * _RESAMPLE_CHUNK)
        faces = cubes[cube].numpy()
        _resample_range(
            faces.ravel(), faces.shape[-1], taps_of(cube, span), rgb_NP3[cube, span].ravel(), cpu_rows.scratch()[1]
        )

    _on_threads(resample_chunk, len(cubes) * -(-pixels // _RESAMPLE_CHUNK))
    return torch.from_numpy(rgb_NP3)


def resample(faces_N6SS: Tensor, taps_P: Tensor) -> Tensor:
    return _resample(faces_N6SS.unbind(), len(taps_P), lambda cube, span: taps_P.numpy()[span])


def look_up(skyboxes: Sequence[Tensor], rotations_N9: Tensor, rays_P3: Tensor) -> Tensor:
    """Returns the (N, P, 3) RGB that the rays see in each skybox, which is (6, S, S) with a border."""

    def taps_of(cube: int, span: slice) -> Array:
        rays = rays_P3.numpy()[span]
        taps = np.empty(len(rays), np.int64)
        _find_skybox_taps(rotations_N9.numpy()[cube], rays.ravel(), skyboxes[cube].size(-1), taps)
        return taps

    return _resample(skyboxes, len(rays_P3), taps_of)
