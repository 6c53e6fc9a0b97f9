"""A set of houses, ready to be walked in and looked at."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

import torch

from habitat_sdb.configs.schema import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.atlas import Atlas
from habitat_sdb.vision.panoramas import Panoramas


class Stage:
    def __init__(self, vision: VisionConfig, data: DataFolder, scans: list[str], device: torch.device) -> None:
        houses = [data.house(scan) for scan in scans]
        self.data = data
        self.atlas = Atlas(houses, device)
        self.panoramas = Panoramas(vision, data, houses, device)


_open_stages: WeakValueDictionary[str, Stage] = WeakValueDictionary()


def open_stage(vision: VisionConfig, data: DataFolder, scans: Iterable[str], device: torch.device) -> Stage:
    """Users of the same houses in one process share one encoder, and one copy of each scene and feature."""
    scans = sorted(set(scans))
    key = repr((vision, data.config, data.roots, scans, device))
    stage = _open_stages.get(key)
    if stage is None:
        stage = _open_stages[key] = Stage(vision, data, scans, device)
    return stage
