"""How much of a texture's detail a camera can ever see. Shapes: T triangles, N viewpoints."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from habitat_sdb.data.mesh import Surface

_SAMPLED_TRIANGLES = 4096
_JITTER_ALLOWANCE_M = 0.2
# In a cube face's corner a pixel covers 3^-1.5 of the solid angle that it covers in the middle.
_CORNER_GAIN = 3**0.75
# Slivers with next to no texture would otherwise keep every texture whole.
_IGNORED_AREA = 0.001


class ViewingConditions(NamedTuple):
    position_N3: np.ndarray
    pixels_per_radian: float


def unused_mip_levels(surfaces: Sequence[Surface], viewing: ViewingConditions) -> int:
    """How many of their texture's finest mip levels no pixel would sample, from any of the positions."""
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
