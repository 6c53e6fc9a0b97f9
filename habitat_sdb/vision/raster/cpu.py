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

from habitat_sdb.vision.raster import kernels
from habitat_sdb.vision.raster.kernels import CLUSTER, SHELLS, TILE, Array
from habitat_sdb.vision.scene import Scene

_RESAMPLE_CHUNK = 1 << 18


def _compile(kernels_checksum: int) -> tuple[Any, Any]:
    """Numba's disk cache watches only this file and the closure, so the checksum stands in for kernels.py."""
    jit = numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)

    @jit
    def draw_frame(scene: Any, boxes: Array, camera: Array, keys: Array, tiles: Array, colours: Array) -> int:
        height, width = keys.shape
        corners = scene[0]
        for shell in range(len(SHELLS) - 1):
            drew = False
            for cluster in range(len(boxes)):
                if kernels.cluster_is_visible(boxes[cluster], camera, tiles, shell, width, height):
                    drew = True
                    for triangle in range(cluster * CLUSTER, min((cluster + 1) * CLUSTER, len(corners))):
                        kernels.draw_triangle(corners, triangle, camera, keys, (0, 1, 0, 1), width * height)
            if drew and shell < len(SHELLS) - 2:
                for row in range(tiles.shape[0]):
                    for column in range(tiles.shape[1]):
                        kernels.find_farthest(keys, tiles, row, column)
        for y in range(height):
            x = 0
            while x < width:
                x = kernels.shade_run(scene, camera, keys, colours, y, x, width)
        return kernels_checksum

    @jit
    def resample_range(faces: Array, face_size: int, taps: Array, rgb: Array, start: int) -> int:
        for pixel in range(start, min(start + _RESAMPLE_CHUNK, len(taps))):
            kernels.resample_pixel(faces, face_size, taps, rgb, pixel)
        return kernels_checksum

    return draw_frame, resample_range


_draw_frame, _resample_range = _compile(zlib.crc32(Path(kernels.__file__).read_bytes()))


def _on_threads(work: Callable[[int], object], count: int) -> None:
    # Plain threads rather than numba's pool, whose OpenMP would clash with PyTorch's and with forking.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(work, range(count)))


def draw(scenes: Sequence[Scene], cameras_F12: Tensor, height: int, width: int) -> Tensor:
    colours_FHW = torch.empty(len(scenes), height, width, dtype=torch.int32)
    cameras, colours = cameras_F12.numpy(), colours_FHW.numpy()
    arrays = {id(scene): tuple(part.numpy() for part in scene) for scene in scenes}

    def draw_one(frame: int) -> None:
        parts = arrays[id(scenes[frame])]
        keys = np.zeros((height, width), np.int64)
        tiles = np.zeros((-(-height // TILE), -(-width // TILE)), np.int64)
        _draw_frame(parts[:-1], parts[-1], cameras[frame], keys, tiles, colours[frame])

    _on_threads(draw_one, len(scenes))
    return colours_FHW


def resample(faces_N6SS: Tensor, taps_P: Tensor) -> Tensor:
    rgb_NP3 = torch.empty(len(faces_N6SS), len(taps_P), 3, dtype=torch.uint8)
    faces, taps, rgb = faces_N6SS.flatten(1).numpy(), taps_P.numpy(), rgb_NP3.flatten(1).numpy()
    chunks, face_size = -(-len(taps) // _RESAMPLE_CHUNK), faces_N6SS.size(-1)

    def resample_chunk(task: int) -> None:
        panorama, chunk = divmod(task, chunks)
        _resample_range(faces[panorama], face_size, taps, rgb[panorama], chunk * _RESAMPLE_CHUNK)

    _on_threads(resample_chunk, len(faces) * chunks)
    return rgb_NP3
