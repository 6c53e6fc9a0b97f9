"""Draws meshes with our own rasteriser. Shapes: F frames."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common import disk_cache
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.houses import House
from habitat_sdb.vision import cache
from habitat_sdb.vision.cameras import pinhole
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.raster.factory import rasteriser_for
from habitat_sdb.vision.raster.kernels import INVERSE_DEPTH_SCALE
from habitat_sdb.vision.scene import Scene, ViewingConditions, build_scene
from habitat_sdb.vision.sources.base import Intrinsics
from habitat_sdb.vision.sources.mesh import MeshSource

_BANDS = 8


class BuiltinRenderer(MeshSource):
    def prefetch(self, houses: Sequence[House]) -> None:
        self.scene_lru.prefetch({self._key(house): partial(self._load, house) for house in houses})

    def _key_of(self, house: House) -> str:
        viewing = self._pixels_per_radian and (self._pixels_per_radian, house.position_N3.tolist())
        return disk_cache.digest(disk_cache.content_digest(self.files(house)), viewing, cache.PICTURE_VERSION)

    def _load(self, house: House) -> Scene:
        key = str(self._key(house))
        scene = cache.read_scene(key)
        if scene is None:
            viewing = ViewingConditions(house.position_N3, self._pixels_per_radian) if self._pixels_per_radian else None
            scene = build_scene(read_mesh(self._locate(house.scan)), viewing)
            cache.write_scene(key, scene)
        return scene.to(self._device)

    def _draw(
        self, scenes: Sequence[Scene], position_F3: np.ndarray, axes_F33: np.ndarray, intrinsics: Intrinsics
    ) -> Tensor:
        if len(scenes) > 1:
            return self._rasterise(
                scenes, pinhole(position_F3, axes_F33, *intrinsics), intrinsics.height, intrinsics.width
            )
        # A lone picture is drawn as bands, since on a CPU each frame has one thread.
        rows = -(-intrinsics.height // _BANDS)
        cameras_F12 = pinhole(position_F3, axes_F33, *intrinsics).repeat(_BANDS, 0)
        cameras_F12[:, 6:9] -= rows * np.arange(_BANDS)[:, None] * cameras_F12[:, 9:12]
        bands = self._rasterise([scenes[0]] * _BANDS, cameras_F12, rows, intrinsics.width)
        return bands.view(1, -1, intrinsics.width)[:, : intrinsics.height]

    def _draw_depth(
        self, scenes: Sequence[Scene], position_F3: np.ndarray, axes_F33: np.ndarray, intrinsics: Intrinsics
    ) -> Tensor:
        inverse_depth_FHW = self._rasterise(
            scenes, pinhole(position_F3, axes_F33, *intrinsics), intrinsics.height, intrinsics.width, False
        )
        return (intrinsics.near_m * float(INVERSE_DEPTH_SCALE) / inverse_depth_FHW).nan_to_num_(posinf=0)

    def _rasterise(
        self, scenes: Sequence[Scene], cameras_F12: np.ndarray, height: int, width: int, shaded: bool = True
    ) -> Tensor:
        cameras = upload(cameras_F12, self._device)
        draw = rasteriser_for(self._device).draw
        front_FHW = draw(scenes, cameras, height, width, shaded)
        if not shaded or all(len(scene.max_transparency_KM) == 1 for scene in scenes):
            return front_FHW
        solid = {id(scene): scene._replace(max_transparency_KM=scene.max_transparency_KM[-1:]) for scene in scenes}
        return _blend(front_FHW, draw([solid[id(scene)] for scene in scenes], cameras, height, width))


def _blend(front_FHW: Tensor, back_FHW: Tensor) -> Tensor:
    """Returns the front's colours laid over the back's, by the front's transparency."""
    front_FHW4, back_FHW4 = (colours[..., None].view(torch.uint8).int() for colours in (front_FHW, back_FHW))
    transparency_FHW1 = front_FHW4[..., 3:]
    mixed_FHW4 = (front_FHW4 * (255 - transparency_FHW1) + back_FHW4 * transparency_FHW1 + 127) // 255
    return mixed_FHW4.to(torch.uint8).view(torch.int32)[..., 0]
