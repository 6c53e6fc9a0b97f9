"""Puts a mesh in the layout that the rasteriser reads. Shapes: T triangles, M textures, X texels, C clusters.

N counts viewpoints, and K the passes that draw a scene: 1, or 2 where a texture is blended with what lies behind it.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageChops
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.mesh import GL_CLAMP_TO_EDGE, GL_MIRRORED_REPEAT, Mesh, Surface, Texture
from habitat_sdb.vision.raster.kernels import CLUSTER
from habitat_sdb.vision.raster.shading import CLAMP, CLEAR, MIRROR, REPEAT

MAX_TEXELS = 2**32
_WRAP_MODES = {GL_CLAMP_TO_EDGE: CLAMP, GL_MIRRORED_REPEAT: MIRROR}
# The most transparency that is drawn in each pass. The second finds what lies behind translucent surfaces.
_MAX_TRANSPARENCY = {"opaque": (CLEAR, CLEAR), "mask": (127, 127), "blend": (252, 8)}
_DECODING_THREADS = 8
_SAMPLED_TRIANGLES = 4096
_JITTER_ALLOWANCE_M = 0.2
# In a cube face's corner a pixel covers 3^-1.5 of the solid angle that it covers in the middle.
_CORNER_GAIN = 3**0.75
# Slivers with next to no texture would otherwise keep every texture whole.
_IGNORED_AREA = 0.001


class ViewingConditions(NamedTuple):
    """Says from where, and how finely, a scene will be seen."""

    position_N3: np.ndarray
    pixels_per_radian: float


class Scene(NamedTuple):
    corners_T9: Tensor
    uvs_T6: Tensor  # where any vertex is coloured, three more columns hold the corners' 0xBBGGRR as floats
    texture_of_T: Tensor
    textures_M: Tensor  # a row each: width, height, two wrap modes, last level, each level's first texel
    texels_X: Tensor  # 0xTTBBGGRR, where T is transparency; each level has a border
    max_transparency_KM: Tensor  # pixels that are more transparent than this are not drawn
    boxes_C6: Tensor  # the lower and upper corner around each run of CLUSTER triangles

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for part in self)

    def to(self, device: torch.device) -> "Scene":
        return Scene(*(part.to(device) for part in self))


def build_scene(mesh: Mesh, viewing: ViewingConditions | None = None) -> Scene:
    """Returns the scene on the CPU. With `viewing`, mip levels that are too fine to be seen are left out."""
    mesh = Mesh([side for surface in mesh.surfaces for side in _sides(surface)])
    by_texture: dict[int, list[Surface]] = {}
    for surface in mesh.surfaces:
        by_texture.setdefault(id(surface.texture), []).append(surface)
    number = {key: index for index, key in enumerate(by_texture)}
    corners_T33 = np.concatenate([surface.corners_T33 for surface in mesh.surfaces], dtype=np.float32)
    coloured = any(surface.colours_T33 is not None for surface in mesh.surfaces)
    uvs_T6 = np.concatenate([_attributes(surface, coloured) for surface in mesh.surfaces], dtype=np.float32)
    texture_of_T = np.concatenate([np.full(len(s.uv_T32), number[id(s.texture)], np.int32) for s in mesh.surfaces])

    order = _spatial_order(corners_T33)
    corners_T33 = corners_T33[order]
    vertices = corners_T33.reshape(-1, 3)
    starts = np.arange(0, 3 * len(order), 3 * CLUSTER)
    boxes_C6 = np.hstack([np.minimum.reduceat(vertices, starts), np.maximum.reduceat(vertices, starts)])
    skipped = [_unused_mip_levels(surfaces, viewing) if viewing else 0 for surfaces in by_texture.values()]
    mipmaps = _mipmaps([surfaces[0].texture for surfaces in by_texture.values()], skipped)
    arrays = corners_T33.reshape(-1, 9), uvs_T6[order], texture_of_T[order], *mipmaps, boxes_C6
    return Scene(*(torch.from_numpy(array).contiguous() for array in arrays))


def _sides(surface: Surface) -> list[Surface]:
    """Returns the surface and, if it is double-sided, its back, since the rasteriser draws only fronts."""
    if not surface.double_sided:
        return [surface]
    colours_T33 = None if surface.colours_T33 is None else surface.colours_T33[:, ::-1]
    return [surface, Surface(surface.corners_T33[:, ::-1], surface.uv_T32[:, ::-1], surface.texture, colours_T33)]


def _attributes(surface: Surface, coloured: bool) -> np.ndarray:
    uv_T6 = surface.uv_T32.reshape(-1, 6)
    if not coloured:
        return uv_T6
    colours_T33 = np.full((len(uv_T6), 3, 3), 255) if surface.colours_T33 is None else surface.colours_T33
    return np.hstack([uv_T6, colours_T33.astype(np.int32) @ (1, 1 << 8, 1 << 16)])


def _spatial_order(corners_T33: np.ndarray) -> np.ndarray:
    """Returns the triangles' Morton order, in which consecutive ones make compact clusters."""
    centre_T3 = corners_T33[:, 0] + corners_T33[:, 1] + corners_T33[:, 2]
    centre_T3 -= centre_T3.min(0)
    cell_T3 = (centre_T3 * (4095 / max(centre_T3.max(), 1e-9))).astype(np.int32)
    spread = sum((np.arange(4096, dtype=np.int64) >> bit & 1) << 3 * bit for bit in range(12))
    code_T3 = np.take(spread, cell_T3)
    return np.argsort(code_T3[:, 0] | code_T3[:, 1] << 1 | code_T3[:, 2] << 2, kind="stable")


