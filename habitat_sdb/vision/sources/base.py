"""What every source of pictures offers. Shapes: N poses, H x W pixels."""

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
    """A pinhole camera. With one, a pose's turn holds the camera's right, down and forward axes."""

    width: int
    height: int
    focal: float
    near_m: float = NEAR_M


class PictureSource(ABC):
    has_geometry = False

    @abstractmethod
    def files(self, house: House) -> list[Path]:
        """All that a house's pictures are made from. Raises UserError if one is missing."""

    @abstractmethod
    def look(self, poses: Sequence[CameraPose], rays: Rays) -> Tensor:
        """uint8 RGB, shaped (N, *rays.shape), on the rays' device. Poses may be in any mix of houses."""

    @abstractmethod
    def picture(self, pose: CameraPose, intrinsics: Intrinsics) -> Image.Image: ...

    def depth(self, poses: Sequence[CameraPose], intrinsics: Intrinsics) -> Tensor:
        """(N, H, W) metres along each camera's axis; 0 where there is nothing."""
        raise UserError("Photographs hold no depth. Use vision.source=mesh.")

    @property
    def evicting(self) -> bool:
        """Whether houses are being dropped from memory to make room for others."""
        return False

    def prefetch(self, houses: Sequence[House]) -> None:  # noqa: B027
        """These houses will be looked at next, in this order, and may start loading."""

    def release(self, house: House) -> None:  # noqa: B027
        """This house will not be looked at again."""
