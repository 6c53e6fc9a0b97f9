"""The houses of Habitat environments. Scenes, object boxes and the encoder are each opened only when needed."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import cast
from weakref import WeakValueDictionary

import numpy as np
import torch

from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.episodes import PredictedObject
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.scene_assets import SceneAssets, open_assets
from habitat_sdb.vision.features import FeatureSource
from habitat_sdb.vision.objects import StoredObjects
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics, PictureSource
from habitat_sdb.vision.sources.factory import PUBLISHED_OBJECTS, for_filming, open_source, resolve_source


class Houses:
    def __init__(self, vision: VisionConfig, data: DataFolder, scans: list[str], device: torch.device) -> None:
        self.data = data
        self.scans = scans
        self.vision = resolve_source(vision, data, scans)
        self.graphs = NavGraphs([data.house(scan) for scan in scans], device)
        self._device = device

    @cached_property
    def blind_assets(self) -> SceneAssets:
        """The graphs, with features of width 0."""
        no_features_NV0 = torch.empty(len(self.graphs.viewpoint_N), VIEWS, 0, device=self._device)
        plain = dataclasses.replace(self.vision, augment=False, pixels=False, tune=0)
        return SceneAssets(self.data, self.graphs, FeatureSource(no_features_NV0), plain)

    @cached_property
    def assets(self) -> SceneAssets:
        """All that a policy sees, which takes the encoder or a feature file."""
        return open_assets(self.vision, self.data, self.scans, self._device)

    @cached_property
    def picture_vision(self) -> VisionConfig:
        """The settings for pictures, which name no stored features and no encoder with weights."""
        vision = for_filming(self.vision, self.data, self.scans[0])
        objects = vision.objects if self._box_layout else None
        return dataclasses.replace(vision, encoder="colours", checksum=None, tune=0, objects=objects)

    @cached_property
    def panoramas(self) -> Panoramas:
        return Panoramas(self.picture_vision, self.data, self.graphs.houses, self._device)

    @cached_property
    def source(self) -> PictureSource:
        """A source with enough detail for a camera of any size."""
        return open_source(self.picture_vision, self.data, self._device, finest=True)

    def picture(self, pose: CameraPose, intrinsics: Intrinsics) -> np.ndarray:
        """Returns (H, W, 3) uint8 RGB."""
        if self.vision.blank:
            return np.zeros((intrinsics.height, intrinsics.width, 3), np.uint8)
        return np.array(self.source.picture(pose, intrinsics))

    def depth(self, pose: CameraPose, intrinsics: Intrinsics) -> np.ndarray:
        """Returns (H, W) metres along the camera's axis, and 0 where there is no surface."""
        if self.vision.blank:
            return np.zeros((intrinsics.height, intrinsics.width), np.float32)
        return self.source.depth([pose], intrinsics)[0].cpu().numpy()

    @cached_property
    def objects(self) -> list[list[PredictedObject]]:
        """The objects at each node, in the order of a policy's object features."""
        if self.vision.stored_objects:
            stored = StoredObjects(self.vision, self.data, self.graphs.houses, self._device)
            return cast(list[list[PredictedObject]], stored.listed)
        if not self._box_layout:
            return [[] for _ in range(len(self.graphs.viewpoint_N))]
        return [
            [PredictedObject(object_id, box.direction, box.size) for object_id, box in boxes.items()]
            for scan in self.scans
            for boxes in self.data.boxes(self._box_layout, scan)
        ]

    def object_names(self, scan: str, viewpoint: int) -> dict[str, str]:
        """Returns the names that the box file gives a viewpoint's objects, by their ids."""
        layout = self.vision.objects
        if self.vision.stored_objects:
            # Only REVERIE's published features share their ids with a box file.
            named = Path(str(layout)).name == PUBLISHED_OBJECTS["reverie"] and self.data.has_boxes("reverie")
            layout = "reverie" if named else None
        if not layout:
            return {}
        return {object_id: box.name for object_id, box in self.data.boxes(layout, scan)[viewpoint].items()}

    @property
    def _box_layout(self) -> str | None:
        """The benchmark whose box file lists the objects, if that file is there."""
        layout = self.vision.objects
        return layout if layout and not self.vision.stored_objects and self.data.has_boxes(layout) else None


_opened: WeakValueDictionary[str, Houses] = WeakValueDictionary()


def open_houses(vision: VisionConfig, data: DataFolder, scans: Iterable[str], device: torch.device) -> Houses:
    """Returns the one copy that all of a process's environments with these settings share."""
    scans = sorted(set(scans))
    key = repr((vision, data.config, data.roots, scans, device))
    houses = _opened.get(key)
    if houses is None:
        houses = Houses(vision, data, scans, device)
        _opened[key] = houses
    return houses
