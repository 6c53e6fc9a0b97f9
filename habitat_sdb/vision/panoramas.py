"""Live features: each viewpoint's 36 views, drawn or looked up, then encoded. Shapes: B episodes, N nodes."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common import disk_cache
from habitat_sdb.common.tensors import select_rows, synchronize
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import VisionConfig
from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS, VIEWS, camera_axes
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision import feature_cache
from habitat_sdb.vision.augmentation import Visits, relight, shaken
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.encoders import ColourEncoder, build_encoder
from habitat_sdb.vision.features import LazyFeatures
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import Lens, Shot
from habitat_sdb.vision.sources.choice import open_source
from habitat_sdb.vision.version import code_digest

# Pixels rendered and encoded at once: enough to fill a GPU, few enough to stay in a CPU's cache.
_BATCH_PIXELS = {"cuda": 16 * VIEWS * 224 * 224, "cpu": 8 * VIEWS * 32 * 32}


class Panoramas(LazyFeatures):
    def __init__(self, config: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device):
        self._config, self.source = config, open_source(config, data, device)
        for house in houses:
            self.source.files(house)
        # A policy with a vision model of its own needs none here, unless there are objects to encode.
        self._encoder = ColourEncoder() if config.pixels and not config.objects else build_encoder(config, device)
        self.checksum = self._encoder.checksum
        self._keys: dict[House, str] = {}
        super().__init__(houses, self._encoder.width, self._encoder.dtype, device)

    def preload(self, scans: Sequence[str]) -> None:
        if not self._config.gives_pixels:
            super().preload(scans)

    def features(self, node_B: Tensor, visits: Visits | None = None, preloaded: bool = False) -> Tensor:
        """Pixels, if the policy holds the encoder."""
        if self._config.gives_pixels:
            return self.pixels(node_B.cpu().numpy(), visits)
        if not (self._config.augment and visits):
            return super().features(node_B, preloaded=preloaded)
        nodes = node_B.cpu().numpy()
        # In order of house, so that a tight budget loads none twice in one step.
        order = torch.from_numpy(nodes.argsort(kind="stable"))
        visits = Visits(visits.seed_N.cpu(), visits.hops_N.cpu())
        parts = [self._encode(nodes[rows.numpy()], select_rows(visits, rows)) for rows in order.split(self._batch_size)]
        return torch.cat(parts)[order.argsort().to(self._device)].float()

    def expect(self, scans: Sequence[str]) -> None:
        always = self._config.augment or self._config.gives_pixels
        if not self._config.blank and (always or self._unknown):
            indices = [self._index_of[scan] for scan in dict.fromkeys(scans)]
            self.source.expect([self._houses[index] for index in indices if always or self._will_be_drawn(index)])

    def pixels(self, nodes: np.ndarray, visits: Visits | None = None) -> Tensor:
        """The 36 views, (N, 36, H, W, 3) uint8 RGB."""
        if self._config.blank:
            return torch.zeros((len(nodes), *self._rays.shape), dtype=torch.uint8, device=self._device)
        with stopwatch.section("render"):
            views = self.source.look(self._shots(nodes, visits), self._rays)
            if self._config.augment and visits:
                relight(views, self._rays.unit_P3, visits, self._config)
            synchronize(self._device)
        return views

    def depth(self, nodes: np.ndarray, visits: Visits | None = None) -> Tensor:
        """(N, 36, H, W) metres along each view's axis; 0 where there is nothing."""
        width, height, vfov_deg = self._config.camera
        axes_V33 = camera_axes(VIEW_HEADINGS, VIEW_ELEVATIONS)
        views = [shot._replace(turn_33=axes @ shot.turn_33) for shot in self._shots(nodes, visits) for axes in axes_V33]
        return self.source.depth(views, Lens(width, height, focal_length(height, vfov_deg))).unflatten(0, (-1, VIEWS))

    @torch.no_grad()
    def encode_along(self, shot: Shot, rays: Rays) -> Tensor:
        """Features of the pictures that `rays`, shaped (N, H, W, 3), see from one place."""
        with stopwatch.section("render"):
            pictures = self.source.look([shot], rays)[0] * (not self._config.blank)
        with stopwatch.section("encode"), torch.autocast(self._device.type, enabled=False):
            return self._encoder(pictures).float()

    def classify(self, features: Tensor) -> Tensor:
        return self._encoder.classify(features)

    def key(self, house: House) -> str:
        """Changes with anything that would change the house's features."""
        if house not in self._keys:
            self._keys[house] = disk_cache.digest(
                disk_cache.content_digest(self.source.files(house)),
                house.viewpoints,
                house.position_N3.tobytes(),
                house.rotation_N33.tobytes(),
                self._config.identity,
                self._config.blank,
                self.checksum,
                self._features.dtype,
                code_digest(),
            )
        return self._keys[house]

    @cached_property
    def _rays(self) -> Rays:
        return Rays.of_views(*self._config.camera, self._device)

    @property
    def _batch_size(self) -> int:
        width, height, _ = self._config.camera
        return max(_BATCH_PIXELS[self._device.type] // (VIEWS * width * height), 1)

    def _shots(self, nodes: np.ndarray, visits: Visits | None) -> list[Shot]:
        shots = [Shot(self._houses[self._house_of[node]], int(self._viewpoint_of[node])) for node in nodes]
        return shaken(shots, visits, self._config) if self._config.augment and visits else shots

    @torch.no_grad()
    def _encode(self, nodes: np.ndarray, visits: Visits | None = None) -> Tensor:
        views = self.pixels(nodes, visits)
        with stopwatch.section("encode"), torch.autocast(self._device.type, enabled=False):
            features = self._encoder(views.flatten(0, 1)).view(len(nodes), VIEWS, -1)
            synchronize(self._device)
        return features.to(self._features.dtype)

    def _will_be_drawn(self, house_index: int) -> bool:
        """A house that has any features already may well have all that this run needs."""
        house = self._houses[house_index]
        if len(self._unknown_in(house_index)) < len(house):
            return False
        return not feature_cache.has_any(self.key(house))

    def _fetch(self, nodes: np.ndarray) -> None:
        nodes = np.array(list(self._not_on_disk(nodes)), int)
        if len(nodes) and self.source.crowded:
            # Loading a house again would cost more than drawing the rest of it now.
            rest = np.concatenate([self._unknown_in(index) for index in np.unique(self._house_of[nodes])])
            nodes = np.array(list(self._not_on_disk(rest)), int)
        for start in range(0, len(nodes), self._batch_size):
            batch = nodes[start : start + self._batch_size]
            features_NVD = self._encode(batch)
            self._store(batch, features_NVD)
            for node, features_VD in zip(batch, features_NVD.cpu(), strict=True):
                feature_cache.write(*self._address(node), features_VD)
            if not (self._config.augment or self._config.blank or self._config.objects):
                for index in np.unique(self._house_of[batch]):
                    if not len(self._unknown_in(index)):
                        self.source.release(self._houses[index])

    def _address(self, node: int) -> tuple[str, str]:
        return self.key(self._houses[self._house_of[node]]), str(self._viewpoint_of[node])

    def _not_on_disk(self, nodes: np.ndarray) -> Iterator[int]:
        """Learns the others from the cache."""
        for node in nodes.tolist():
            if (features_1VD := feature_cache.read(*self._address(node), self._features[:1])) is None:
                yield node
            else:
                self._store(np.array([node]), features_1VD)
