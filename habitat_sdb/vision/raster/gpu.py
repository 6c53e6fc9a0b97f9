"""Runs the rasteriser's kernels on CUDA, in PyTorch's memory and on its current stream. Shapes: F frames.

One set of launches draws a batch in any mix of scenes, since each frame finds its own in a table of addresses.
The lists that pass between kernels keep their lengths on the device, so the host never waits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numba import config, cuda
from numba.cuda.extending import overload as cuda_overload
from torch import Tensor

from habitat_sdb.vision.raster import kernels, shading, triangles
from habitat_sdb.vision.raster.addresses import address_table, columns_at, inlined, matrix_at, vector_at
from habitat_sdb.vision.raster.kernels import CLUSTER, SHELLS, TILE, Array, f32, i64
from habitat_sdb.vision.raster.shading import i32
from habitat_sdb.vision.scene import Scene

# A thread fills a small triangle alone. Larger ones are queued, and a block of threads shares each.
SMALL_PIXELS = 64
QUEUE_LENGTH = 1 << 20
# The blocks that share out a list whose length the host does not know. They are enough to fill an H100.
LIST_BLOCKS = 4096
BLOCK = (32, 4)

# The fields of a Scene, in order.
_CORNERS, _UVS, _TEXTURE_OF, _TEXTURES, _TEXELS, _MAX_TRANSPARENCY, _BOXES = range(7)
_SCENE_DTYPES = torch.float32, torch.float32, torch.int32, torch.int64, torch.int32, torch.int32, torch.float32

config.CUDA_LOW_OCCUPANCY_WARNINGS = False


def _keep_nearest(zbuffer: Array, y: Any, x: Any, fragment: Any) -> None:
    cuda.atomic.max(zbuffer, (y, x), fragment)


if config.ENABLE_CUDASIM:
    triangles.keep_nearest = cuda.jit(device=True)(_keep_nearest)
else:
    cuda_overload(triangles.keep_nearest, target="cuda", strict=False)(lambda zbuffer, y, x, fragment: _keep_nearest)


@inlined
def _scene_at(row: Array) -> Any:
    """Returns a frame's scene as the tuple of its arrays, without the boxes."""
    return (
        matrix_at(row, _CORNERS, f32),
        matrix_at(row, _UVS, f32),
        vector_at(row, _TEXTURE_OF, i32),
        matrix_at(row, _TEXTURES, i64),
        vector_at(row, _TEXELS, i32),
        matrix_at(row, _MAX_TRANSPARENCY, i32),
    )


@cuda.jit
def cull(
    scenes: Array, cameras: Array, zbuffer: Array, tiles: Array, shell: int, visible: Array, num_visible: Array
) -> None:
    """Lists this shell's visible clusters. A thread tests one cluster for one frame."""
    cluster, frame = cuda.grid(2)
    boxes = matrix_at(scenes[frame], _BOXES, f32)
    _, height, width = zbuffer.shape
    if cluster >= len(boxes):
        return
    if kernels.cluster_is_visible(boxes[cluster], cameras[frame], tiles[frame], shell, width, height):
        place = cuda.atomic.add(num_visible, shell, 1)
        visible[place, 0] = frame
        visible[place, 1] = cluster


@cuda.jit
def draw_small(
    scenes: Array,
    cameras: Array,
    zbuffer: Array,
    shell: int,
    visible: Array,
    num_visible: Array,
    queue: Array,
    num_queued: Array,
) -> None:
    """Draws small triangles and queues large ones. A block takes a visible cluster, and a thread one triangle."""
    for listed in range(cuda.blockIdx.x, num_visible[shell], cuda.gridDim.x):
        frame = visible[listed, 0]
        triangle = i64(visible[listed, 1]) * CLUSTER + cuda.threadIdx.x
        scene = _scene_at(scenes[frame])
        if triangle >= len(scene[_CORNERS]):
            continue
        if triangles.draw_triangle(scene, triangle, cameras[frame], zbuffer[frame], (0, 1, 0, 1), SMALL_PIXELS):
            continue
        place = cuda.atomic.add(num_queued, shell, 1)
        if place < len(queue):
            queue[place, 0] = frame
            queue[place, 1] = triangle
        else:
            triangles.draw_triangle(scene, triangle, cameras[frame], zbuffer[frame], (0, 1, 0, 1), zbuffer.size)


@cuda.jit
def draw_large(scenes: Array, cameras: Array, zbuffer: Array, shell: int, queue: Array, num_queued: Array) -> None:
    lane = cuda.threadIdx.y, cuda.blockDim.y, cuda.threadIdx.x, cuda.blockDim.x
    for place in range(cuda.blockIdx.x, min(num_queued[shell], len(queue)), cuda.gridDim.x):
        frame = queue[place, 0]
        scene = _scene_at(scenes[frame])
        triangles.draw_triangle(scene, i64(queue[place, 1]), cameras[frame], zbuffer[frame], lane, zbuffer.size)


@cuda.jit
def find_farthest(zbuffer: Array, tiles: Array) -> None:
    column, row, frame = cuda.grid(3)
    if row < tiles.shape[1] and column < tiles.shape[2]:
        kernels.find_farthest(zbuffer[frame], tiles[frame], row, column)


@kernels.device_function
def _resample_pixel(faces: Array, face_size: Any, tap: Any, rgb: Array, pixel: Any) -> None:
    first, across, down = shading.cube_tap(tap)
    shading.put_rgb(rgb, pixel, shading.bilinear(shading.four_texels(faces, first, face_size), across, down))


