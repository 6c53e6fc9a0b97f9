"""Camera geometry in the scene's Z-up frame: the 36 views, and the cube that they are resampled from."""

import math

import numpy as np

from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS, camera_axes

NEAR_M = 0.01


CUBE_AXES = camera_axes(np.radians([0, 90, 180, 270, 0, 0]), np.radians([0, 0, 0, 0, 90, -90])).round()


def focal_length(height: int, vfov_deg: float) -> float:
    return height / 2 / math.tan(math.radians(vfov_deg) / 2)


def pinhole(
    position: np.ndarray, axes: np.ndarray, width: int, height: int, focal: float, near_m: float = NEAR_M
) -> np.ndarray:
    """Returns the rasteriser's 12 numbers for each camera. Positions (..., 3) and axes (..., 3, 3) broadcast."""
    intrinsics = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
    rows = np.broadcast_arrays(position, *np.moveaxis(intrinsics @ axes / near_m, -2, 0))
    return np.concatenate(rows, -1, dtype=np.float32).reshape(-1, 12)


def pixel_rays(width: int, height: int, focal: float) -> np.ndarray:
    """Returns each pixel's direction as right, down and forward, shaped (height, width, 3)."""
    x, y = np.meshgrid(np.arange(width) - (width - 1) / 2, np.arange(height) - (height - 1) / 2)
    return np.stack([x, y, np.full_like(x, focal)], -1).astype(np.float32)


def view_rays(width: int, height: int, vfov_deg: float) -> np.ndarray:
    """Returns the direction of each pixel of the 36 views, shaped (36, height, width, 3)."""
    axes_V133 = camera_axes(VIEW_HEADINGS, VIEW_ELEVATIONS)[:, None].astype(np.float32)
    return pixel_rays(width, height, focal_length(height, vfov_deg)) @ axes_V133


def cube_taps(rays_P3: np.ndarray, face_size: int) -> np.ndarray:
    """Returns where each ray meets the cube. Faces reach one pixel past 90 degrees, so that no tap crosses an edge."""
    axes = CUBE_AXES.astype(np.float32)
    face_P = (rays_P3 @ axes[:, 2].T).argmax(1)
    right, down, forward = np.einsum("pij,pj->ip", np.take(axes, face_P, axis=0), rays_P3)
    scale = 256 * (face_size / 2 - 1) / forward
    centre = 256 * (face_size - 1) / 2
    x, y = ((along * scale + centre + 0.5).astype(np.int64) for along in (right, down))
    return ((face_P * face_size + (y >> 8)) * face_size + (x >> 8)) << 16 | (x & 255) << 8 | y & 255