def _unused_mip_levels(surfaces: Sequence[Surface], viewing: ViewingConditions) -> int:
    """Returns how many of their texture's finest mip levels no pixel would sample, from any of the positions."""
    from scipy.spatial import KDTree

    stride = sum(len(surface.uv_T32) for surface in surfaces) // _SAMPLED_TRIANGLES + 1
    corners_T33 = np.concatenate([surface.corners_T33[::stride] for surface in surfaces], dtype=float)
    texel_T32 = np.concatenate([surface.uv_T32[::stride] for surface in surfaces]) * surfaces[0].texture.image.size
    area_T = np.linalg.norm(np.cross(*(corners_T33[:, 1:] - corners_T33[:, :1]).swapaxes(0, 1)), axis=1)
    if not area_T.any():
        return 0
    texels_per_m_T = np.sqrt(np.abs(np.linalg.det(texel_T32[:, 1:] - texel_T32[:, :1])) / area_T.clip(1e-30))
    centre_T3 = corners_T33.mean(1)
    reach_T = np.linalg.norm(corners_T33 - centre_T3[:, None], axis=2).max(1) + _JITTER_ALLOWANCE_M
    nearest_T = KDTree(viewing.position_N3).query(centre_T3)[0] - reach_T
    texels_per_pixel_T = texels_per_m_T * nearest_T / (_CORNER_GAIN * viewing.pixels_per_radian)
    order = texels_per_pixel_T.argsort()
    finest = texels_per_pixel_T[order[np.searchsorted(area_T[order].cumsum(), _IGNORED_AREA * area_T.sum())]]
    return min(int(np.log2(max(finest, 1))), max(surfaces[0].texture.image.size).bit_length() - 1)


def _halved(image: Image.Image) -> Image.Image:
    if image.width % 2 == image.height % 2 == 0:
        return image.reduce(2)
    return image.resize((max(image.width // 2, 1), max(image.height // 2, 1)), Image.Resampling.BOX)


def _mipmaps(textures: list[Texture], skipped: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a scene's `textures_M`, `texels_X` and `max_transparency_KM`."""
    sizes = [[max(side >> skip, 1) for side in t.image.size] for t, skip in zip(textures, skipped, strict=True)]
    table = np.zeros((len(textures), 5 + max(map(max, sizes)).bit_length()), np.int64)
    texel_count = 0
    for row, (_, wrap_u, wrap_v, _), (width, height) in zip(table, textures, sizes, strict=True):
        count = max(width, height).bit_length()
        row[:5] = width, height, _WRAP_MODES.get(wrap_u, REPEAT), _WRAP_MODES.get(wrap_v, REPEAT), count - 1
        for level in range(count):
            row[5 + level] = texel_count
            texel_count += (max(width >> level, 1) + 2) * (max(height >> level, 1) + 2)
    if texel_count > MAX_TEXELS:
        raise UserError("A scene's textures take more than the limit of 16 GiB once decoded. Make them smaller.")
    texels = np.empty(texel_count, np.int32)

    def fill(texture: Texture, row: np.ndarray, skip: int) -> tuple[int, int]:
        image = texture.decoded()
        alpha_mode = texture.alpha_mode
        if alpha_mode != "opaque":
            *colour, alpha = image.split()
            # Pillow would weight an RGBA image's colours by alpha as it shrinks, and blacken what is clear.
            image = Image.merge("RGBX", [*colour, ImageChops.invert(alpha)])
            alpha_mode = "opaque" if alpha.getextrema() == (255, 255) else alpha_mode
        channels = np.int32(0xFFFFFF if alpha_mode == "opaque" else -1)
        for _ in range(skip):
            image = _halved(image)
        for start in row[5 : 6 + row[4]]:
            level = texels[start:][: (image.height + 2) * (image.width + 2)].reshape(image.height + 2, -1)
            packed = np.frombuffer(image.tobytes("raw", "RGBX"), "<i4").reshape(image.height, -1)
            np.bitwise_and(packed, channels, out=level[1:-1, 1:-1])
            for lines, wrap in ((level.T, row[2]), (level, row[3])):
                lines[[0, -1]] = lines[[-2, 1] if wrap == REPEAT else [1, -2]]
            image = _halved(image)
        return _MAX_TRANSPARENCY[alpha_mode]

    with ThreadPoolExecutor(min(torch.get_num_threads(), _DECODING_THREADS)) as pool:
        max_transparency_2M = np.array(list(pool.map(fill, textures, table, skipped)), np.int32).T.copy()
    blended = (max_transparency_2M[0] != max_transparency_2M[1]).any()
    return table, texels, max_transparency_2M if blended else max_transparency_2M[:1]
