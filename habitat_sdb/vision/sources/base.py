"""The interface of every source of pictures. Shapes: N poses, H x W pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.houses import House
from habitat_sdb.vision.cameras import NEAR_M
from habitat_sdb.vision.rays import Rays


class CameraPose(NamedTuple):
    house: House
    viewpoint: int
    offset_3: np.ndarray = np.zeros(3)  # metres from the viewpoint; a photograph cannot follow it
    rotation_33: np.ndarray = np.eye(3)  # a ray r, as a row, looks along r @ rotation_33 in the world

    @property
    def position_3(self) -> np.ndarray:
        return self.house.position_N3[self.viewpoint] + self.offset_3


class Intrinsics(NamedTuple):
    """A pinhole camera. When one is given, a pose's rotation holds the camera's right, down and forward axes."""

    width: int
    height: int
    focal: float
    near_m: float = NEAR_M


class PictureSource(ABC):
    has_geometry = False

    @abstractmethod
    def files(self, house: House) -> list[Path]:
        """Returns every file that a house's pictures are made from. Raises UserError if one is missing."""

    @abstractmethod
    def look(self, poses: Sequence[CameraPose], rays: Rays) -> Tensor:
        """Renders the rays from each pose, in any mix of houses, as (N, *rays.shape) uint8 RGB on the rays' device."""

    @abstractmethod
    def picture(self, pose: CameraPose, intrinsics: Intrinsics) -> Image.Image: ...

    def depth(self, poses: Sequence[CameraPose], intrinsics: Intrinsics) -> Tensor:
        """Returns (N, H, W) metres along each camera's axis, with 0 where there is nothing."""
        raise UserError("Photographs hold no depth. Use vision.source=mesh.")

    @property
    def evicting(self) -> bool:
        """Returns whether houses are being dropped from memory to make room for others."""
        return False

    def prefetch(self, houses: Sequence[House]) -> None:  # noqa: B027
        """May start loading these houses, which will be drawn next, in this order."""

    def release(self, house: House) -> None:  # noqa: B027
        """May free a house that will not be drawn again."""
