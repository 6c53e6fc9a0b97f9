"""The batched world, at batch size one, as Habitat's simulator."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, cast

import habitat
import numpy as np
import quaternion
import torch
from gym import spaces
from habitat.core.simulator import AgentState, SensorSuite
from omegaconf import OmegaConf

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import VIEW_HEADINGS
from habitat_sdb.data.episodes import PredictedObject
from habitat_sdb.data.folder import open_data
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.habitat.dataset import GraphEpisode, heading_rotation, to_habitat
from habitat_sdb.envs.metrics import Scores, score_episodes
from habitat_sdb.envs.observation import SENSOR_UUIDS
from habitat_sdb.envs.scene_assets import open_assets
from habitat_sdb.envs.state import distance_to_goal, walk
from habitat_sdb.vision.panoramas import Panoramas

# Matterport3D's most is 13. Every environment has the same spaces unless its houses need more.
MIN_CANDIDATE_SLOTS = 16


@habitat.registry.register_simulator(name="GraphSim-v0")
class GraphSimulator(habitat.Simulator):
    readings: dict[str, np.ndarray]
    instruction_bytes = 8192  # the task raises it for a dataset with longer ones

    def __init__(self, config: Any) -> None:
        self.habitat_config = config
        self._vision = cast(VisionConfig, OmegaConf.to_object(config.vision))
        data = cast(DataConfig, OmegaConf.to_object(config.data))
        self._data = open_data(data, "demo" if self._vision.houses == "demo" else "")
        self._device = resolve_device(config.device)
        self._scans: set[str] = set()
        self._scores: Scores | None = None
        self.seed(config.seed)

    def include(self, scans: Iterable[str]) -> None:
        if unknown := set(scans) - self._scans:
            self._scans |= unknown
            self.env = BatchedEnv(open_assets(self._vision, self._data, self._scans, self._device))
            self.candidate_slots = max(self.env.graphs.candidates.view_NC.size(1), MIN_CANDIDATE_SLOTS)
            self.object_slots = self.env.assets.objects.slots if self.env.assets.objects else 0

    @cached_property
    def sensor_suite(self) -> SensorSuite:
        return SensorSuite([])

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(1 + self.candidate_slots + self.object_slots)

    def reconfigure(self, config: Any, episode: GraphEpisode) -> None:
        self.include([episode.graph.scan])
        self._episode = episode.graph

    def reset(self) -> dict:
        seed = next(self.look_seeds, None)
        self.state = self.env.reset([self._episode], torch.tensor([seed or 0]), training=seed is not None)
        self._predicted_object: PredictedObject | None = None
        self.trajectory = [self._episode.path[0]]
        self._look()
        return {}

    def step(self, action: int | None) -> dict:
        """Hops to candidate `action - 1`. An empty slot is a wall: the agent stays where it is."""
        if action and action > self.candidate_slots:
            self._predicted_object = self.env.predicted_object(
                int(self.state.node_B), action - 1 - self.candidate_slots
            )
            self._scores = None
            action = 0
        self._collided = bool(action and self.readings["candidate_viewpoint"][action - 1] < 0)
        if action and not self._collided:
            viewpoint = int(self.readings["candidate_viewpoint"][action - 1])
            self.state = walk(self.env.graphs, self.state, torch.tensor([[viewpoint]], device=self._device))
            self.trajectory.append(viewpoint)
            self._look()
        return {}

    def step_physics(self, seconds: float) -> None:
        """Habitat's task calls this after every action; a graph has no physics."""

    def seed(self, seed: int) -> None:
        """Only augmentation is random. Each episode takes the next of `look_seeds`, and is plain if there is none."""
        rng = np.random.default_rng(seed)
        draws = (int(rng.integers(2**32)) for _ in itertools.count())
        self.look_seeds: Iterator[int] = draws if self.habitat_config.training else iter([])

    def previous_step_collided(self) -> bool:
        return self._collided

    def scores(self, rules: MetricOptions) -> Scores:
        if self._scores is None:
            trajectory_1T, _ = self.env.graphs.nodes([self._episode.scan], [self.trajectory])
            predicted_objects = {self._episode.instr_id: self._predicted_object} if self._predicted_object else {}
            scores = score_episodes(self.env.graphs, [self._episode], trajectory_1T, predicted_objects, rules)
            self._scores = {key: value.item() for key, value in scores.items()}
        return self._scores

    def distance_to_goal(self) -> float:
        return distance_to_goal(self.env.graphs, self.state).item()

    def panorama(self) -> np.ndarray:
        """The 36 views from here, (36, H, W, 3) uint8 RGB."""
        return self._panoramas.pixels(self.state.node_B.cpu().numpy(), self.env.visits(self.state))[0].cpu().numpy()

    def depth(self) -> np.ndarray:
        """The 36 views' depths in metres, (36, H, W)."""
        return self._panoramas.depth(self.state.node_B.cpu().numpy(), self.env.visits(self.state))[0].cpu().numpy()

    @property
    def vision(self) -> VisionConfig:
        return self.env.assets.vision

    @property
    def _panoramas(self) -> Panoramas:
        if not isinstance(self.env.assets.panoramas, Panoramas):
            raise UserError("Stored features hold no pixels. Use vision.source=mesh or skybox.")
        return self.env.assets.panoramas

    def render(self, mode: str = "rgb") -> np.ndarray:
        return self.panorama()[int(self.state.view_B)]

    def get_agent_state(self, agent_id: int = 0) -> AgentState:
        x, y, z, w = heading_rotation(VIEW_HEADINGS[int(self.state.view_B)])
        return AgentState(np.array(to_habitat(self.readings["position"])), quaternion.quaternion(w, x, y, z))

    def _look(self) -> None:
        self._scores = None
        self._collided = False
        observation = self.env.observe(self.state)
        self.readings = {uuid: batched[0].cpu().numpy() for uuid, batched in observation.sensors.items()}
        for uuid, batched in zip(SENSOR_UUIDS, observation[:-1], strict=True):
            reading = batched[0].cpu().numpy()
            if uuid.startswith("candidate_"):
                padding = -1 if uuid == "candidate_viewpoint" else 0
                padded = np.full((self.candidate_slots, *reading.shape[1:]), padding, reading.dtype)
                padded[: len(reading)] = reading
                reading = padded
            self.readings[uuid] = reading
