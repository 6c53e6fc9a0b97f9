"""A video's map: the house from above, with the reference path and each agent's. Shapes: N viewpoints."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageChops

from habitat_sdb.data.angles import camera_axes
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.canvas import BACKGROUND, CARD, MUTED, REFERENCE, SHADOW, TEXT, Box, Canvas, Point
from habitat_sdb.drawing.floor_plans import Floors, PlanCamera, lane
from habitat_sdb.drawing.trace import Moment, viewpoint_numbers
from habitat_sdb.vision.sources.base import PictureSource

_MARGIN_M = 2.2
_LEGEND_HEIGHT = 28
_DIMMING = 0.35
_REFERENCE_PATH = "#21a06b"
# A quarter turn confuses whoever knows the house, so it must make the map this much larger.
_GAIN_FROM_TURNING = 1.15


class TopDownMap:
    """The map panel, framed to hold every path. `trajectories` gives each agent's by its colour."""

    def __init__(
        self,
        box: Box,
        house: House,
        source: PictureSource,
        reference: Sequence[int],
        trajectories: dict[str, list[int]],
    ) -> None:
        self._box = box._replace(height=box.height - _LEGEND_HEIGHT)
        self._house = house
        self._source = source
        self._reference = list(reference)
        self._trajectories = trajectories
        self._numbers = viewpoint_numbers(house)
        self._floors = Floors.of(house)
        self._backgrounds: dict[int, Image.Image] = {}

        points = house.position_N3[np.concatenate([reference, *trajectories.values()]), :2]
        extent_2 = np.ptp(points, axis=0) + 2 * _MARGIN_M
        upright, turned = (min((self._box.width, self._box.height) / sides) for sides in (extent_2, extent_2[::-1]))
        turns = turned > _GAIN_FROM_TURNING * upright
        self._centre_2 = (points.min(0) + points.max(0)) / 2
        self._heading = math.pi / 2 if turns else 0.0
        self._units_per_metre = turned if turns else upright
        self._middle_2 = np.array([self._box.width, self._box.height]) / 2
        self._place_N2 = self._place(house.position_N3)

    def draw_legend(self, canvas: Canvas) -> None:
        """Draws the strip under the map that says what each mark is."""
        canvas.rectangle(self._box._replace(height=self._box.height + _LEGEND_HEIGHT), CARD)
        x, y = self._box.at(20, self._box.height + _LEGEND_HEIGHT / 2)

        def name(text: str) -> float:
            canvas.text((x + 14, y), text, 13, MUTED)
            return x + canvas.text_width(text, 13) + 38

        _draw_start(canvas, (x, y))
        x = name("start")
        if len(self._reference) > 1:
            _draw_goal(canvas, (x, y))
            x = name("goal")
            canvas.line([(x - 9, y), (x + 9, y)], _REFERENCE_PATH, 12)
            x = name("reference")
        for row, colour in enumerate(self._trajectories):
            down = y + 7 * row - 3.5 * (len(self._trajectories) - 1)
            canvas.line([(x - 9, down), (x + 9, down)], colour, 3.5)
        name("agent" if len(self._trajectories) == 1 else "agents")

    def draw(self, frame: Canvas, moments: Sequence[Moment], candidates: Iterable[int]) -> None:
        """Draws each agent's trajectory so far, on the floor of the first that is still walking."""
        followed = next((moment for moment in moments if not moment.ended), moments[0])
        floor = int(np.abs(np.subtract(self._floors.heights, followed.position[2])).argmin())
        if floor not in self._backgrounds:
            self._backgrounds[floor] = self._background(frame, floor)
        canvas = Canvas(self._backgrounds[floor].copy(), frame.scale)

        # Two agents keep to either side of the way, so that both show where they share it.
        offsets = (0.0,) if len(moments) == 1 else (2.6, -2.6)
        ends = []
        for (colour, trajectory), moment, offset in zip(self._trajectories.items(), moments, offsets, strict=True):
            places = self._place_N2[trajectory[: moment.reached + 1]]
            here = self._place(np.array(moment.position))
            if not np.allclose(here, places[-1]):
                places = np.vstack([places, here])
            if len(places) > 1:
                canvas.line(lane(places, offset), colour, 4.5)
            sideways = (
                2 * offset * np.array([np.cos(moment.heading - self._heading), np.sin(moment.heading - self._heading)])
            )
            ends.append((here - sideways, moment.heading, colour))
        _draw_start(canvas, self._place_N2[self._reference[0]], 10)
        for viewpoint in candidates:
            if self._floors.floor_N[viewpoint] == floor:
                canvas.badge(self._place_N2[viewpoint], self._numbers[viewpoint], 11)
        for place, heading, colour in ends:
            fan = heading - self._heading + np.linspace(-0.7, 0.7, 9)
            canvas.polygon([place, *(place + 28 * np.stack([np.sin(fan), -np.cos(fan)], 1))], colour + "70")
            canvas.disc(place, 8, colour, TEXT)
        frame.paste(canvas.image, self._box)

    def _background(self, frame: Canvas, floor: int) -> Image.Image:
        """Returns what stays the same on a floor: its picture, its graph, the reference path and the goal."""
        size = frame.pixels(self._box)
        card = Image.new("RGB", size, CARD)
        if self._source.has_geometry:
            centre_3 = np.append(self._centre_2, self._floors.heights[floor])
            camera = PlanCamera(self._house, centre_3, size, self._units_per_metre * frame.scale, self._heading)
            card = ImageChops.lighter(Image.blend(camera.picture(self._source), card, _DIMMING), card)
        canvas = Canvas(card, frame.scale)
        place_N2 = self._place_N2
        here_N = self._floors.floor_N == floor
        for edge in np.argwhere(np.triu(self._house.joined_NN & here_N & here_N[:, None])):
            canvas.line(place_N2[edge], "#ffffff38", 1)
        for place in place_N2[here_N]:
            canvas.disc(place, 2.5, "#ffffff90")
        if len(self._reference) > 1:
            canvas.line(place_N2[self._reference], _REFERENCE_PATH, 16)
            _draw_goal(canvas, place_N2[self._reference[-1]], 16)
        if self._floors.name(floor):
            canvas.label((8, 18), self._floors.name(floor), 13, TEXT, 0)
        return canvas.image

    def _place(self, position_N3: np.ndarray) -> np.ndarray:
        """Returns where positions lie, in layout units from the map's corner."""
        right_and_down = camera_axes(self._heading, -math.pi / 2)[:2, :2]
        offset_N2 = (position_N3[..., :2] - self._centre_2) @ right_and_down.T * self._units_per_metre
        return offset_N2 + self._middle_2


def _draw_start(canvas: Canvas, place: Point, reach: float = 6) -> None:
    for colour, own in ((BACKGROUND, reach + 2), (TEXT, reach)):
        canvas.rectangle(Box(place[0] - own, place[1] - own, 2 * own, 2 * own), colour, 2)


def _draw_goal(canvas: Canvas, place: Point, radius: float = 9) -> None:
    canvas.disc(place, radius, SHADOW, REFERENCE)
    canvas.disc(place, radius / 3, REFERENCE)
