"""A batch of stock Habitat environments behind the World's interface, for `runner=habitat`."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import habitat
import numpy as np
from torch import Tensor

from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.habitat.dataset import GraphDataset, wrap_episodes
from habitat_sdb.envs.habitat.measures import REWARD_MEASURES
from habitat_sdb.envs.habitat.schemas import habitat_config
from habitat_sdb.envs.metrics import OBJECT_SCORE_KEYS, SCORE_KEYS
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
        self._envs = list[habitat.Env]()
        # Each batch is assigned, so the dataset only has to tell the environments the houses and the longest text.
        self._dataset = GraphDataset()
        wordiest = {e.scan: e for e in sorted(episodes, key=lambda e: len(e.instruction.encode()))}
        self._dataset.episodes = wrap_episodes(list(wordiest.values()), assets.data)

    def reset(self, episodes: Sequence[Episode], seed_B: Tensor, training: bool = False) -> EnvState:
        state = super().reset(episodes, seed_B, training)
        level = habitat.logger.level
        habitat.logger.setLevel(logging.WARNING)  # or each environment announces itself
        self._envs += [habitat.Env(self._config, self._dataset) for _ in episodes[len(self._envs) :]]
        habitat.logger.setLevel(level)
        self._readings = []
        for single_env, episode, seed in zip(
            self._envs, wrap_episodes(episodes, self.assets.data), seed_B.tolist(), strict=False
        ):
            single_env.sim.look_seeds = iter([seed] if training else [])
            single_env.current_episode = episode
            self._readings.append(single_env.reset())
        return state

    def _sense(self, state: EnvState, live_B: Tensor | None) -> Observation:
        return stack_readings([self._readings[row] for row in state.episode_B.tolist()], self.graphs.device)

    def execute(self, state: EnvState, route_BW: Tensor, ends_B: Tensor, object_B: Tensor) -> tuple[Tensor, ...]:
        """An environment may end its episode part of the way along a route, as at `max_episode_steps`."""
        rows, routes, ends, objects = (part.tolist() for part in (state.episode_B, route_BW, ends_B, object_B))
        for index, row in enumerate(rows):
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
        own = []
        for single_env in self._envs[: len(self.episodes)]:
            measures = single_env.task.measurements.measures
            names = [name for name in measures if name not in (*SCORE_KEYS, *OBJECT_SCORE_KEYS, *REWARD_MEASURES)]
            own.append(dict(_numbers({name: measures[name].get_metric() for name in names})))
        return own


def _numbers(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Names a nested value as habitat.Benchmark does. None stands for no value in this episode."""
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif (array := np.asarray(value)).size == 1 and array.dtype.kind in "biuf":
            yield f"{prefix}{name}", float(array.item())
        elif value is not None:
            warnings.warn(f"The measure {prefix}{name} is not a number, so it has no mean.", stacklevel=1)
