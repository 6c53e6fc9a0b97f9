"""Features by node: a viewpoint's index among those of all the houses, laid end to end. Shapes: B episodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.transfer import upload
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.houses import House
from habitat_sdb.vision.augmentation import AugmentationSeeds


class FeatureSource:
    """Gives each node's panorama features, from a table on the device."""

    checksum: str | None = None  # of the encoder's weights, or of the stored file

    def __init__(self, features_NVD: Tensor) -> None:
        self._features = features_NVD
        self.width = features_NVD.size(2)

    def features(self, node_B: Tensor, seeds: AugmentationSeeds | None = None, preloaded: bool = False) -> Tensor:
        """Returns (B, 36, D) float32. Training passes `seeds`, which key any augmentation.

        `preloaded` promises that `preload` has had these nodes' scans, so the host need not read the nodes.
        """
        return self._features.index_select(0, node_B).float()

    def classify(self, features: Tensor) -> Tensor:
        """Returns class logits for features. Without a classifier, the features' own dimensions serve as classes."""
        return features

    def class_logits(self, node_B: Tensor, preloaded: bool = False) -> Tensor:
        """Returns (B, 36, classes) logits, the targets of masked region classification."""
        return self.classify(self.features(node_B, preloaded=preloaded))

    def preload(self, scans: Sequence[str]) -> None:
        """Puts every viewpoint of these scans on the device. It costs next to nothing once they are there."""

    def prefetch(self, scans: Sequence[str]) -> None:
        """Says that these houses come next, so that they may start loading."""


class LazyFeatures(FeatureSource, ABC):
    """Fetches a viewpoint's features on first sight, and then keeps them on the device."""

    def __init__(self, houses: Sequence[House], width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._houses = houses
        self._device = device
        self._index_of = {house.scan: index for index, house in enumerate(houses)}
        self._preloaded: set[str] = set()
        self._house_of = np.repeat(np.arange(len(houses)), [len(house) for house in houses])
        self._viewpoint_of = np.concatenate([np.arange(len(house)) for house in houses])
        self._known = np.zeros(len(self._house_of), bool)
        self._unknown = len(self._house_of)
        # The table outlives its first caller, and one made in inference mode could never be filled outside it.
        with torch.inference_mode(False):
            super().__init__(torch.empty((self._unknown, VIEWS, width), dtype=dtype, device=device))

    @abstractmethod
    def _fetch(self, nodes: np.ndarray) -> None:
        """Calls `_store` for at least these nodes, which are sorted and not yet known."""

    def preload(self, scans: Sequence[str]) -> None:
        pending = [scan for scan in dict.fromkeys(scans) if scan not in self._preloaded]
        for place, scan in enumerate(pending):
            self.prefetch(pending[place : place + 2])
            nodes = self._unknown_in(self._index_of[scan])
            if len(nodes):
                self._fetch(nodes)
            self._preloaded.add(scan)

    def features(self, node_B: Tensor, seeds: AugmentationSeeds | None = None, preloaded: bool = False) -> Tensor:
        if self._unknown and not preloaded:
            nodes = node_B.cpu().numpy()
            known = self._known[nodes]
            if not known.all():
                self._fetch(np.unique(nodes[~known]))
        return super().features(node_B)

    def _unknown_in(self, house_index: int) -> np.ndarray:
        first, end = np.searchsorted(self._house_of, [house_index, house_index + 1])
        return first + np.flatnonzero(~self._known[first:end])

    def _store(self, nodes: np.ndarray, features_NVD: Tensor) -> None:
        if features_NVD.is_cpu:
            features_NVD = upload(features_NVD, self._device)
        self._features[upload(nodes, self._device)] = features_NVD.to(self._features.dtype)
        self._known[nodes] = True
        self._unknown -= len(nodes)
