"""A set of houses, ready to be walked in and looked at."""

import dataclasses
from collections.abc import Iterable
from typing import cast
from weakref import WeakValueDictionary

import torch

from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.vision.encoders import check_checksum
from habitat_sdb.vision.features import FeatureSource
from habitat_sdb.vision.objects import CroppedObjects, Objects, StoredObjects
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.sources.factory import resolve_source
from habitat_sdb.vision.stored import stored_source


@dataclasses.dataclass
class SceneAssets:
    """The graphs, panoramas and objects of a set of houses."""

    data: DataFolder
    graphs: NavGraphs
    panoramas: FeatureSource
    # With its source chosen and its checksum filled in.
    vision: VisionConfig = dataclasses.field(default_factory=VisionConfig)
    objects: Objects | None = None


_open_assets: WeakValueDictionary[str, SceneAssets] = WeakValueDictionary()


def open_assets(vision: VisionConfig, data: DataFolder, scans: Iterable[str], device: torch.device) -> SceneAssets:
    """Returns these houses' assets. Their users in one process share one encoder, and one copy of each feature."""
    scans = sorted(set(scans))
    vision = resolve_source(vision, data, scans)
    key = repr((dataclasses.replace(vision, checksum=None), data.config, data.roots, scans, device))
    assets = _open_assets.get(key)
    if assets is None:
        houses = [data.house(scan) for scan in scans]
        features = (stored_source(vision) if vision.stored else Panoramas)(vision, data, houses, device)
        objects: Objects | None = None
        if vision.stored_objects:
            objects = StoredObjects(vision, data, houses, device)
        elif vision.objects:
            objects = CroppedObjects(vision, data, houses, cast(Panoramas, features), device)
        pinned = dataclasses.replace(vision, checksum=features.checksum)
        assets = SceneAssets(data, NavGraphs(houses, device), features, pinned, objects)
        _open_assets[key] = assets
    check_checksum(vision, assets.vision.checksum)
    return assets
