"""Our episodes as a habitat.Dataset."""

import math
from collections.abc import Sequence
from typing import Any, cast

import attr
import habitat
import numpy as np
from omegaconf import OmegaConf

from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data


def to_habitat(position_mp3d: np.ndarray) -> list[float]:
    """Z-up metres to Habitat's Y-up metres."""
    east, north, up = position_mp3d.tolist()
    return [east, up, -north]


def heading_rotation(heading: float) -> list[float]:
    """Habitat's x, y, z, w quaternion for a heading: minus the heading about +y."""
    return [0.0, -math.sin(heading / 2), 0.0, math.cos(heading / 2)]


@attr.s(auto_attribs=True, kw_only=True)
class GraphEpisode(habitat.core.dataset.Episode):
    """`scene_id` is the scan, and `start_position` is the camera's."""

    graph: Episode


@habitat.registry.register_dataset(name="GraphVLN-v0")
class GraphDataset(habitat.Dataset):
    def __init__(self, config: Any = None) -> None:
        self.episodes: list[GraphEpisode] = []
        if config is not None:
            benchmark = cast(BenchmarkConfig, OmegaConf.to_object(config.benchmark))
            data = open_data(cast(DataConfig, OmegaConf.to_object(config.data)), benchmark.name)
            episodes = spread_sample(load_split(data, benchmark, config.split), config.episodes)
            self.episodes = list(filter(self.build_content_scenes_filter(config), wrap_episodes(episodes, data)))

    @staticmethod
    def check_config_paths_exist(config: Any) -> bool:
        """Loading names whatever is missing, which says more than Habitat's assertion would."""
        return True


def wrap_episodes(episodes: Sequence[Episode], data: DataFolder) -> list[GraphEpisode]:
    wrap: Any = GraphEpisode
    return [
        wrap(
            episode_id=episode.instr_id,
            scene_id=episode.scan,
            start_position=to_habitat(data.house(episode.scan).position_N3[episode.path[0]]),
            start_rotation=heading_rotation(episode.heading),
            graph=episode,
        )
        for episode in episodes
    ]
