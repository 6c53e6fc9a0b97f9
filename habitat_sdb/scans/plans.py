"""Labelled plans of a house's storeys. Shapes: N viewpoints, T triangles, W stretches of wall."""

import io
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from habitat_sdb.data.angles import camera_axes
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.floor_plans import STOREY_GAP_M, storey_levels
from habitat_sdb.drawing.typography import families
from habitat_sdb.scans.floor import CAMERA_HEIGHT_M
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource

_MARGIN_M = 3.0
_PIXELS_PER_M = 70
_PLAN_PIXELS = (900, 3600)
_DPI = 100
# From this high, walls lean out by less than a pixel or two.
_ALTITUDE_M = 1000.0
_LONGEST_LABEL = 12
_JOINED = "#1565c0"
_GUESSED = "#e65100"
_LEFT_OUT = "#757575"


class Marks(NamedTuple):
    """What a plan shows besides the graph. Viewpoints are given by name."""

    rooms: Mapping[str, str] = {}
    left_out: Collection[str] = ()
    guessed: Collection[frozenset[str]] = ()  # edges
    levels: Sequence[float] = ()  # the height of each storey's floor, if not as `storey_levels` finds them


def labels_of(house: House) -> list[str]:
    """Returns each viewpoint's name or, if names are long, the first few characters, which tell them all apart."""
    longest = max(map(len, house.viewpoints))
    length = longest if longest <= _LONGEST_LABEL else 4
    while len({name[:length] for name in house.viewpoints}) < len(house):
        length += 1
    return [name[:length] for name in house.viewpoints]


def draw_floor_plans(house: House, source: PictureSource | None, marks: Marks | None = None) -> list[Image.Image]:
    """Returns a plan of each storey, from the lowest. Without a source that has a mesh, it shows the graph alone."""
    marks = marks or Marks()
    floor_N = house.position_N3[:, 2] - CAMERA_HEIGHT_M
    levels = marks.levels or storey_levels(floor_N)
    storey_N = np.abs(floor_N[:, None] - levels).argmin(1)
    corners_T33 = None
    if source and source.has_geometry:
        corners_T33 = np.concatenate([surface.corners_T33 for surface in read_mesh(source.files(house)[0]).surfaces])
    plans = []
    for storey, level in enumerate(levels):
        own_N = storey_N == storey
        shown_N = own_N | house.joined_NN[own_N].any(0)
        plan = _Plan(house.position_N3[shown_N if shown_N.any() else slice(None), :2])
        if source and corners_T33 is not None:
            plan.add_picture(house, source, level)
            plan.add_walls(_section(corners_T33, level + CAMERA_HEIGHT_M - 0.2))
        plan.add_graph(house, storey_N, storey, marks)
        plans.append(plan.finished(f"{house.scan}, floor {storey + 1} of {len(levels)}"))
    return plans


def _section(corners_T33: np.ndarray, height: float) -> np.ndarray:
    """Returns the (W, 2, 2) segments along which a level plane cuts the triangles."""
    above_T3 = corners_T33[..., 2] > height
    cut_T3 = above_T3 != np.roll(above_T3, -1, 1)
    triangle, corner = np.nonzero(cut_T3)
    start = corners_T33[triangle, corner]
    along = corners_T33[triangle, (corner + 1) % 3] - start
    return (start + along * (height - start[:, 2:]) / along[:, 2:])[:, :2].reshape(-1, 2, 2)


