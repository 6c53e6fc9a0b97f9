"""A mesh in the layout that the rasteriser reads. Shapes: T triangles, M textures, X texels, C clusters."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from habitat_sdb.data.mesh import Mesh, Texture
from habitat_sdb.vision.raster.kernels import CLAMP, CLUSTER, MIRROR, REPEAT

_WRAP_MODES = {33071: CLAMP, 33648: MIRROR}


class Scene(NamedTuple):
    corners_T9: Tensor
    uvs_T6: Tensor
    texture_of_T: Tensor
    textures_M: Tensor  # a row each: width, height, two wrap modes, last level, each level's first texel
    texels_X: Tensor  # 0x00BBGGRR
    boxes_C6: Tensor  # the lower and upper corner around each run of CLUSTER triangles

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for part in self)


def build_scene(mesh: Mesh, device: torch.device) -> Scene:
    textures = {id(surface.texture): surface.texture for surface in mesh.surfaces}
    number = {key: index for index, key in enumerate(textures)}
    corners_T33 = np.concatenate([surface.corners_T33 for surface in mesh.surfaces], dtype=np.float32)
    uv_T32 = np.concatenate([surface.uv_T32 for surface in mesh.surfaces], dtype=np.float32)
    texture_of_T = np.concatenate([np.full(len(s.uv_T32), number[id(s.texture)], np.int32) for s in mesh.surfaces])

    order = _spatial_order(corners_T33)
    corners_T33 = corners_T33[order]
    vertices, starts = corners_T33.reshape(-1, 3), np.arange(0, 3 * len(order), 3 * CLUSTER)
    boxes_C6 = np.hstack([np.minimum.reduceat(vertices, starts), np.maximum.reduceat(vertices, starts)])
    parts = corners_T33.reshape(-1, 9), uv_T32[order].reshape(-1, 6), texture_of_T[order]
    arrays = *parts, *_mipmaps(list(textures.values())), boxes_C6
    return Scene(*(torch.from_numpy(array).to(device) for array in arrays))


def _spatial_order(corners_T33: np.ndarray) -> np.ndarray:
    """Morton order, so that consecutive triangles make compact clusters."""
    centre_T3 = corners_T33[:, 0] + corners_T33[:, 1] + corners_T33[:, 2]
    centre_T3 -= centre_T3.min(0)
    cell_T3 = (centre_T3 * (4095 / max(centre_T3.max(), 1e-9))).astype(np.int32)
    spread = sum((np.arange(4096, dtype=np.int64) >> bit & 1) << 3 * bit for bit in range(12))
    code_T3 = np.take(spread, cell_T3)
    return np.argsort(code_T3[:, 0] | code_T3[:, 1] << 1 | code_T3[:, 2] << 2, kind="stable")


def _mipmaps(textures: list[Texture]) -> tuple[np.ndarray, np.ndarray]:
    levels = [max(texture.image.size).bit_length() for texture in textures]
    table, texel_count = np.zeros((len(textures), 5 + max(levels)), np.int64), 0
    for row, (image, wrap_u, wrap_v), count in zip(table, textures, levels, strict=True):
        row[:5] = *image.size, _WRAP_MODES.get(wrap_u, REPEAT), _WRAP_MODES.get(wrap_v, REPEAT), count - 1
        for level in range(count):
            row[5 + level] = texel_count
            texel_count += max(image.width >> level, 1) * max(image.height >> level, 1)
    texels = np.empty(texel_count, np.int32)

    def fill(texture: Texture, row: np.ndarray) -> None:
        image = texture.image
        for start in row[5 : 6 + row[4]]:
            packed = np.frombuffer(image.tobytes("raw", "RGBX"), "<i4")
            np.bitwise_and(packed, 0xFFFFFF, out=texels[start : start + len(packed)])
            half = max(image.width // 2, 1), max(image.height // 2, 1)
            even = image.width % 2 == image.height % 2 == 0
            image = image.reduce(2) if even else image.resize(half, Image.Resampling.BOX)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, textures, table))
    return table, texels
