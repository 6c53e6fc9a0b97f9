"""Our episodes as a habitat.Dataset."""

from collections.abc import Sequence
from typing import Any, cast

import attr
import habitat
import msgspec
import numpy as np
from habitat.core.simulator import AgentState
from habitat.tasks.nav.nav import NavigationGoal
from habitat.tasks.nav.object_nav_task import ObjectViewLocation
from habitat.tasks.vln.vln import InstructionData, VLNEpisode
from omegaconf import OmegaConf

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import House
from habitat_sdb.envs.habitat.poses import heading_of, heading_rotation, to_habitat, viewpoint_at
from habitat_sdb.envs.metrics import SUCCESS_RADIUS_M


@attr.s(auto_attribs=True, kw_only=True)
class GraphGoal(NavigationGoal):
    """`view_points` holds the viewpoints from which the target object is seen, or else the goal alone."""

    view_points: list[ObjectViewLocation]


@attr.s(auto_attribs=True, kw_only=True)
class GraphEpisode(VLNEpisode):
    """`scene_id` is the scan, and positions are the camera's. A test split's episodes have no `goals`."""

    graph: Episode  # The episode as it was read from the benchmark.


@habitat.registry.register_dataset(name="GraphVLN-v0")
class GraphDataset(habitat.Dataset):
    def __init__(self, config: Any = None) -> None:
        self.episodes: list[GraphEpisode] = []
        if config is not None:
            benchmark = cast(BenchmarkConfig, OmegaConf.to_object(config.benchmark))
            data = open_data(cast(DataConfig, OmegaConf.to_object(config.data)), benchmark.name)
            episodes = spread_sample(load_split(data, benchmark, config.split), config.episodes)
            self.episodes = list(filter(self.build_content_scenes_filter(config), wrap_episodes(episodes, data)))

    @classmethod
    def standing_for(cls, episodes: Sequence[Episode], data: DataFolder) -> "GraphDataset":
        """Returns a small dataset for environments that will be assigned these episodes one by one.

        It holds the longest instruction of each house, which is all that decides an environment's spaces.
        """
        by_length = sorted(episodes, key=lambda episode: len(episode.instruction.encode()))
        dataset = cls()
        dataset.episodes = wrap_episodes(list({episode.scan: episode for episode in by_length}.values()), data)
        return dataset

    @staticmethod
    def check_config_paths_exist(config: Any) -> bool:
        """Always passes, since loading names whatever is missing and Habitat's assertion would not."""
        return True


def wrap_episodes(episodes: Sequence[Episode], data: DataFolder) -> list[GraphEpisode]:
    """Returns the episodes in Habitat's form."""
    with_goals = has_goals(episodes)
    return [_wrap(episode, data.house(episode.scan), with_goals or bool(episode.target)) for episode in episodes]


def _wrap(episode: Episode, house: House, with_goal: bool) -> GraphEpisode:
    def position(viewpoint: int) -> list[float]:
        return to_habitat(house.position_N3[viewpoint])

    seen_from = episode.target.viewpoints if episode.target else episode.path[-1:]
    goal = cast(Any, GraphGoal)(
        position=position(episode.path[-1]),
        radius=SUCCESS_RADIUS_M,
        view_points=[ObjectViewLocation(AgentState(position(viewpoint)), None) for viewpoint in seen_from],
    )
    return cast(Any, GraphEpisode)(
        episode_id=episode.instr_id,
        scene_id=episode.scan,
        start_position=position(episode.path[0]),
        start_rotation=heading_rotation(episode.heading),
        goals=[goal] if with_goal else [],
        reference_path=list(map(position, episode.path)),
        instruction=InstructionData(episode.instruction),
        trajectory_id=episode.instr_id.rpartition("_")[0] or episode.instr_id,
        graph=episode,
    )


def unwrap_episode(episode: GraphEpisode, house: House) -> Episode:
    """Returns the episode that Habitat's fields describe, since a user may have changed them."""
    original = episode.graph
    turned = not np.array_equal(episode.start_rotation, heading_rotation(original.heading))
    path = _path(episode, house)
    return msgspec.structs.replace(
        original,
        scan=house.scan,
        instruction=episode.instruction.instruction_text,
        heading=heading_of(episode.start_rotation) if turned else original.heading,
        path=path,
        target=original.target if path[-1] == original.path[-1] else None,
    )


def _path(episode: GraphEpisode, house: House) -> tuple[int, ...]:
    """Returns the reference path if it still joins the start to the goal, and otherwise the shortest route."""
    ends = [episode.start_position, episode.goals[0].position if episode.goals else episode.start_position]
    original = episode.graph.path
    if episode.scene_id == episode.graph.scan:
        positions = [to_habitat(house.position_N3[viewpoint]) for viewpoint in (original[0], original[-1], *original)]
        if np.array_equal([*ends, *episode.reference_path], positions):
            return original
    start = viewpoint_at(house, ends[0], "start_position")
    goal = viewpoint_at(house, ends[1], "The goal's position")
    reference = tuple(viewpoint_at(house, point, "reference_path's point") for point in episode.reference_path)
    if reference[:1] == (start,) and reference[-1] == goal:
        return reference
    route = house.shortest_route(start, goal)
    if route[-1] != goal:
        raise UserError(f"No route leads from the start of episode {episode.episode_id} to its goal. Move one of them.")
    return tuple(route)
