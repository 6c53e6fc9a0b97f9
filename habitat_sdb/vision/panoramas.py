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


class Panoramas:
    """A node is a viewpoint's index among those of all the houses, laid end to end."""

    def __init__(self, config: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device):
        for house in houses:
            data.scene(config.houses, house.scan)
        self.config, self.device = config, device
        self._data, self._houses = data, houses
        self._house_of = np.repeat(np.arange(len(houses)), [len(house) for house in houses])
        self._position = np.concatenate([house.position_N3 for house in houses])
        self._scenes: OrderedDict[int, Scene] = OrderedDict()
        self._known = np.zeros(len(self._position), bool)
        self._unknown = len(self._position)
        self.encoder = build_encoder(config, device)
        shape = len(self._position), VIEWS, self.encoder.width
        self._features = torch.empty(shape, dtype=feature_dtype(device), device=device)

    def features(self, node_B: Tensor) -> Tensor:
        """(B, 36, D) float32."""
        if self._unknown:
            nodes = np.unique(node_B.cpu().numpy())
            # Houses already in memory go first, before loading another can push them out.
            resident = np.isin(self._house_of[nodes], list(self._scenes))
            self._fill(np.concatenate([nodes[resident], nodes[~resident]]), finish_evicted=True)
        return self._features.index_select(0, node_B).float()

    def pixels(self, nodes: np.ndarray) -> Tensor:
        """(len(nodes), 36, H, W, 3) uint8 RGB."""
        if self.config.blank:
            shape = len(nodes), VIEWS, self.config.height, self.config.width, 3
            return torch.zeros(shape, dtype=torch.uint8, device=self.device)
        with stopwatch.section("render"):
            views = self._renderer([self._scene(house) for house in self._house_of[nodes]], self._position[nodes])
            synchronize(self.device)
        return views

    def trim_scenes(self, finish_evicted: bool = False) -> None:
        """Drops the least recently used scenes until the rest fit the budget; the latest always stays."""
        budget = self.config.scene_memory_gb * 2**30
        while len(self._scenes) > 1 and sum(scene.bytes for scene in self._scenes.values()) > budget:
            house = next(iter(self._scenes))
            if finish_evicted:
                # Decoding a house costs more than rendering the rest of it, so none is ever loaded twice.
                self._fill(np.flatnonzero(self._house_of == house), finish_evicted=False)
            self._scenes.pop(house, None)

    @cached_property
    def _renderer(self) -> PanoramaRenderer:
        return PanoramaRenderer.for_views(self.config.width, self.config.height, self.config.vfov_deg, self.device)

    def _scene(self, house: int) -> Scene:
        if house not in self._scenes:
            self._scenes[house] = load_scene(self._data, self.config.houses, self._houses[house].scan, self.device)
        self._scenes.move_to_end(house)
        return self._scenes[house]

    @torch.no_grad()
    def _fill(self, nodes: np.ndarray, finish_evicted: bool) -> None:
        limit = max(_BATCH_PIXELS[self.device.type] // (VIEWS * self.config.width * self.config.height), 1)
        while len(nodes := nodes[~self._known[nodes]]):
            batch = self._within_budget(nodes[:limit])
            views = self.pixels(batch)
            with stopwatch.section("encode"):
                features = self.encoder(views.flatten(0, 1)).view(len(batch), VIEWS, -1)
                self._features[torch.from_numpy(batch).to(self.device)] = features.to(self._features.dtype)
                synchronize(self.device)
            self._known[batch] = True
            self._unknown -= len(batch)
            if finish_evicted:
                self.trim_scenes(finish_evicted)
        if not self._unknown:
            self._scenes.clear()

    def _within_budget(self, nodes: np.ndarray) -> np.ndarray:
        """The leading nodes that need at most one more house loaded, which bounds the overshoot."""
        absent = [house for house in dict.fromkeys(self._house_of[nodes]) if house not in self._scenes]
        return nodes[~np.isin(self._house_of[nodes], absent[1:])]
