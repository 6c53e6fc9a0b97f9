"""The navigation task and its one action."""

import operator
from collections.abc import Mapping
from typing import Any

import habitat
import numpy as np
from gym import spaces
from habitat.core.embodied_task import SimulatorTaskAction

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.data.episodes import MAX_INSTRUCTION_BYTES
from habitat_sdb.envs.habitat.dataset import GraphEpisode
from habitat_sdb.envs.habitat.simulator import GraphSimulator
from habitat_sdb.envs.habitat.stock import complete_task_config
from habitat_sdb.envs.observation import action_toward


class InvalidAction(ValueError):
    """An agent answered with something that is none of its actions."""


@habitat.registry.register_task_action
class GraphMoveAction(SimulatorTaskAction):
    """0 stops, and 1 + i hops to candidate i. Any actions after those stop and name an object."""

    @property
    def action_space(self) -> spaces.Discrete:
        return self._sim.action_space

    def reset(self, *args: Any, task: "GraphTask", **kwargs: Any) -> None:
        task.is_stop_called = False

    def step(self, *args: Any, index: int, task: "GraphTask", **kwargs: Any) -> dict:
        last = self._sim.candidate_slots + self._sim.object_slots
        if not 0 <= index <= last:
            raise InvalidAction(f"An action is 0 to stop or 1 to {last} to move, not {index}.")
        task.is_stop_called = not 0 < index <= self._sim.candidate_slots
        return self._sim.step(index)


@habitat.registry.register_task(name="GraphVLN-v0")
class GraphTask(habitat.EmbodiedTask):
    is_stop_called = False

    def __init__(self, config: Any, sim: GraphSimulator, dataset: Any) -> None:
        episodes = dataset.episodes
        config = complete_task_config(config, with_goals=any(episode.goals for episode in episodes))
        sim.encodes = "features" in config.lab_sensors
        sim.include(episode.scene_id for episode in episodes)
        if any(len(episode.instruction.instruction_text.encode()) > sim.instruction_bytes for episode in episodes):
            sim.instruction_bytes = MAX_INSTRUCTION_BYTES
        self.metric_options = MetricOptions(*(config[name] for name in MetricOptions._fields))
        super().__init__(config=config, sim=sim, dataset=dataset)
        for uuid in sim.sensor_suite.sensors.keys() & self.sensor_suite.sensors.keys():
            raise UserError(f"A camera and a lab sensor are both called {uuid}. Give the camera another `uuid`.")

    def step(self, action: Any, episode: GraphEpisode) -> Any:
        """Takes an action's number, a neighbour's viewpoint id or "stop", alone or under the key `action`."""
        choice = action.get("action") if isinstance(action, Mapping) else action
        if isinstance(choice, str) and choice in self.actions and isinstance(action, Mapping):
            arguments = action.get("action_args")
            if choice != "move":
                return super().step(action, episode)
            # `action_space.sample()` gives the bare number.
            choice = arguments.get("index") if isinstance(arguments, Mapping) else arguments
        return super().step({"action": "move", "action_args": {"index": self._index(choice)}}, episode)

    def _index(self, choice: Any) -> int:
        sim = self._sim
        if isinstance(choice, str):
            if choice.lower() == "stop":
                return 0
            if choice in sim.house.index and sim.house.index[choice] in sim.readings["candidate_viewpoint"]:
                return action_toward(sim.readings, sim.house.index[choice])
            raise InvalidAction(f"On a graph, an action is a number, 'stop' or a neighbour's id, and not {choice!r}.")
        try:
            return operator.index(choice.item() if isinstance(choice, np.ndarray) else choice)
        except (TypeError, ValueError):
            raise InvalidAction(f"An action is a whole number, 'stop' or a neighbour's id, not {choice!r}.") from None

    def _check_episode_is_active(self, *args: Any, **kwargs: Any) -> bool:
        return not self.is_stop_called
