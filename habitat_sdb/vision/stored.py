"""Features that were worked out beforehand, from a TSV or HDF5 file."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from habitat_sdb.common.disk_cache import content_digest
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.feature_files import open_feature_file
from habitat_sdb.vision.features import LazyFeatures
from habitat_sdb.vision.lmdb_features import PatchTokens

# Many published files end in class logits, ImageNet's or a detector's, which are not part of the feature.
_WIDTH_BEFORE_LOGITS = {width + 1000: width for width in (512, 640, 768, 1024, 2048)} | {2048 + 1601: 2048}


def width_without_logits(columns: int) -> int:
    """Returns how many of a published file's columns are features."""
    return _WIDTH_BEFORE_LOGITS.get(columns, columns)


class _ClassLogits(LazyFeatures):
    """A file's last columns. They have a table of their own, since only pretraining reads them."""

    def __init__(
        self, read: Callable[[np.ndarray], torch.Tensor], houses: Sequence[House], classes: int, device: torch.device
    ) -> None:
        super().__init__(houses, classes, torch.float32, device)
        self._read = read

    def _fetch(self, nodes: np.ndarray) -> None:
        self._store(nodes, self._read(nodes)[..., -self.width :].contiguous())


class StoredFeatures(LazyFeatures):
    """The features of these houses' viewpoints in a published file, or in one that `habitat-sdb features` wrote."""

    def __init__(self, config: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device):
        path = data.features(config.source)
        self._file = open_feature_file(path)
        self._blank = config.blank
        made_in = self._file.provenance.get("houses", config.houses)
        if made_in != config.houses:
            raise UserError(f"{path} was made with vision.houses={made_in}. Set that, so that results say so.")
        self._keys = [f"{house.scan}_{viewpoint}" for house in houses for viewpoint in house.viewpoints]
        missing = [key for key in self._keys if key not in self._file.keys]
        if missing:
            raise UserError(f"{path} has no features for {name_a_few(missing, 2)}. Is it whole, and for these houses?")
        self._columns = self._file.read(self._keys[0]).shape[1]
        self.checksum = content_digest([path])
        width = self._columns if self._file.provenance else width_without_logits(self._columns)
        super().__init__(houses, width, torch.float32, device)

    def read(self, nodes: np.ndarray) -> torch.Tensor:
        """Returns these nodes' rows on the CPU, shaped (N, 36, all the file's columns)."""
        rows = [self._file.read(self._keys[node]) for node in nodes]
        odd = [self._keys[node] for node, row in zip(nodes, rows, strict=True) if row.shape[1] != self._columns]
        if odd:
            raise UserError(f"{self._file.path}: {odd[0]} does not have the {self._columns} columns of the others.")
        return torch.from_numpy(np.stack(rows))

    def class_logits(self, node_B: torch.Tensor, preloaded: bool = False) -> torch.Tensor:
        if self._columns == self.width:
            return super().class_logits(node_B, preloaded)
        if preloaded:
            self._logits.preload(list(self._preloaded))
        return self._logits.features(node_B, preloaded=preloaded)

    @cached_property
    def _logits(self) -> _ClassLogits:
        return _ClassLogits(self.read, self._houses, self._columns - self.width, self._device)

    def _fetch(self, nodes: np.ndarray) -> None:
        features_NVD = self.read(nodes)[..., : self.width].contiguous()
        self._store(nodes, torch.zeros_like(features_NVD) if self._blank else features_NVD)


def stored_source(config: VisionConfig) -> type[StoredFeatures] | type[PatchTokens]:
    """Returns the class that reads the stored features which the settings name."""
    return PatchTokens if config.patch_tokens else StoredFeatures
