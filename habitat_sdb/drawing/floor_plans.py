"""A house from above: its floors, their pictures, and lines to draw on those. Shapes: N viewpoints, H hops."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from habitat_sdb.data.angles import camera_axes
from habitat_sdb.data.houses import House
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

STOREY_GAP_M = 1.8
_ALTITUDE_M = 40.0
_CUT_ABOVE_CAMERA_M = 0.4
_FLOOR_BELOW_CAMERA_M = 1.5


def storey_levels(height_N: np.ndarray) -> list[float]:
    """Returns the heights at which many viewpoints lie, from the lowest."""
    levels: list[float] = []
    while len(height_N):
        ordered_N = np.sort(height_N)
        crowd_N = np.searchsorted(ordered_N, ordered_N + 0.2) - np.searchsorted(ordered_N, ordered_N - 0.2)
        levels.append(float(ordered_N[crowd_N.argmax()]))
        height_N = height_N[np.abs(height_N - levels[-1]) > STOREY_GAP_M]
    return sorted(levels)


class Floors(NamedTuple):
    """A house's floors, from the lowest."""

    heights: list[float]  # of the cameras on each
    floor_N: np.ndarray

    @classmethod
    def of(cls, house: House) -> "Floors":
        height_N = house.position_N3[:, 2]
        heights = storey_levels(height_N)
        return cls(heights, np.abs(height_N[:, None] - heights).argmin(1))

    def name(self, floor: int) -> str:
        """Returns a floor's caption, which is empty in a house of one floor."""
        return f"Floor {floor + 1} of {len(self.heights)}" if len(self.heights) > 1 else ""


class PlanCamera(NamedTuple):
    """A camera that looks down on one floor. Its near plane cuts away the ceiling and all above."""

    house: House
    centre_3: np.ndarray  # at the height of that floor's cameras
    size: tuple[int, int]
    pixels_per_metre: float  # on the floor
    heading: float = 0.0  # which way is up in the picture

    def picture(self, source: PictureSource) -> Image.Image:
        """Returns the floor, on black."""
        return source.picture(*self._shot())

    def picture_on(self, colour: str, source: PictureSource) -> Image.Image:
        """Returns the floor, with `colour` wherever there is no house."""
        pose, intrinsics = self._shot()
        empty = Image.fromarray((source.depth([pose], intrinsics)[0] == 0).cpu().numpy())
        return Image.composite(Image.new("RGB", self.size, colour), self.picture(source), empty)

    def _shot(self) -> tuple[CameraPose, Intrinsics]:
        offset_3 = self.centre_3 + np.array([0, 0, _ALTITUDE_M]) - self.house.position_N3[0]
        focal = self.pixels_per_metre * (_ALTITUDE_M + _FLOOR_BELOW_CAMERA_M)
        pose = CameraPose(self.house, 0, offset_3, camera_axes(self.heading, -math.pi / 2))
        return pose, Intrinsics(*self.size, focal, near_m=_ALTITUDE_M - _CUT_ABOVE_CAMERA_M)


def lane(points: np.ndarray, offset: float) -> np.ndarray:
    """Returns each hop's two ends in turn, moved sideways so that shared stretches and returns show.

    A positive `offset` is to the right of the way if y points up, and to the left if it points down.
    """
    hop_H2 = np.diff(points, axis=0)
    side_H2 = hop_H2[:, ::-1] * (1, -1) / np.linalg.norm(hop_H2, axis=1, keepdims=True).clip(1e-6)
    return (np.stack([points[:-1], points[1:]], 1) + offset * side_H2[:, None]).reshape(-1, 2)
