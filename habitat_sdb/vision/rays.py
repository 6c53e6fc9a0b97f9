"""The directions that a picture's pixels look along, and what is worked out from them once."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.transfer import upload
from habitat_sdb.data.angles import camera_axes
from habitat_sdb.vision.cameras import cube_taps, focal_length, view_rays


class Rays:
    def __init__(self, directions: np.ndarray, pixels_per_radian: float, device: torch.device) -> None:
        """Takes directions shaped (..., 3), which is also the shape of the RGB picture."""
        self.shape = directions.shape
        self.pixels_per_radian = pixels_per_radian
        self.device = device
        self.face_size = 2 * math.ceil(pixels_per_radian) + 2
        self._directions_P3 = directions.reshape(-1, 3)

    @classmethod
    def of_views(cls, width: int, height: int, vfov_deg: float, device: torch.device) -> "Rays":
        return cls(view_rays(width, height, vfov_deg), focal_length(height, vfov_deg), device)

    @classmethod
    def of_strip(cls, width: int, height: int, device: torch.device) -> "Rays":
        """Returns the rays of a strip all round the horizon, with heading 0 in the middle."""
        across, down = ((np.arange(count) - (count - 1) / 2) * math.tau / width for count in (width, height))
        return cls(camera_axes(across, -down[:, None])[..., 2, :], width / math.tau, device)

    @cached_property
    def taps_P(self) -> Tensor:
        """Returns where each ray meets a cube of rendered faces."""
        return upload(cube_taps(self._directions_P3, self.face_size), self.device)

    @cached_property
    def unit_P3(self) -> Tensor:
        return torch.nn.functional.normalize(upload(self._directions_P3, self.device).float(), dim=1)
