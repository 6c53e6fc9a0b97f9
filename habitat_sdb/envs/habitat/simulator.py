"""The batched environment, at batch size one, as Habitat's simulator."""

import itertools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import habitat
import numpy as np
import torch
from gym import spaces
from habitat.core.simulator import AgentState, SensorSuite, ShortestPathPoint
from omegaconf import OmegaConf

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.angles import VIEW_HEADINGS, nearest_view
from habitat_sdb.data.episodes import PredictedObject
from habitat_sdb.data.folder import open_data
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.habitat.cameras import build_camera
from habitat_sdb.envs.habitat.dataset import GraphEpisode, unwrap_episode
from habitat_sdb.envs.habitat.houses import open_houses
from habitat_sdb.envs.habitat.on_demand import GraphObservations, Surroundings
from habitat_sdb.envs.habitat.pathfinder import GraphPathfinder, refuse
from habitat_sdb.envs.habitat.poses import (
    Point,
    as_quaternion,
    heading_of,
    heading_rotation,
    nearest_viewpoint,
    to_habitat,
)
from habitat_sdb.envs.metrics import Scores, score_episodes
from habitat_sdb.envs.observation import NO_VIEWPOINT, SENSOR_UUIDS
from habitat_sdb.envs.state import EnvState, distance_to_goal, walk
from habitat_sdb.vision.panoramas import Panoramas

# Matterport3D's most is 13. Every environment has the same spaces unless its houses need more.
MIN_CANDIDATE_SLOTS = 16
_NO_JUMPS = "The agent moves only along edges. To begin elsewhere, change the episode's start_position and reset."


