"""Videos in habitat-baselines' style, made by replaying trajectories through Habitat's own drawing utilities."""

from collections.abc import Iterator, Sequence

import numpy as np
from habitat.utils.visualizations.utils import append_text_underneath_image, observations_to_image
from omegaconf import OmegaConf

from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Trajectories
from habitat_sdb.envs.habitat.dataset import GraphDataset, wrap_episodes
from habitat_sdb.envs.habitat.runner import quiet_env
from habitat_sdb.envs.habitat.schemas import habitat_config
from habitat_sdb.envs.observation import action_toward

_ADDED = {"task": {"features_on_demand": True, "measurements": {"top_down_map": {"type": "TopDownMap"}}}}


def replay_frames(
    config: Config, data: DataFolder, episodes: Sequence[Episode], trajectories: Trajectories
) -> Iterator[list[np.ndarray]]:
    """Yields each episode's frames, one for each viewpoint: the cameras' pictures, the map and the instruction."""
    settings = OmegaConf.to_container(OmegaConf.merge(_ADDED, config.habitat))
    config = config.with_changes({"habitat": settings, "vision.augment": False})
    with quiet_env(habitat_config(config), GraphDataset.standing_for(episodes, data)) as env:
        for episode in episodes:
            (env.current_episode,) = wrap_episodes([episode], data)
            observations = env.reset()
            frames = [observations_to_image(observations, env.get_metrics())]
            for viewpoint in trajectories[episode.instr_id][1:]:
                observations = env.step(action_toward(observations, viewpoint))
                frames.append(observations_to_image(observations, env.get_metrics()))
            yield [_padded(append_text_underneath_image(frame, episode.instruction)) for frame in frames]


def _padded(frame_HW3: np.ndarray) -> np.ndarray:
    """Pads the sides to multiples of 16, since Habitat's video writer would otherwise stretch the frame and warn."""
    height, width, _ = frame_HW3.shape
    return np.pad(frame_HW3, ((0, -height % 16), (0, -width % 16), (0, 0)))
