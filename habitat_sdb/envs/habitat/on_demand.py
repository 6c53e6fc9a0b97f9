"""Observations that are made only when an agent reads them, so that it pays for nothing else."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from habitat.core.simulator import AgentState

from habitat_sdb.common.errors import did_you_mean
from habitat_sdb.data.angles import VIEW_HEADINGS, camera_axes, wrap
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.houses import House
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.habitat.cameras import Camera, build_camera
from habitat_sdb.envs.habitat.houses import Houses
from habitat_sdb.envs.observation import FEATURE_UUIDS, OBJECT_BOXES, OBJECT_FEATURES, action_to_stop, write_text
from habitat_sdb.envs.state import EnvState
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics

PICTURES_BYTES = 1024
PLAIN_UUIDS = ("episode_id", "scan", "instruction_text", "viewpoint_id", "candidates")
PICTURE_UUIDS = ("rgb", "depth", "panorama", "candidate_rgb", "object_rgb")
_UUIDS = (*PLAIN_UUIDS, "objects", *PICTURE_UUIDS, *FEATURE_UUIDS)


class Candidate(NamedTuple):
    """A neighbouring viewpoint. Angles are radians; the heading is clockwise from the way that the agent faces."""

    action: int
    viewpoint_id: str
    heading: float
    elevation: float
    distance: float


class SeenObject(NamedTuple):
    """An object in view, with angles like a Candidate's. Its action stops and names it."""

    action: int
    object_id: str | None
    name: str
    heading: float
    elevation: float


class Surroundings(NamedTuple):
    """The agent's situation at one step. Each public method makes the observation of its name."""

    houses: Houses
    episode: Episode
    state: EnvState
    readings: Mapping[str, np.ndarray]
    agent: AgentState

    def episode_id(self) -> str:
        return self.episode.instr_id

    def scan(self) -> str:
        return self.episode.scan

    def instruction_text(self) -> str:
        return self.episode.instruction

    def viewpoint_id(self) -> str:
        return self._house.viewpoints[self._viewpoint]

    def candidates(self) -> list[Candidate]:
        readings = self.readings
        heading_C, elevation_C = readings["candidate_direction"].T
        distance_C = np.linalg.norm(readings["candidate_position"] - readings["position"], axis=1)
        columns = readings["candidate_viewpoint"], wrap(heading_C - self._heading), elevation_C, distance_C
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return [
            Candidate(action, self._house.viewpoints[viewpoint], heading, elevation, distance)
            for action, (viewpoint, heading, elevation, distance) in enumerate(rows, 1)
            if viewpoint >= 0
        ]

    def objects(self) -> list[SeenObject]:
        names = self.houses.object_names(self.episode.scan, self._viewpoint)
        seen = []
        for index, listed in enumerate(self.houses.objects[int(self.state.node_B)]):
            heading, elevation = listed.direction or (0.0, 0.0)
            action = action_to_stop(self.readings, index)
            name = names.get(str(listed.object_id), "")
            seen.append(SeenObject(action, listed.object_id, name, float(wrap(heading - self._heading)), elevation))
        return seen

    def rgb(self) -> np.ndarray:
        return _default_camera("HabitatSimRGBSensor").get_observation(self.houses, self._house, self.agent)

    def depth(self) -> np.ndarray:
        return _default_camera("HabitatSimDepthSensor").get_observation(self.houses, self._house, self.agent)

    def panorama(self) -> np.ndarray:
        return self.houses.panoramas.pixels(self.state.node_B.cpu().numpy())[0].cpu().numpy()

    def candidate_rgb(self) -> list[np.ndarray]:
        return [self._picture_toward(candidate) for candidate in self.candidates()]

    def object_rgb(self) -> list[np.ndarray]:
        return [self._picture_toward(seen) for seen in self.objects()]

    def features(self) -> np.ndarray:
        env = BatchedEnv(self.houses.assets)
        env.reset([self.episode], torch.zeros(1, dtype=torch.long))
        return env.observe(self.state).features_BVD[0].cpu().numpy()

    def pictures(self) -> np.ndarray:
        vision = self.houses.assets.vision
        return write_text(json.dumps(vision.identity | {"checksum": vision.checksum}), PICTURES_BYTES)

    def object_features(self) -> np.ndarray:
        return self._encoded_objects(OBJECT_FEATURES)[0]

    def object_boxes(self) -> np.ndarray:
        return self._encoded_objects(OBJECT_BOXES)[1]

    def _encoded_objects(self, uuid: str) -> list[np.ndarray]:
        objects = self.houses.assets.objects
        if not objects:
            raise KeyError(f"{uuid} needs a benchmark with objects")
        return [batched[0].cpu().numpy() for batched in objects.observe(self.state.node_B)]

    def _picture_toward(self, target: Candidate | SeenObject) -> np.ndarray:
        width, height, vfov_deg = self.houses.picture_vision.camera
        axes_33 = camera_axes(self._heading + target.heading, target.elevation)
        pose = CameraPose(self._house, self._viewpoint, np.zeros(3), axes_33)
        return self.houses.picture(pose, Intrinsics(width, height, focal_length(height, vfov_deg)))

    @property
    def _house(self) -> House:
        return self.houses.graphs.house_named[self.episode.scan]

    @property
    def _viewpoint(self) -> int:
        return int(self.readings["viewpoint"])

    @property
    def _heading(self) -> float:
        return float(VIEW_HEADINGS[self.readings["view"]])


@cache
def _default_camera(kind: str) -> Camera:
    return build_camera(kind, {"type": kind})


class GraphObservations(dict[str, Any]):
    """The sensors' readings. As in a defaultdict, other observations are made when they are asked for by name.

    They stay out of the keys, so that those remain the environment's observation space.
    """

    def __init__(self, readings: Mapping[str, Any], make: Callable[[str], Any]) -> None:
        super().__init__(readings)
        self.make = make
        self._made: dict[str, Any] = {}

    @classmethod
    def of(cls, surroundings: Surroundings, readings: Mapping[str, Any]) -> "GraphObservations":
        return cls(readings, lambda uuid: getattr(surroundings, uuid)())

    def __missing__(self, uuid: str) -> Any:
        if uuid not in _UUIDS:
            raise KeyError(
                f"There is no observation {uuid}. {did_you_mean(str(uuid), dict.fromkeys([*self, *_UUIDS]))}".strip()
            )
        if uuid not in self._made:
            self._made[uuid] = self.make(uuid)
        return self._made[uuid]

    def get(self, uuid: str, default: Any = None) -> Any:  # type: ignore[override]
        try:
            return self[uuid]
        except KeyError:
            return default

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        """A copy, such as one for another process, is a plain dict of the readings."""
        return dict, (dict(self),)