class _Plan:
    def __init__(self, place_N2: np.ndarray) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        self._low_2 = place_N2.min(0) - _MARGIN_M
        self._high_2 = place_N2.max(0) + _MARGIN_M
        size_2 = self._high_2 - self._low_2
        self._pixels_per_m = np.clip(_PIXELS_PER_M * size_2.max(), *_PLAN_PIXELS) / size_2.max()
        self._pixels_2 = np.ceil(size_2 * self._pixels_per_m).astype(int)
        self._figure = Figure(self._pixels_2 / _DPI + 1, _DPI)
        self._axes = self._figure.add_subplot(aspect="equal", xlabel="x (m)", ylabel="y (m)", autoscale_on=False)
        self._figure.subplots_adjust(0.05, 0.05, 0.99, 0.97)
        self._axes.set(xlim=(self._low_2[0], self._high_2[0]), ylim=(self._low_2[1], self._high_2[1]))
        for axis, metres in zip((self._axes.xaxis, self._axes.yaxis), size_2, strict=True):
            axis.set_major_locator(MaxNLocator(min(int(metres) + 1, 40), steps=[1, 2, 5, 10], integer=True))
        self._axes.grid(color="black", alpha=0.1)

    def add_picture(self, house: House, source: PictureSource, level: float) -> None:
        """Draws what lies below the cameras' height, fading whatever belongs to a lower storey."""
        eye_3 = np.append((self._low_2 + self._high_2) / 2, level + _ALTITUDE_M)
        pose = CameraPose(house, 0, eye_3 - house.position_N3[0], camera_axes(0.0, -math.pi / 2))
        width, height = self._pixels_2.tolist()
        intrinsics = Intrinsics(width, height, self._pixels_per_m * _ALTITUDE_M, _ALTITUDE_M - CAMERA_HEIGHT_M)
        depth_HW = source.depth([pose], intrinsics)[0].cpu().numpy()
        alpha_HW = np.select([depth_HW == 0, depth_HW > _ALTITUDE_M + STOREY_GAP_M], [0, 40], 200).astype(np.uint8)
        picture = np.dstack([np.asarray(source.picture(pose, intrinsics)), alpha_HW])
        self._axes.imshow(picture, extent=(*self._axes.get_xlim(), *self._axes.get_ylim()), interpolation="none")

    def add_walls(self, walls_W22: np.ndarray) -> None:
        self._lines(walls_W22, color="black", linewidth=1.5)

    def add_graph(self, house: House, storey_N: np.ndarray, storey: int, marks: Marks) -> None:
        """Draws a storey's viewpoints and their edges, and the viewpoints on other storeys that those lead to."""
        names = house.viewpoints
        place_N2 = house.position_N3[:, :2]
        own_N = storey_N == storey
        edges: dict[str, list[np.ndarray]] = {"edge": [], "guessed edge: check it": [], "not connected": []}
        for pair in np.argwhere(np.triu(house.joined_NN & (own_N | own_N[:, None]))):
            kind = "guessed edge: check it" if frozenset(names[end] for end in pair) in marks.guessed else "edge"
            edges["not connected" if names[pair[0]] in marks.left_out else kind].append(place_N2[pair])
        for (kind, segments), colour in zip(edges.items(), (_JOINED, _GUESSED, _LEFT_OUT), strict=True):
            if segments:
                self._lines(np.array(segments), color=colour, linewidth=2, label=kind)

        labels = labels_of(house)
        for index in np.flatnonzero(own_N | house.joined_NN[own_N].any(0)):
            colour = _LEFT_OUT if names[index] in marks.left_out else _JOINED
            if own_N[index]:
                self._label(place_N2[index], labels[index], "white", colour)
            else:
                self._label(place_N2[index], f"{labels[index]}, floor {storey_N[index] + 1}", colour, "white")
            if names[index] in marks.rooms:
                self._label(place_N2[index], marks.rooms[names[index]], "black", "#fff9c4", points_down=15)

    def finished(self, title: str) -> Image.Image:
        self._axes.set_title(title, loc="left", family=families(), parse_math=False)
        if self._axes.get_legend_handles_labels()[0]:
            self._axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
        file = io.BytesIO()
        self._figure.savefig(file, format="tiff", bbox_inches="tight")
        return Image.open(file).convert("RGB")

    def _lines(self, segments_W22: np.ndarray, **style: Any) -> None:
        """Draws them as one broken line, which is far quicker than a line each."""
        broken_W32 = np.pad(segments_W22, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        self._axes.plot(*broken_W32.reshape(-1, 2).T, **style)

    def _label(self, place_2: np.ndarray, text: str, colour: str, background: str, points_down: int = 0) -> None:
        label = self._axes.annotate(
            text, tuple(place_2), (0, -points_down), textcoords="offset points", parse_math=False
        )
        label.set(color=colour, family=families(), size=9, ha="center", va="center", in_layout=False)
        label.set_bbox({"boxstyle": "round,pad=0.25", "facecolor": background, "edgecolor": colour, "linewidth": 0.6})
