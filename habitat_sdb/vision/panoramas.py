"""Each viewpoint's 36 features: rendered on first sight, then kept on the device."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import synchronize
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import VisionConfig
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.encoders import build_encoder, feature_dtype
from habitat_sdb.vision.glb_reader import read_glb
from habitat_sdb.vision.renderer import PanoramaRenderer
from habitat_sdb.vision.scene import Scene, build_scene

# Pixels rendered and encoded at once: enough to fill a GPU, few enough to stay in a CPU's cache.
_BATCH_PIXELS = {"cuda": 16 * VIEWS * 224 * 224, "cpu": 8 * VIEWS * 32 * 32}


def load_scene(data: DataFolder, houses: str, scan: str, device: torch.device) -> Scene:
    path = data.scene(houses, scan)
    mesh = read_glb(path)
    if mesh.generated and houses == "matterport3d":
        raise UserError(f"{path} is a generated house. Set vision.houses=stand_ins, so that results say so.")
    return build_scene(mesh, device)


class FeatureSource:
    """Features by node: a viewpoint's index among those of all the houses, laid end to end."""

    def __init__(self, features_NVD: Tensor) -> None:
        self._features = features_NVD
        self.width = features_NVD.size(2)

    def features(self, node_B: Tensor) -> Tensor:
        """(B, 36, D) float32."""
        return self._features.index_select(0, node_B).float()


class Panoramas(FeatureSource):
    def __init__(self, config: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device):
        for house in houses:
            data.scene(config.houses, house.scan)
        self._config, self._data, self._houses, self._device = config, data, houses, device
        self._house_of = np.repeat(np.arange(len(houses)), [len(house) for house in houses])
        self._position = np.concatenate([house.position_N3 for house in houses])
        self._scenes: OrderedDict[int, Scene] = OrderedDict()
        self._known = np.zeros(len(self._position), bool)
        self._unknown = len(self._position)
        self._encoder = build_encoder(config, device)
        shape = len(self._position), VIEWS, self._encoder.width
        super().__init__(torch.empty(shape, dtype=feature_dtype(device), device=device))

    def features(self, node_B: Tensor) -> Tensor:
        if self._unknown:
            nodes = np.unique(node_B.cpu().numpy())
            while len(nodes := nodes[~self._known[nodes]]):
                # At most one more house at a time, which bounds how far the budget is overshot.
                absent = np.setdiff1d(self._house_of[nodes], list(self._scenes))
                self._fill(nodes[~np.isin(self._house_of[nodes], absent[1:])])
                for house in self._over_budget():
                    # Decoding a house costs more than rendering the rest of it, so none is loaded twice.
                    self._fill(np.flatnonzero((self._house_of == house) & ~self._known))
                    del self._scenes[house]
            if not self._unknown:
                self._scenes.clear()
        return super().features(node_B)

    def pixels(self, node: int) -> Tensor:
        """The 36 views, (36, H, W, 3) uint8 RGB."""
        views = self._render(np.array([node]))[0]
        for house in self._over_budget():
            del self._scenes[house]
        return views

    def _over_budget(self) -> list[int]:
        """The least recently used scenes that must go for the rest to fit. The latest always stays."""
        held_from_each = np.cumsum([scene.bytes for scene in reversed(self._scenes.values())])[::-1]
        return list(self._scenes)[:-1][: (held_from_each > self._config.scene_memory_gb * 2**30).sum()]

    @cached_property
    def _renderer(self) -> PanoramaRenderer:
        config = self._config
        return PanoramaRenderer.for_views(config.width, config.height, config.vfov_deg, self._device)

    def _scene(self, house: int) -> Scene:
        if house not in self._scenes:
            self._scenes[house] = load_scene(self._data, self._config.houses, self._houses[house].scan, self._device)
        self._scenes.move_to_end(house)
        return self._scenes[house]

    def _render(self, nodes: np.ndarray) -> Tensor:
        if self._config.blank:
            shape = len(nodes), VIEWS, self._config.height, self._config.width, 3
            return torch.zeros(shape, dtype=torch.uint8, device=self._device)
        with stopwatch.section("render"):
            views = self._renderer([self._scene(house) for house in self._house_of[nodes]], self._position[nodes])
            synchronize(self._device)
        return views

    @torch.no_grad()
    def _fill(self, nodes: np.ndarray) -> None:
        size = max(_BATCH_PIXELS[self._device.type] // (VIEWS * self._config.width * self._config.height), 1)
        for start in range(0, len(nodes), size):
            batch = nodes[start : start + size]
            views = self._render(batch)
            with stopwatch.section("encode"):
                features = self._encoder(views.flatten(0, 1)).view(len(batch), VIEWS, -1)
                self._features[torch.from_numpy(batch).to(self._device)] = features.to(self._features.dtype)
                synchronize(self._device)
            self._known[batch] = True
            self._unknown -= len(batch)