@habitat.registry.register_simulator(name="GraphSim-v0")
class GraphSimulator(habitat.Simulator):
    """The agent's position is its camera's, as in the connectivity files."""

    readings: dict[str, np.ndarray]
    # The task sets these two, from its dataset and its sensors.
    instruction_bytes = 8192
    encodes = True
    # Habitat's base class has a method here, but its Collisions measure reads an attribute.
    previous_step_collided = False
    up_vector = np.array([0.0, 1.0, 0.0])
    forward_vector = np.array([0.0, 0.0, -1.0])

    def __init__(self, config: Any) -> None:
        self.habitat_config = config
        self._vision = cast(VisionConfig, OmegaConf.to_object(config.vision))
        data = cast(DataConfig, OmegaConf.to_object(config.data))
        self._data = open_data(data, "demo" if self._vision.houses == "demo" else "")
        self._device = resolve_device(config.device)
        self._scans: set[str] = set()
        self._scores: Scores | None = None
        self._cameras = _cameras(config.agents)
        self.seed(config.seed)

    def include(self, scans: Iterable[str]) -> None:
        """Makes these houses ready, beside those that already are."""
        unknown = set(scans) - self._scans
        if not unknown:
            return
        self._scans |= unknown
        self.houses = open_houses(self._vision, self._data, self._scans, self._device)
        self.env = BatchedEnv(self.houses.assets if self.encodes else self.houses.blind_assets)
        self.candidate_slots = max(self.env.graphs.candidates.view_NC.size(1), MIN_CANDIDATE_SLOTS)
        objects = self.env.assets.objects
        self._objects = objects.listed if objects else self.houses.objects
        self.object_slots = objects.slots if objects else max(map(len, self._objects))

    @property
    def sensor_suite(self) -> SensorSuite:
        return self._cameras

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(1 + self.candidate_slots + self.object_slots)

    @property
    def vision(self) -> VisionConfig:
        return self.env.assets.vision

    def seed(self, seed: int) -> None:
        """Each episode is augmented by the next of `augmentation_seeds`, and is plain if there is none."""
        rng = np.random.default_rng(seed)
        draws = (int(rng.integers(2**32)) for _ in itertools.count())
        self.augmentation_seeds: Iterator[int] = draws if self.habitat_config.training else iter([])
        self._sampling_rng = np.random.default_rng([seed, 1])

    def reconfigure(self, config: Any, episode: GraphEpisode) -> None:
        self.include([episode.scene_id])
        self.house = self.houses.graphs.house_named[episode.scene_id]
        self.episode = unwrap_episode(episode, self.house)
        self.pathfinder = GraphPathfinder(self.house, self._sampling_rng)

    def reset(self) -> GraphObservations:
        seed = next(self.augmentation_seeds, None)
        self.trajectory = [self.episode.path[0]]
        self.predicted_object: PredictedObject | None = None
        self.previous_step_collided = False
        self._arrive(self.env.reset([self.episode], torch.tensor([seed or 0]), training=seed is not None))
        return self.get_observations_at()

    def step(self, action: int | None) -> GraphObservations:
        """Hops to candidate `action - 1`, or names an object. An empty slot is a wall, and the agent stays."""
        self.previous_step_collided = False
        if action and action > self.candidate_slots:
            objects = self._objects[int(self.state.node_B)]
            index = action - 1 - self.candidate_slots
            self.predicted_object = objects[index] if index < len(objects) else None
            self._scores = None
        elif action:
            viewpoint = int(self.readings["candidate_viewpoint"][action - 1])
            self.previous_step_collided = viewpoint == NO_VIEWPOINT
            if not self.previous_step_collided:
                self.trajectory.append(viewpoint)
                self._arrive(walk(self.env.graphs, self.state, torch.tensor([[viewpoint]], device=self._device)))
        return self.get_observations_at()

    def step_physics(self, seconds: float) -> None:
        """Does nothing. Habitat's task calls it after every action, but a graph has no physics."""

    def scores(self, options: MetricOptions) -> Scores:
        """Returns the benchmark's scores, as they would be if the episode ended here."""
        if self._scores is None:
            trajectory_1T, _ = self.env.graphs.nodes([self.episode.scan], [self.trajectory])
            predicted_objects = {self.episode.instr_id: self.predicted_object} if self.predicted_object else {}
            scores = score_episodes(self.env.graphs, [self.episode], trajectory_1T, predicted_objects, options)
            self._scores = {key: value.item() for key, value in scores.items()}
        return self._scores

    def distance_to_goal(self) -> float:
        return distance_to_goal(self.env.graphs, self.state).item()

    def panorama(self) -> np.ndarray:
        """Returns the 36 views from here, (36, H, W, 3) uint8 RGB."""
        return self._panoramas.pixels(self.state.node_B.cpu().numpy(), self.env.visits(self.state))[0].cpu().numpy()

    def depth(self) -> np.ndarray:
        """Returns the 36 views' depths in metres, (36, H, W)."""
        return self._panoramas.depth(self.state.node_B.cpu().numpy(), self.env.visits(self.state))[0].cpu().numpy()

    @property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.houses, self.episode, self.state, self.readings, self.get_agent_state())

    def render(self, mode: str = "rgb") -> np.ndarray:
        """Returns the picture of the camera that `mode` names, or else the panorama's view that the agent faces."""
        uuid = "rgb" if mode == "rgb_array" else mode
        if uuid in self._cameras.sensors:
            return self._cameras.get(uuid).get_observation(self.houses, self.house, self.get_agent_state())
        if uuid != "rgb":
            raise UserError(f"There is no camera {mode} to render. Add one to the agent's sim_sensors.")
        return self.panorama()[int(self.state.view_B)]

    def get_agent_state(self, agent_id: int = 0) -> AgentState:
        rotation = heading_rotation(VIEW_HEADINGS[self.readings["view"]])
        return AgentState(np.array(to_habitat(self.readings["position"])), as_quaternion(rotation))

    def get_agent(self, agent_id: int = 0) -> SimpleNamespace:
        return SimpleNamespace(state=self.get_agent_state(), get_state=self.get_agent_state)

    def get_observations_at(
        self, position: Point | None = None, rotation: Any = None, keep_agent_at_new_pose: bool = False
    ) -> GraphObservations:
        """Returns the cameras' pictures from a pose. All else is as seen from the nearest viewpoint."""
        surroundings = self.surroundings
        if position is not None or rotation is not None:
            if keep_agent_at_new_pose:
                refuse("keep_agent_at_new_pose", _NO_JUMPS)
            agent = AgentState(
                surroundings.agent.position if position is None else np.array(position, np.float64),
                surroundings.agent.rotation if rotation is None else as_quaternion(rotation),
            )
            node = self.env.graphs.first_node[self.house.scan] + nearest_viewpoint(self.house, agent.position)
            state = self.state._replace(
                node_B=self.state.node_B.new_tensor([node]),
                view_B=self.state.view_B.new_tensor([int(nearest_view(heading_of(agent.rotation)))]),
            )
            surroundings = surroundings._replace(state=state, readings=self._read(state), agent=agent)
        pictures = self._cameras.get_observations(self.houses, self.house, surroundings.agent)
        return GraphObservations.of(surroundings, pictures)

    def geodesic_distance(self, position_a: Point, position_b: Any, episode: GraphEpisode | None = None) -> float:
        return self.pathfinder.distance(position_a, position_b)

    def get_straight_shortest_path_points(self, position_a: Point, position_b: Point) -> list[list[float]]:
        return self.pathfinder.route(position_a, position_b)

    def is_navigable(self, point: Point) -> bool:
        return self.pathfinder.is_navigable(point)

    def sample_navigable_point(self) -> list[float]:
        return self.pathfinder.get_random_navigable_point().tolist()

    def make_greedy_follower(self, agent_id: int = 0, goal_radius: float = 0.0, **keys: Any) -> SimpleNamespace:
        """Returns what Habitat's ShortestPathFollower asks for its actions. It ignores the keys of turns and steps."""
        return SimpleNamespace(
            next_action_along=lambda goal: self.pathfinder.next_action(self.readings, goal, goal_radius)
        )

    def action_space_shortest_path(self, *args: Any, **kwargs: Any) -> list[ShortestPathPoint]:
        refuse("action_space_shortest_path", "Use Habitat's ShortestPathFollower.")

    def set_agent_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("set_agent_state", _NO_JUMPS)

    def distance_to_closest_obstacle(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("distance_to_closest_obstacle")

    def island_radius(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("island_radius")

    def semantic_annotations(self) -> NoReturn:
        refuse("semantic_annotations")

    @property
    def _panoramas(self) -> Panoramas:
        encoded = self.env.assets.panoramas
        return encoded if isinstance(encoded, Panoramas) else self.houses.panoramas

    def _arrive(self, state: EnvState) -> None:
        self.state = state
        self.readings = self._read(state)
        self._scores = None

    def _read(self, state: EnvState) -> dict[str, np.ndarray]:
        """Returns the fields of the batch's Observation by their uuids, with the candidates padded to their slots."""
        observation = self.env.observe(state)
        readings = {uuid: batched[0].cpu().numpy() for uuid, batched in observation.sensors.items()}
        for uuid, batched in zip(SENSOR_UUIDS, observation[:-1], strict=True):
            reading = batched[0].cpu().numpy()
            if uuid.startswith("candidate_"):
                padding = NO_VIEWPOINT if uuid == "candidate_viewpoint" else 0
                padded = np.full((self.candidate_slots, *reading.shape[1:]), padding, reading.dtype)
                padded[: len(reading)] = reading
                reading = padded
            readings[uuid] = reading
        return readings


def _cameras(agents: Any) -> SensorSuite:
    if len(agents) != 1:
        raise UserError(f"habitat.simulator.agents has {', '.join(agents)}, but only one agent works. Keep main_agent.")
    (agent,) = agents.values()
    if agent.is_set_start_state or agent.articulated_agent_type:
        refuse("is_set_start_state" if agent.is_set_start_state else "articulated_agent_type", "Leave it out.")
    entries = cast(dict[str, Any], OmegaConf.to_container(agent.sim_sensors, resolve=True))
    cameras = [build_camera(name, entry) for name, entry in entries.items() if entry is not None]
    if len({camera.uuid for camera in cameras}) < len(cameras):
        raise UserError(f"Two of the cameras {', '.join(entries)} have one uuid. Give each a `uuid` of its own.")
    return SensorSuite(cameras)
