"""What both mesh renderers share: a panorama is six drawn faces, resampled. Shapes: N shots, C cameras, F frames."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from habitat_sdb.common.transfer import upload
from habitat_sdb.data.houses import House
from habitat_sdb.vision.cameras import CUBE_AXES
from habitat_sdb.vision.meshes.formats import scene_files
from habitat_sdb.vision.raster.factory import rasteriser_for
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource
from habitat_sdb.vision.sources.scene_lru import SceneLru, default_budget

_STRAIGHT_AHEAD = np.eye(3)[None]
# One for each renderer and device, so that a process holds one copy of a house.
_holdings: WeakValueDictionary[tuple, SceneLru[Any]] = WeakValueDictionary()


class MeshSource(PictureSource):
    has_geometry = True

    def __init__(
        self,
        locate: Callable[[str], Path],
        device: torch.device,
        budget_gb: float | None = None,
        pixels_per_radian: float | None = None,
    ) -> None:
        """`locate` gives a scan's scene file. `pixels_per_radian` promises that no finer picture will be asked for."""
        self._locate = locate
        self._device = device
        self._pixels_per_radian = pixels_per_radian
        self._keys: dict[House, Hashable] = {}
        self.holding = _holdings.setdefault((type(self), device, budget_gb), SceneLru(_budget(budget_gb, device)))

    @abstractmethod
    def _key_of(self, house: House) -> Hashable: ...

    @abstractmethod
    def _load(self, house: House) -> Any: ...

    @abstractmethod
    def _draw(self, scenes: Sequence[Any], position_F3: np.ndarray, axes_F33: np.ndarray, lens: Intrinsics) -> Tensor:
        """(F, H, W) int32 colours, 0x00BBGGRR."""

    @abstractmethod
    def _measure(
        self, scenes: Sequence[Any], position_F3: np.ndarray, axes_F33: np.ndarray, lens: Intrinsics
    ) -> Tensor:
        """(F, H, W) depths."""

    def files(self, house: House) -> list[Path]:
        return scene_files(self._locate(house.scan))

    def look(self, shots: Sequence[CameraPose], rays: Rays) -> Tensor:
        size = rays.face_size
        faces_FSS = self._frames(self._draw, shots, Intrinsics(size, size, size / 2 - 1), CUBE_AXES)
        rgb_NP3 = rasteriser_for(self._device).resample(faces_FSS.view(-1, 6, size, size), rays.taps_P)
        return rgb_NP3.view(-1, *rays.shape)

    def picture(self, shot: CameraPose, lens: Intrinsics) -> Image.Image:
        colours_1HW = self._frames(self._draw, [shot], lens).cpu()
        return Image.frombytes("RGB", (lens.width, lens.height), colours_1HW.numpy().tobytes(), "raw", "RGBX")

    def depth(self, shots: Sequence[CameraPose], lens: Intrinsics) -> Tensor:
        return self._frames(self._measure, shots, lens)

    @property
    def evicting(self) -> bool:
        return self.holding.evicting

    def release(self, house: House) -> None:
        self.holding.drop(self._key(house))

    def _key(self, house: House) -> Hashable:
        if house not in self._keys:
            self._keys[house] = self._key_of(house)
        return self._keys[house]

    def _frames(
        self,
        draw: Callable[..., Tensor],
        shots: Sequence[CameraPose],
        lens: Intrinsics,
        axes_C33: np.ndarray = _STRAIGHT_AHEAD,
    ) -> Tensor:
        """Draws C frames for each shot, in as many houses at a time as the budget holds."""
        houses = list(dict.fromkeys(shot.house for shot in shots))
        order: list[int] = []
        drawn = []
        while houses:
            group = houses[: self.holding.capacity]
            houses = houses[len(group) :]
            rows = [row for row, shot in enumerate(shots) if shot.house in group]
            drawn.append(self._draw_group(draw, group, [shots[row] for row in rows], lens, axes_C33))
            order += rows
        if len(drawn) == 1:
            return drawn[0]
        frames_NCHW = torch.cat(drawn).unflatten(0, (len(shots), -1))
        return frames_NCHW[upload(np.argsort(order), self._device)].flatten(0, 1)

    def _draw_group(
        self,
        draw: Callable[..., Tensor],
        group: list[House],
        shots: list[CameraPose],
        lens: Intrinsics,
        axes_C33: np.ndarray,
    ) -> Tensor:
        scenes = {house: self.holding.get(self._key(house), partial(self._load, house)) for house in group}
        position_F3 = np.array([shot.position_3 for shot in shots]).repeat(len(axes_C33), 0)
        axes_F33 = (axes_C33 @ np.array([shot.turn_33 for shot in shots])[:, None]).reshape(-1, 3, 3)
        return draw([scenes[shot.house] for shot in shots for _ in axes_C33], position_F3, axes_F33, lens)


def _budget(budget_gb: float | None, device: torch.device) -> float:
    return default_budget(device) if budget_gb is None else budget_gb * 2**30
