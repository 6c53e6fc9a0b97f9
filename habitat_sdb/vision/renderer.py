"""Pictures of scenes, on the scenes' device. Shapes: N panoramas, F frames, H x W pixels."""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.vision.cameras import CUBE_AXES, cube_taps, focal_length, pinhole, view_rays
from habitat_sdb.vision.scene import Scene


def _rasteriser(device: torch.device) -> ModuleType:
    return importlib.import_module(f"habitat_sdb.vision.raster.{'gpu' if device.type == 'cuda' else 'cpu'}")


def render_frames(scene: Scene, cameras_F12: np.ndarray, width: int, height: int) -> Tensor:
    """Plain pinhole pictures, (F, H, W, 3) uint8 RGB."""
    cameras = torch.from_numpy(cameras_F12).to(scene.corners_T9.device)
    colours_FHW = _rasteriser(cameras.device).draw([scene] * len(cameras), cameras, height, width)
    return colours_FHW[..., None].view(torch.uint8)[..., :3]


class PanoramaRenderer:
    """Draws six cube faces at each position and resamples them along a fixed set of rays."""

    def __init__(self, rays: np.ndarray, pixels_per_radian: float, device: torch.device) -> None:
        self.shape = rays.shape
        self.device = device
        self.face_size = 2 * math.ceil(pixels_per_radian) + 2
        self._taps = torch.from_numpy(cube_taps(rays.reshape(-1, 3), self.face_size)).to(device)

    @classmethod
    def for_views(cls, width: int, height: int, vfov_deg: float, device: torch.device) -> "PanoramaRenderer":
        return cls(view_rays(width, height, vfov_deg), focal_length(height, vfov_deg), device)

    def __call__(self, scenes: Sequence[Scene], position_N3: np.ndarray) -> Tensor:
        """uint8 RGB, shaped (N, 36, H, W, 3) for views. Each position may be in a different scene."""
        size, rasteriser = self.face_size, _rasteriser(self.device)
        cameras_F12 = torch.from_numpy(pinhole(position_N3[:, None], CUBE_AXES, size / 2 - 1, size, size))
        scene_of_face = [scene for scene in scenes for _ in CUBE_AXES]
        faces_FSS = rasteriser.draw(scene_of_face, cameras_F12.to(self.device), size, size)
        return rasteriser.resample(faces_FSS.view(-1, 6, size, size), self._taps).view(-1, *self.shape)
