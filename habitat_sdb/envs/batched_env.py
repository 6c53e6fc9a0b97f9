"""A batch of episodes in any mix of houses: how they start, and what their agents see. Shapes: B episodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.shapes import is_static
from habitat_sdb.common.tensors import select_rows
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.angles import VIEWS, nearest_view
from habitat_sdb.data.episodes import Episode, PredictedObject
from habitat_sdb.envs.observation import OBJECT_BOXES, OBJECT_FEATURES, Observation
from habitat_sdb.envs.scene_assets import SceneAssets
from habitat_sdb.envs.state import EnvState
from habitat_sdb.vision.augmentation import AugmentationSeeds
from habitat_sdb.vision.objects import NO_OBJECT


class BatchedEnv:
    """The batched environment. The caller holds the episodes' `EnvState`, and `envs.state.walk` advances it."""

    is_batched = True

    def __init__(self, assets: SceneAssets) -> None:
        self.assets = assets
        self.graphs = assets.graphs
        self._feature_scale_BD: Tensor | None = None
        self._static_widths = {"reference": 16, "goals": 16}

    @contextmanager
    def features_scaled(self, scale_BD: Tensor) -> Iterator[None]:
        """Multiplies every view that an episode sees by that episode's row, within the block."""
        self._feature_scale_BD = scale_BD
        try:
            yield
        finally:
            self._feature_scale_BD = None

    def prefetch(self, episodes: Sequence[Episode]) -> None:
        """Starts loading the houses of the episodes that come next, in this order."""
        self.assets.panoramas.prefetch([episode.scan for episode in episodes])

    def reset(self, episodes: Sequence[Episode], seed_B: Tensor, training: bool = False) -> EnvState:
        """Begins these episodes and returns their first state. `seed_B` is on the CPU, and keys any augmentation."""
        self.episodes = episodes
        self._augments = training and self.assets.vision.augment
        if is_static():
            scans = list(dict.fromkeys(episode.scan for episode in episodes))
            if not self.renders_every_step:
                self.assets.panoramas.preload(scans)
            if self.assets.objects:
                self.assets.objects.preload(scans)
        return self.start(episodes, seed_B)

    def start(self, episodes: Sequence[Episode], seed_B: Tensor) -> EnvState:
        """Returns the episodes' first state, without resetting the environment to them."""
        device = self.graphs.device
        paths = [episode.path for episode in episodes]
        scans = [episode.scan for episode in episodes]
        reference_BR, length_B = self.graphs.nodes(scans, paths, self._width("reference", max(map(len, paths))))
        goals = [list(self._goal_objects(episode)) for episode in episodes]
        width = self._width("goals", 1 + max(map(len, goals)))
        view_B = upload(nearest_view(np.array([episode.heading for episode in episodes])), device)
        return EnvState(
            episode_B=torch.arange(len(episodes), device=device),
            seed_B=upload(seed_B, device),
            node_B=reference_BR[:, 0].clone(),
            view_B=view_B,
            hops_B=torch.zeros_like(view_B),
            strayed_B=torch.zeros_like(view_B, dtype=torch.bool),
            reference_BR=reference_BR,
            reference_length_B=length_B,
            progress_B=torch.zeros_like(view_B),
            goal_object_BG2=upload(np.array([own + [(-1, NO_OBJECT)] * (width - len(own)) for own in goals]), device),
        )

    def observe(self, state: EnvState, live_B: Tensor | None = None) -> Observation:
        """Returns what each agent sees. With `live_B`, nothing is rendered for the other episodes."""
        observation = self._sense(state, live_B)
        if self._feature_scale_BD is None:
            return observation
        scale_B1D = self._feature_scale_BD[state.episode_B, None]
        return observation._replace(features_BVD=observation.features_BVD * scale_B1D)

    def execute(self, state: EnvState, route_BW: Tensor, ends_B: Tensor, object_B: Tensor) -> tuple[Tensor, ...]:
        """Returns the last three arguments as they turn out. Only Habitat's environments can change them."""
        return route_BW, ends_B, object_B

    def visits(self, state: EnvState) -> AugmentationSeeds | None:
        return AugmentationSeeds(state.seed_B, state.hops_B) if self._augments else None

    def predicted_object(self, node: int, named_object: int) -> PredictedObject | None:
        """Returns the object that an agent names by its place among those at a node."""
        listed = self.assets.objects.listed[node] if self.assets.objects else ()
        return listed[named_object] if 0 <= named_object < len(listed) else None

    def own_measures(self) -> list[dict[str, float]]:
        """Returns each episode's values of the Habitat measures that a user added."""
        return []

    @property
    def renders_every_step(self) -> bool:
        return self._augments or self.assets.vision.gives_pixels

    def _width(self, name: str, needed: int) -> int:
        """Returns the width to pad to. Static widths only ever double, so that they take few values in a run."""
        if not is_static():
            return needed
        while self._static_widths[name] < needed:
            self._static_widths[name] *= 2
        return self._static_widths[name]

    def _goal_objects(self, episode: Episode) -> Iterator[tuple[int, int]]:
        if episode.target and self.assets.objects:
            for goal, viewpoint in enumerate(episode.target.viewpoints):
                node = self.graphs.first_node[episode.scan] + viewpoint
                yield node, self.assets.objects.target_object(node, episode.target, goal)

    def _sense(self, state: EnvState, live_B: Tensor | None) -> Observation:
        sensors = {}
        if self.assets.objects:
            sensors[OBJECT_FEATURES], sensors[OBJECT_BOXES] = self.assets.objects.observe(state.node_B, is_static())
        viewpoint_B, position_B3 = select_rows((self.graphs.viewpoint_N, self.graphs.position_N3), state.node_B)
        return Observation(
            viewpoint_B,
            position_B3,
            state.view_B,
            *select_rows(self.graphs.candidates, state.node_B),
            features_BVD=self._features(state, live_B),
            sensors=sensors,
        ).trimmed()

    def _features(self, state: EnvState, live_B: Tensor | None) -> Tensor:
        panoramas = self.assets.panoramas
        if not self.renders_every_step:
            return panoramas.features(state.node_B, preloaded=is_static())
        if live_B is None:
            return panoramas.features(state.node_B, self.visits(state))
        # Rendering needs the poses on the host, and costs far more than this wait.
        rows = live_B.nonzero()[:, 0]
        features_BVD = torch.zeros(len(live_B), VIEWS, panoramas.width, device=self.graphs.device)
        if not len(rows):
            return features_BVD
        live = select_rows(state, rows)
        return features_BVD.index_copy_(0, rows, panoramas.features(live.node_B, self.visits(live)))
