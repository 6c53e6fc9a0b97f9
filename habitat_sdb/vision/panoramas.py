"""Draws or looks up each viewpoint's 36 views, and encodes them. Shapes: B episodes, N nodes."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common import disk_cache
from habitat_sdb.common.tensors import select_rows
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.common.transfer import upload
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS, VIEWS, camera_axes
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision import cache
from habitat_sdb.vision.augmentation import AugmentationSeeds, camera_jitter, colour_jitter
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.encoders import ColourEncoder, build_encoder
from habitat_sdb.vision.features import LazyFeatures
from habitat_sdb.vision.overlap import render_and_encode
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics
from habitat_sdb.vision.sources.factory import open_source

# Pixels rendered and encoded at once: enough to fill a GPU, yet so few that one step has batches to overlap, and
# few enough to stay in a CPU's cache.
_BATCH_PIXELS = {"cuda": 4 * VIEWS * 224 * 224, "cpu": 8 * VIEWS * 32 * 32}
# Viewpoints whose features gather before they are cached. Reading them back from a GPU makes the host wait.
_UNSAVED_LIMIT = {"cuda": 1024, "cpu": 1}


class Panoramas(LazyFeatures):
    def __init__(self, config: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device):
        self._config = config
        self.source = open_source(config, data, device)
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

    def features(self, node_B: Tensor, seeds: AugmentationSeeds | None = None, preloaded: bool = False) -> Tensor:
        """Returns the nodes' features, or their pixels if the policy holds the encoder."""
        seeds = seeds if self._config.augment else None
        if not (seeds or self._config.gives_pixels):
            return super().features(node_B, preloaded=preloaded)
        nodes, seeds = _on_host(node_B, seeds)
        if self._config.gives_pixels:
            return self.pixels(nodes, seeds)
        # In order of house, so that a tight budget loads none twice in one step.
        order = torch.from_numpy(nodes.argsort(kind="stable"))
        batches = [(nodes[rows.numpy()], select_rows(seeds, rows)) for rows in order.split(self._batch_size)]
        return torch.cat(list(self._encode(batches)))[upload(order.argsort(), self._device)].float()

    def prefetch(self, scans: Sequence[str]) -> None:
        always = self._config.augment or self._config.gives_pixels
        if not self._config.blank and (always or self._unknown):
            indices = [self._index_of[scan] for scan in dict.fromkeys(scans)]
            self.source.prefetch([self._houses[index] for index in indices if always or self._will_be_drawn(index)])

    def pixels(self, nodes: np.ndarray, seeds: AugmentationSeeds | None = None) -> Tensor:
        """Returns the 36 views of each node, as (N, 36, H, W, 3) uint8 RGB."""
        if self._config.blank:
            return torch.zeros((len(nodes), *self._rays.shape), dtype=torch.uint8, device=self._device)
        with stopwatch.section("render"):
            views = self.source.look(self._poses(nodes, seeds), self._rays)
            if self._config.augment and seeds:
                colour_jitter(views, self._rays.unit_P3, seeds, self._config)
        return views

    def depth(self, nodes: np.ndarray, seeds: AugmentationSeeds | None = None) -> Tensor:
        """Returns (N, 36, H, W) metres along each view's axis, with 0 where there is nothing."""
        width, height, vfov_deg = self._config.camera
        axes_V33 = camera_axes(VIEW_HEADINGS, VIEW_ELEVATIONS)
        views = [
            pose._replace(rotation_33=axes @ pose.rotation_33)
            for pose in self._poses(nodes, seeds)
            for axes in axes_V33
        ]
        return self.source.depth(views, Intrinsics(width, height, focal_length(height, vfov_deg))).unflatten(
            0, (-1, VIEWS)
        )

    def encode_along(self, pose: CameraPose, rays: Rays) -> Tensor:
        """Returns the features of the pictures that `rays`, shaped (N, H, W, 3), see from one pose."""
        with stopwatch.section("render"):
            pictures = self.source.look([pose], rays)
        if self._config.blank:
            pictures = torch.zeros_like(pictures)
        return self._encode_views(pictures)[0].float()

    def classify(self, features: Tensor) -> Tensor:
        return self._encoder.classify(features)

    def key(self, house: House) -> str:
        """Returns the house's cache key, which changes with anything that would change its features."""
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
                cache.PICTURE_VERSION,
            )
        return self._keys[house]

    @cached_property
    def _rays(self) -> Rays:
        return Rays.of_views(*self._config.camera, self._device)

    @property
    def _batch_size(self) -> int:
        width, height, _ = self._config.camera
        return max(_BATCH_PIXELS[self._device.type] // (VIEWS * width * height), 1)

    def _poses(self, nodes: np.ndarray, seeds: AugmentationSeeds | None) -> list[CameraPose]:
        houses = [self._houses[index] for index in self._house_of[nodes]]
        jitter = camera_jitter(seeds, self._config) if self._config.augment and seeds else ()
        return list(map(CameraPose, houses, self._viewpoint_of[nodes].tolist(), *jitter))

    def _encode(self, batches: Sequence[tuple[np.ndarray, AugmentationSeeds | None]]) -> Iterator[Tensor]:
        """Yields the features of each batch of nodes."""
        return render_and_encode(batches, lambda batch: self.pixels(*batch), self._encode_views, self._device)

    @torch.no_grad()
    def _encode_views(self, views_NVHW3: Tensor) -> Tensor:
        with stopwatch.section("encode"), torch.autocast(self._device.type, enabled=False):
            features = self._encoder(views_NVHW3.flatten(0, 1))
        return features.unflatten(0, views_NVHW3.shape[:2]).to(self._features.dtype)

    def _will_be_drawn(self, house_index: int) -> bool:
        """Guesses whether a house's scene will be needed. One that has any features may well have all it needs."""
        house = self._houses[house_index]
        if len(self._unknown_in(house_index)) < len(house):
            return False
        return not cache.has_features(self.key(house))

    def _fetch(self, nodes: np.ndarray) -> None:
        nodes = self._load_cached(nodes)
        if len(nodes) and self.source.evicting:
            # Loading a house again would cost more than drawing the rest of it now.
            rest = np.concatenate([self._unknown_in(index) for index in np.unique(self._house_of[nodes])])
            nodes = self._load_cached(rest)
        batches = [(nodes[start : start + self._batch_size], None) for start in range(0, len(nodes), self._batch_size)]
        unsaved: list[int] = []
        for (batch, _), features_NVD in zip(batches, self._encode(batches), strict=True):
            self._store(batch, features_NVD)
            unsaved += batch.tolist()
            if len(unsaved) >= _UNSAVED_LIMIT[self._device.type] or batch[-1] == nodes[-1]:
                self._save(unsaved)
                unsaved = []
            if not (self._config.augment or self._config.blank or self._config.objects):
                for index in np.unique(self._house_of[batch]):
                    if not len(self._unknown_in(index)):
                        self.source.release(self._houses[index])

    def _save(self, nodes: list[int]) -> None:
        features_NVD = self._features[upload(np.array(nodes), self._device)].cpu()
        for node, features_VD in zip(nodes, features_NVD, strict=True):
            cache.write_features(*self._address(node), features_VD)

    def _address(self, node: int) -> tuple[str, str]:
        return self.key(self._houses[self._house_of[node]]), str(self._viewpoint_of[node])

    def _load_cached(self, nodes: np.ndarray) -> np.ndarray:
        """Stores the features that the cache holds, and returns the other nodes."""
        found = [cache.read_features(*self._address(node), self._features[:1]) for node in nodes.tolist()]
        cached_N = np.array([features is not None for features in found], bool)
        if cached_N.any():
            self._store(nodes[cached_N], torch.cat([features for features in found if features is not None]))
        return nodes[~cached_N]


def _on_host(node_B: Tensor, seeds: AugmentationSeeds | None) -> tuple[np.ndarray, AugmentationSeeds | None]:
    """Reads the nodes and their seeds in one copy, so that the host waits only once."""
    if seeds is None or seeds.seed_N.is_cpu:
        return node_B.cpu().numpy(), seeds
    node_B, seed_B, hops_B = torch.stack([node_B, *seeds]).cpu()
    return node_B.numpy(), AugmentationSeeds(seed_B, hops_B)
