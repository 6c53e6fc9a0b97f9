"""The house from above, with the reference path and the agent's."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from habitat_sdb.data.angles import camera_axes
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.canvas import AGENT, CARD, REFERENCE, SHADOW, TEXT, Box, Canvas
from habitat_sdb.drawing.trace import Moment
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

_MARGIN_M = 3.5
_ALTITUDE_M = 30.0
_CUT_ABOVE_CAMERA_M = 0.6
_FLOOR_BELOW_CAMERA_M = 1.5


class TopDownMap:
    """The map panel, framed to hold both paths."""

    def __init__(self, box: Box, house: House, reference: Sequence[int], trajectory: Sequence[int]) -> None:
        self._box = box
        self._house = house
        self._reference = list(reference)
        self._trajectory = list(trajectory)
        points = house.position_N3[[*reference, *trajectory]]
        low = points.min(0)
        high = points.max(0)
        self._centre = np.append((low + high)[:2] / 2, high[2])
        self._lowest = low[2]
        self._units_per_metre = min(np.array([box.width, box.height]) / ((high - low)[:2] + 2 * _MARGIN_M))

    def _draw_floor_plan(self, canvas: Canvas, source: PictureSource) -> None:
        """Draws the house from above. The near plane cuts away all that lies over the route's highest storey."""
        focal = self._units_per_metre * canvas.scale * (_ALTITUDE_M + _FLOOR_BELOW_CAMERA_M)
        eye = self._centre + np.array([0, 0, _ALTITUDE_M])
        down = camera_axes(0.0, -math.pi / 2)
        intrinsics = Intrinsics(*canvas.pixels(self._box), focal, near_m=_ALTITUDE_M - _CUT_ABOVE_CAMERA_M)
        picture = source.picture(CameraPose(self._house, 0, eye - self._house.position_N3[0], down), intrinsics)
        canvas.paste(Image.blend(picture, Image.new("RGB", picture.size, CARD), 0.4), self._box)

    def draw_background(self, canvas: Canvas, source: PictureSource) -> None:
        """Draws what stays the same in every frame: the floor, the graph and the reference path."""
        canvas.rectangle(self._box, CARD)
        if source.has_geometry:
            self._draw_floor_plan(canvas, source)

        position_N3 = self._house.position_N3
        box = self._box
        place_N2 = self._place(position_N3)
        shown_N = (np.abs(place_N2 - box.at(box.width / 2, box.height / 2)) < (box.width / 2, box.height / 2)).all(1)
        shown_N &= (position_N3[:, 2] > self._lowest - 1) & (position_N3[:, 2] < self._centre[2] + 1)
        for edge in np.argwhere(np.triu(self._house.joined_NN & shown_N & shown_N[:, None])):
            canvas.line(place_N2[edge], "#ffffff38", 1)
        for place in place_N2[shown_N]:
            canvas.disc(place, 2.5, "#ffffff90")
        canvas.disc(place_N2[self._reference[0]], 7, TEXT)
        canvas.label(box.at(8, box.height - 16), "agent", 12, AGENT, 0)
        if len(self._reference) > 1:
            canvas.line(place_N2[self._reference], REFERENCE, 8)
            canvas.disc(place_N2[self._reference[-1]], 11, SHADOW, REFERENCE)
            canvas.label(box.at(58, box.height - 16), "reference", 12, REFERENCE, 0)

    def draw_agent(self, canvas: Canvas, moment: Moment) -> None:
        """Draws the trajectory so far, and where the agent faces."""
        places = self._place(
            np.vstack([self._house.position_N3[self._trajectory[: moment.reached + 1]], moment.position])
        )
        canvas.line(places, AGENT, 3.5)
        headings = moment.heading + np.linspace(-0.7, 0.7, 9)
        canvas.polygon(
            [places[-1], *(places[-1] + 28 * np.stack([np.sin(headings), -np.cos(headings)], 1))],
            AGENT + "70",
        )
        canvas.disc(places[-1], 7, AGENT, TEXT)

    def _place(self, position_N3: np.ndarray) -> np.ndarray:
        offset_N2 = (position_N3 - self._centre)[:, :2] * (1, -1) * self._units_per_metre
        return offset_N2 + self._box.at(self._box.width / 2, self._box.height / 2)
