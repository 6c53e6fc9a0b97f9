"""The pictures of houses that a report holds: panoramas, floor plans and single views."""

import io
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.floor_plans import Floors, PlanCamera
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, PictureSource
from habitat_sdb.vision.sources.factory import for_filming, open_source

_STRIP = (640, 160)
_STRIPS_AT_ONCE = 16
_PLAN_MARGIN_M = 3.0
_PLAN_PIXELS_PER_METRE = 40
_PLAN_LONGEST_SIDE = 1200
# Plans are faded, so that routes and labels stand out on them.
_FADING = 0.5


class Plan(NamedTuple):
    """A floor from above, and the metres that its picture spans."""

    picture: Image.Image
    west: float
    east: float
    south: float
    north: float


class HousePictures(NamedTuple):
    """One house's pictures as JPEG files, in the form that the page's script reads."""

    strips: dict[int, bytes]  # by viewpoint
    plans: dict[int, dict[str, bytes | float]]  # by floor


class Photographer:
    """Draws the houses that have pictures. `asked` is mesh or skybox if the user insists on one."""

    def __init__(self, config: Config, data: DataFolder, asked: str | None) -> None:
        self._vision = config.vision
        self._data = data
        self._asked = asked
        self.device = resolve_device(config.device)
        self._rays = Rays.of_strip(*_STRIP, self.device)
        self._sources: dict[str, PictureSource] = {}
        self._warned = False
        self.labels: dict[str, str] = {}  # what each drawn house's pictures come from

    def source_for(self, house: House) -> PictureSource:
        vision = for_filming(self._vision, self._data, house.scan, self._asked)
        settings = repr(vision)
        if settings not in self._sources:
            self._sources[settings] = open_source(vision, self._data, self.device, finest=True)
        self.labels[house.scan] = picture_label(vision)
        return self._sources[settings]

    def draw(self, house: House, viewpoints: Collection[int], keep: bool) -> HousePictures:
        """Draws these viewpoints' panoramas and every floor. Unless `keep`, the house then leaves memory."""
        try:
            source = self.source_for(house)
            pictures = HousePictures(self._strips(source, house, sorted(viewpoints)), _plans(source, house))
        except UserError as error:
            if self._asked:
                raise
            if not self._warned:
                print(f"Some pictures are left out: {error}", file=sys.stderr)
            self._warned = True
            self.labels.pop(house.scan, None)
            return HousePictures({}, {})
        if not keep:
            source.release(house)
        return pictures

    def _strips(self, source: PictureSource, house: House, viewpoints: Sequence[int]) -> dict[int, bytes]:
        strips = {}
        for start in range(0, len(viewpoints), _STRIPS_AT_ONCE):
            batch = viewpoints[start : start + _STRIPS_AT_ONCE]
            drawn = source.look([CameraPose(house, viewpoint) for viewpoint in batch], self._rays).cpu().numpy()
            for viewpoint, pixels in zip(batch, drawn, strict=True):
                strips[viewpoint] = _jpeg(Image.fromarray(pixels))
        return strips


def draw_plan(
    source: PictureSource, house: House, height: float, low_2: np.ndarray, high_2: np.ndarray, pixels_per_metre: float
) -> Plan:
    """Draws the floor whose cameras stand at `height`, between two corners, with north up and on white."""
    width, depth = np.ceil((high_2 - low_2) * pixels_per_metre).astype(int).tolist()
    centre_2 = (low_2 + high_2) / 2
    picture = PlanCamera(house, np.append(centre_2, height), (width, depth), pixels_per_metre).picture_on(
        "white", source
    )
    faded = Image.blend(picture, Image.new("RGB", picture.size, "white"), _FADING)
    reach_2 = np.array([width, depth]) / pixels_per_metre / 2
    return Plan(faded, *np.stack([centre_2 - reach_2, centre_2 + reach_2], 1).flatten().tolist())


def _plans(source: PictureSource, house: House) -> dict[int, dict[str, bytes | float]]:
    if not source.has_geometry:
        return {}
    floors = Floors.of(house)
    plans = {}
    for floor, height in enumerate(floors.heights):
        place_N2 = house.position_N3[floors.floor_N == floor, :2]
        low_2 = place_N2.min(0) - _PLAN_MARGIN_M
        high_2 = place_N2.max(0) + _PLAN_MARGIN_M
        pixels_per_metre = min(_PLAN_PIXELS_PER_METRE, _PLAN_LONGEST_SIDE / (high_2 - low_2).max())
        plan = draw_plan(source, house, height, low_2, high_2, pixels_per_metre)
        plans[floor] = plan._asdict() | {"picture": _jpeg(plan.picture)}
    return plans


def _jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "jpeg", quality=70)
    return file.getvalue()
