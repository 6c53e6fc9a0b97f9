"""Both mesh renderers draw a panorama as six cube faces, and resample those. Shapes: N poses, C cameras, F frames."""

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
_scene_lrus: WeakValueDictionary[tuple, SceneLru[Any]] = WeakValueDictionary()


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
        self.scene_lru = _scene_lrus.setdefault((type(self), device, budget_gb), SceneLru(_budget(budget_gb, device)))

    @abstractmethod
    def _key_of(self, house: House) -> Hashable: ...

    @abstractmethod
    def _load(self, house: House) -> Any: ...

    @abstractmethod
    def _draw(
        self, scenes: Sequence[Any], position_F3: np.ndarray, axes_F33: np.ndarray, intrinsics: Intrinsics
    ) -> Tensor:
        """Returns (F, H, W) int32 colours, with red, green and blue in the low three bytes."""

    @abstractmethod
    def _draw_depth(
        self, scenes: Sequence[Any], position_F3: np.ndarray, axes_F33: np.ndarray, intrinsics: Intrinsics
    ) -> Tensor:
        """Returns (F, H, W) depths in metres."""

    def files(self, house: House) -> list[Path]:
        return scene_files(self._locate(house.scan))

    def look(self, poses: Sequence[CameraPose], rays: Rays) -> Tensor:
        size = rays.face_size
        faces_FSS = self._frames(self._draw, poses, Intrinsics(size, size, size / 2 - 1), CUBE_AXES)
        rgb_NP3 = rasteriser_for(self._device).resample(faces_FSS.view(-1, 6, size, size), rays.taps_P)
        return rgb_NP3.view(-1, *rays.shape)

    def picture(self, pose: CameraPose, intrinsics: Intrinsics) -> Image.Image:
        colours_1HW = self._frames(self._draw, [pose], intrinsics).cpu()
        return Image.frombytes(
            "RGB", (intrinsics.width, intrinsics.height), colours_1HW.numpy().tobytes(), "raw", "RGBX"
        )

    def depth(self, poses: Sequence[CameraPose], intrinsics: Intrinsics) -> Tensor:
        return self._frames(self._draw_depth, poses, intrinsics)

    @property
    def evicting(self) -> bool:
        return self.scene_lru.evicting

    def release(self, house: House) -> None:
        self.scene_lru.drop(self._key(house))

    def _key(self, house: House) -> Hashable:
        if house not in self._keys:
            self._keys[house] = self._key_of(house)
        return self._keys[house]

    def _frames(
        self,
        draw: Callable[..., Tensor],
        poses: Sequence[CameraPose],
        intrinsics: Intrinsics,
        axes_C33: np.ndarray = _STRAIGHT_AHEAD,
    ) -> Tensor:
        """Draws C frames for each pose, in as many houses at a time as the budget holds."""
        houses = list(dict.fromkeys(pose.house for pose in poses))
        order: list[int] = []
        drawn = []
        while houses:
            group = houses[: self.scene_lru.capacity]
            houses = houses[len(group) :]
            rows = [row for row, pose in enumerate(poses) if pose.house in group]
            drawn.append(self._draw_group(draw, group, [poses[row] for row in rows], intrinsics, axes_C33))
            order += rows
        if len(drawn) == 1:
            return drawn[0]
        frames_NCHW = torch.cat(drawn).unflatten(0, (len(poses), -1))
        return frames_NCHW[upload(np.argsort(order), self._device)].flatten(0, 1)

    def _draw_group(
        self,
        draw: Callable[..., Tensor],
        group: list[House],
        poses: list[CameraPose],
        intrinsics: Intrinsics,
        axes_C33: np.ndarray,
    ) -> Tensor:
        scenes = {house: self.scene_lru.get(self._key(house), partial(self._load, house)) for house in group}
        position_F3 = np.array([pose.position_3 for pose in poses]).repeat(len(axes_C33), 0)
        axes_F33 = (axes_C33 @ np.array([pose.rotation_33 for pose in poses])[:, None]).reshape(-1, 3, 3)
        return draw([scenes[pose.house] for pose in poses for _ in axes_C33], position_F3, axes_F33, intrinsics)


def _budget(budget_gb: float | None, device: torch.device) -> float:
    return default_budget(device) if budget_gb is None else budget_gb * 2**30