@cuda.jit
def shade(scenes: Array, cameras: Array, zbuffer: Array, colours: Array) -> None:
    x, y, frame = cuda.grid(3)
    if y >= zbuffer.shape[1] or x >= zbuffer.shape[2]:
        return
    colour = 0
    if zbuffer[frame, y, x]:
        triangle = zbuffer[frame, y, x] & 0xFFFFFFFF
        camera = cameras[frame]
        corners, uvs, texture_of, textures, texels, _ = _scene_at(scenes[frame])
        planes = shading.texture_planes(corners, uvs, triangle, camera)
        colour = shading.sample_texture(texels, textures[texture_of[triangle]], planes, x, y)
        if uvs.shape[1] > 6:
            colour = shading.apply_vertex_colours(colour, corners, uvs, triangle, camera, x, y)
    colours[frame, y, x] = colour


@cuda.jit
def resample_pixels(faces: Array, face_size: int, taps: Array, rgb: Array) -> None:
    pixel, panorama = cuda.grid(2)
    if pixel < len(taps):
        _resample_pixel(faces[panorama], face_size, taps[pixel], rgb[panorama], pixel)


@cuda.jit
def look_up_pixels(skyboxes: Array, rotations: Array, rays: Array, rgb: Array) -> None:
    pixel, panorama = cuda.grid(2)
    if pixel < len(rays) // 3:
        faces = vector_at(skyboxes[panorama], 0, i32)
        face_size = columns_at(skyboxes[panorama], 0)
        tap = shading.skybox_tap(rotations[panorama], rays, pixel, face_size)
        _resample_pixel(faces, face_size, tap, rgb[panorama], pixel)


def _view(tensor: Tensor) -> Array:
    return tensor.numpy() if config.ENABLE_CUDASIM else cuda.as_cuda_array(tensor, sync=False)


@contextmanager
def _torch_stream(device: torch.device) -> Iterator[Any]:
    if config.ENABLE_CUDASIM:
        yield 0
        return
    with torch.cuda.device(device), cuda.gpus[device.index]:
        yield cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)


def _grid_over(images: Array) -> tuple[int, int, int]:
    frames, height, width = images.shape
    return -(-width // BLOCK[0]), -(-height // BLOCK[1]), frames


def _launch_over(count: int, rows: int, stream: Any) -> tuple[tuple[int, int], int, Any]:
    """Returns the launch settings that give a thread to each of `count` items in each of `rows` rows."""
    threads = BLOCK[0] * BLOCK[1]
    return (-(-count // threads), rows), threads, stream


def draw(scenes: Sequence[Scene], cameras_F12: Tensor, height: int, width: int, shaded: bool = True) -> Tensor:
    """Returns (F, H, W) int32 colours or, if not `shaded`, scaled inverse depths."""
    device = cameras_F12.device
    num_clusters = [len(scene.boxes_C6) for scene in scenes]
    num_shells = len(SHELLS) - 1
    # A view holds its tensor, so no scratch memory is reused before the last launch is queued.
    with _torch_stream(device) as stream:
        table = _view(address_table(scenes, _SCENE_DTYPES, device))
        cameras = _view(cameras_F12)
        zbuffer_FHW = torch.zeros(len(scenes), height, width, dtype=torch.int64, device=device)
        zbuffer = _view(zbuffer_FHW)
        tiles = _view(zbuffer_FHW.new_zeros(len(scenes), -(-height // TILE), -(-width // TILE)))
        num_visible, num_queued = map(_view, zbuffer_FHW.new_zeros(2, num_shells))
        visible = _view(torch.empty(sum(num_clusters), 2, dtype=torch.int32, device=device))
        queue = _view(torch.empty(QUEUE_LENGTH, 2, dtype=torch.int32, device=device))
        over_clusters = _launch_over(max(num_clusters), len(scenes), stream)
        for shell in range(num_shells):
            if shell:
                find_farthest[_grid_over(tiles), BLOCK, stream](zbuffer, tiles)
            cull[over_clusters](table, cameras, zbuffer, tiles, shell, visible, num_visible)
            draw_small[LIST_BLOCKS, CLUSTER, stream](
                table, cameras, zbuffer, shell, visible, num_visible, queue, num_queued
            )
            draw_large[LIST_BLOCKS, BLOCK, stream](table, cameras, zbuffer, shell, queue, num_queued)
        if not shaded:
            return (zbuffer_FHW >> 32).int()
        colours_FHW = torch.empty_like(zbuffer_FHW, dtype=torch.int32)
        shade[_grid_over(zbuffer), BLOCK, stream](table, cameras, zbuffer, _view(colours_FHW))
    return colours_FHW


def resample(faces_N6SS: Tensor, taps_P: Tensor) -> Tensor:
    rgb_NP3 = torch.empty(len(faces_N6SS), len(taps_P), 3, dtype=torch.uint8, device=taps_P.device)
    with _torch_stream(taps_P.device) as stream:
        resample_pixels[_launch_over(len(taps_P), len(faces_N6SS), stream)](
            _view(faces_N6SS.flatten(1)), faces_N6SS.size(-1), _view(taps_P), _view(rgb_NP3.flatten(1))
        )
    return rgb_NP3


def look_up(skyboxes: Sequence[Tensor], rotations_N9: Tensor, rays_P3: Tensor) -> Tensor:
    """Returns the (N, P, 3) RGB that the rays see in each skybox, which is (6, S, S) with a border, for any S."""
    device = rays_P3.device
    rgb_NP3 = torch.empty(len(skyboxes), *rays_P3.shape, dtype=torch.uint8, device=device)
    with _torch_stream(device) as stream:
        table = address_table([[faces_6SS.flatten(0, 1)] for faces_6SS in skyboxes], [torch.int32], device)
        look_up_pixels[_launch_over(len(rays_P3), len(skyboxes), stream)](
            _view(table), _view(rotations_N9), _view(rays_P3.flatten()), _view(rgb_NP3.flatten(1))
        )
    return rgb_NP3
