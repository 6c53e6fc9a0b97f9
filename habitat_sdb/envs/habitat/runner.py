"""A batch of stock Habitat environments behind BatchedEnv's interface, for `runner=habitat`."""

import logging
from collections.abc import Sequence

import habitat
from omegaconf import DictConfig
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.habitat.dataset import GraphDataset, wrap_episodes
from habitat_sdb.envs.habitat.measures import added_measures
from habitat_sdb.envs.habitat.schemas import habitat_config
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation, action_to_stop, action_toward, stack_readings
from habitat_sdb.envs.scene_assets import SceneAssets
from habitat_sdb.envs.state import EnvState
from habitat_sdb.vision.objects import NO_OBJECT


class HabitatEnvs(BatchedEnv):
    """Observations and moves go through the environments, one for each episode of the batch."""

    is_batched = False

    def __init__(self, assets: SceneAssets, config: Config, episodes: Sequence[Episode]) -> None:
        super().__init__(assets)
        self._config = habitat_config(config)
        if self._config.habitat.task.features_on_demand:
            raise UserError("A policy reads features at every step. Leave habitat.task.features_on_demand out.")
        self._envs = list[habitat.Env]()
        self._dataset = GraphDataset.standing_for(episodes, assets.data)

    def reset(self, episodes: Sequence[Episode], seed_B: Tensor, training: bool = False) -> EnvState:
        state = super().reset(episodes, seed_B, training)
        self._envs += [quiet_env(self._config, self._dataset) for _ in episodes[len(self._envs) :]]
        self._readings = []
        for single_env, episode, seed in zip(
            self._envs, wrap_episodes(episodes, self.assets.data), seed_B.tolist(), strict=False
        ):
            single_env.sim.augmentation_seeds = iter([seed] if training else [])
            single_env.current_episode = episode
            self._readings.append(single_env.reset())
        return state

    def _sense(self, state: EnvState, live_B: Tensor | None) -> Observation:
        return stack_readings([self._readings[row] for row in state.episode_B.tolist()], self.graphs.device)

    def execute(self, state: EnvState, route_BW: Tensor, ends_B: Tensor, object_B: Tensor) -> tuple[Tensor, ...]:
        """An environment may end its episode part of the way along a route, as at `max_episode_steps`."""
        routes = route_BW.tolist()
        ends = ends_B.tolist()
        objects = object_B.tolist()
        for index, row in enumerate(state.episode_B.tolist()):
            single_env = self._envs[row]
            for hop, viewpoint in enumerate(routes[index]):
                if single_env.episode_over:
                    routes[index][hop] = NO_VIEWPOINT
                elif viewpoint != NO_VIEWPOINT:
                    self._readings[row] = single_env.step(action_toward(self._readings[row], viewpoint))
            if single_env.episode_over:
                ends[index] = True
                objects[index] = NO_OBJECT
            elif ends[index]:
                single_env.step(action_to_stop(self._readings[row], objects[index]))
        return route_BW.new_tensor(routes), ends_B.new_tensor(ends), object_B.new_tensor(objects)

    def own_measures(self) -> list[dict[str, float]]:
        return [added_measures(single_env) for single_env in self._envs[: len(self.episodes)]]


def quiet_env(config: DictConfig, dataset: GraphDataset) -> habitat.Env:
    """Returns a stock environment, without the lines that Habitat logs for each one."""
    level = habitat.logger.level
    habitat.logger.setLevel(logging.WARNING)
    try:
        return habitat.Env(config, dataset)
    finally:
        habitat.logger.setLevel(level)
