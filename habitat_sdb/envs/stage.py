"""A set of houses, ready to be walked in and looked at."""

from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch

from habitat_sdb.configs.schema import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.atlas import Atlas
from habitat_sdb.vision.panoramas import FeatureSource, Panoramas


@dataclass
class Stage:
    data: DataFolder
    atlas: Atlas
    panoramas: FeatureSource


_open_stages: WeakValueDictionary[str, Stage] = WeakValueDictionary()


def open_stage(vision: VisionConfig, data: DataFolder, scans: Iterable[str], device: torch.device) -> Stage:
    """Users of the same houses in one process share one encoder, and one copy of each scene and feature."""
    scans = sorted(set(scans))
    key = repr((vision, data.config, data.roots, scans, device))
    stage = _open_stages.get(key)
    if stage is None:
        houses = [data.house(scan) for scan in scans]
        stage = _open_stages[key] = Stage(data, Atlas(houses, device), Panoramas(vision, data, houses, device))
    return stage
