"""Jitters the camera, the lighting and the colours. Shapes: N panoramas, P pixels.

An episode draws its lighting and colours once. Each viewpoint varies those a little, and jitters the camera anew.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from habitat_sdb.common.randomness import LOOK_STREAM, SHAKE_STREAM, uniform
from habitat_sdb.common.transfer import upload
from habitat_sdb.configs.vision import VisionConfig

_PER_STEP_FRACTION = 0.2
_LUMA = np.array([0.299, 0.587, 0.114])
_FULL_HUE_RAD = math.pi / 2
# Pixels held as floats at once: about 0.5 GB on a GPU, and what stays in a CPU's cache.
_PIXELS_PER_PASS = {"cuda": 1 << 24, "cpu": 1 << 17}


class AugmentationSeeds(NamedTuple):
    seed_N: Tensor  # the episode's
    hops_N: Tensor  # how many edges it has crossed

    def draws(self, stream: int, count: int, per_step: bool = True) -> np.ndarray:
        """Returns (N, count) random numbers from -1 to 1. Unless `per_step`, they last a whole episode."""
        return 2 * uniform(self.seed_N.cpu(), self.hops_N.cpu() + 1 if per_step else 0, stream, (count,)).numpy() - 1.0


def camera_jitter(seeds: AugmentationSeeds, config: VisionConfig) -> tuple[np.ndarray, np.ndarray]:
    """Returns each camera's offset in metres, (N, 3), and its rotation, (N, 3, 3)."""
    draws_N6 = seeds.draws(SHAKE_STREAM, 6)
    rotation_N33 = Rotation.from_rotvec(config.jitter_deg * draws_N6[:, 3:], degrees=True).as_matrix()
    return config.jitter_m * draws_N6[:, :3], rotation_N33


def colour_jitter(views: Tensor, unit_rays_P3: Tensor, seeds: AugmentationSeeds, config: VisionConfig) -> None:
    """Changes the lighting and colours of uint8 RGB views, shaped (N, ..., 3), in place.

    The light has a direction, so overlapping views agree.
    """
    maps_N44 = upload(_colour_and_light(seeds, config), views.device)
    mixing_N33 = maps_N44[:, :3, :3].contiguous()
    offset_N11 = maps_N44[:, 3:, :1]
    light_N3 = maps_N44[:, :3, 3].contiguous()
    exposure_N1 = maps_N44[:, 3:, 3]
    length = max(_PIXELS_PER_PASS[views.device.type] // len(views), 1)
    passes = zip(views.view(len(views), -1, 3).split(length, 1), unit_rays_P3.split(length), strict=True)
    # Under a policy's autocast, bf16 would round colours by whole levels.
    with torch.autocast(views.device.type, enabled=False):
        for pixels_NP3, rays_P3 in passes:
            colour_NP3 = torch.bmm(pixels_NP3.float(), mixing_N33).add_(offset_N11)
            colour_NP3 *= torch.addmm(exposure_N1, light_N3, rays_P3.T).exp_()[..., None]
            pixels_NP3.copy_(colour_NP3.add_(0.5).clamp_(0, 255))


def _colour_and_light(seeds: AugmentationSeeds, config: VisionConfig) -> np.ndarray:
    """Returns (N, 4, 4). Three columns are an affine map of colour, and the last maps a ray to the log of its gain."""
    strength_N10 = (1 - _PER_STEP_FRACTION) * seeds.draws(LOOK_STREAM, 10, False) + _PER_STEP_FRACTION * seeds.draws(
        LOOK_STREAM, 10
    )
    exposure_N1, contrast_N1, toward_light_N3 = np.split(config.lighting * strength_N10[:, :5], [1, 2], axis=1)
    saturation_N1, hue_N1, balance_N3 = np.split(config.colour * strength_N10[:, 5:], [1, 2], axis=1)
    grey_33 = np.outer(_LUMA, np.ones(3))
    saturating_N33 = grey_33 + (1 + saturation_N1[:, None]) * (np.eye(3) - grey_33)
    hue_N33 = Rotation.from_rotvec(hue_N1 * np.full(3, _FULL_HUE_RAD / math.sqrt(3))).as_matrix()
    maps_N44 = np.empty((len(strength_N10), 4, 4), np.float32)
    maps_N44[:, :3, :3] = saturating_N33 @ hue_N33 * ((1 + contrast_N1) * (1 + balance_N3 / 2))[:, None]
    maps_N44[:, 3, :3] = -127.5 * contrast_N1
    maps_N44[:, :, 3] = np.hstack([toward_light_N3 / 2, exposure_N1])
    return maps_N44
