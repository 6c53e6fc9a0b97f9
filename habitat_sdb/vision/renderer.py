"""Pictures of scenes, on the scenes' device. Shapes: N panoramas, F frames, H x W pixels."""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from habitat_sdb.vision.cameras import CUBE_AXES, cube_taps, focal_length, pinhole, view_rays
from habitat_sdb.vision.scene import Scene

_BANDS = 8


def rasteriser_for(device: torch.device) -> ModuleType:
    return importlib.import_module(f"habitat_sdb.vision.raster.{'gpu' if device.type == 'cuda' else 'cpu'}")


def render_picture(scene: Scene, camera_12: np.ndarray, width: int, height: int) -> Image.Image:
    """One pinhole picture. It is drawn as bands, since on a CPU each frame has one thread."""
    rows, cameras_F12 = -(-height // _BANDS), camera_12.reshape(1, 12).repeat(_BANDS, 0)
    cameras_F12[:, 6:9] -= rows * np.arange(_BANDS)[:, None] * cameras_F12[:, 9:12]
    cameras = torch.from_numpy(cameras_F12).to(scene.corners_T9.device)
    colours_FHW = rasteriser_for(cameras.device).draw([scene] * _BANDS, cameras, rows, width)
    return Image.frombytes("RGB", (width, height), colours_FHW.cpu().numpy().data, "raw", "RGBX")


class PanoramaRenderer:
    """Draws six cube faces at each position and resamples them along a fixed set of rays."""

    def __init__(self, rays: np.ndarray, pixels_per_radian: float, device: torch.device) -> None:
        self.shape = rays.shape
        self.device = device
        self.face_size = 2 * math.ceil(pixels_per_radian) + 2
        self.taps = torch.from_numpy(cube_taps(rays.reshape(-1, 3), self.face_size)).to(device)

    @classmethod
    def for_views(cls, width: int, height: int, vfov_deg: float, device: torch.device) -> "PanoramaRenderer":
        return cls(view_rays(width, height, vfov_deg), focal_length(height, vfov_deg), device)

    def __call__(self, scenes: Sequence[Scene], position_N3: np.ndarray) -> Tensor:
        """uint8 RGB, shaped (N, 36, H, W, 3) for views. Each position may be in a different scene."""
        size, rasteriser = self.face_size, rasteriser_for(self.device)
        cameras_F12 = torch.from_numpy(pinhole(position_N3[:, None], CUBE_AXES, size / 2 - 1, size, size))
        scene_of_face = [scene for scene in scenes for _ in CUBE_AXES]
        faces_FSS = rasteriser.draw(scene_of_face, cameras_F12.to(self.device), size, size)
        return rasteriser.resample(faces_FSS.view(-1, 6, size, size), self.taps).view(-1, *self.shape)
