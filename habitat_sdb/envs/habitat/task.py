"""The navigation task and its one action."""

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


@habitat.registry.register_task_action
class GraphMoveAction(SimulatorTaskAction):
    """0 stops, and 1 + i hops to candidate i. Any actions after those stop and name an object."""

    @property
    def action_space(self) -> spaces.Discrete:
        return self._sim.action_space

    def reset(self, *args: Any, task: "GraphTask", **kwargs: Any) -> None:
        task.is_stop_called = False

    def step(self, *args: Any, index: int, task: "GraphTask", **kwargs: Any) -> dict:
        if not 0 <= index < self.action_space.n:
            raise ValueError(f"An action is 0 to stop or 1 to {self.action_space.n - 1} to move, not {index}.")
        task.is_stop_called = not 0 < index <= self._sim.candidate_slots
        return self._sim.step(index)


@habitat.registry.register_task(name="GraphVLN-v0")
class GraphTask(habitat.EmbodiedTask):
    is_stop_called = False

    def __init__(self, config: Any, sim: GraphSimulator, dataset: Any) -> None:
        registry = habitat.registry
        for entries, find in ((config.lab_sensors, registry.get_sensor), (config.measurements, registry.get_measure)):
            for name, entry in entries.items():
                if find(entry.get("type")) is None:
                    raise UserError(f"{name}'s type {entry.get('type')} is not registered. Add plugins=[its_module].")
        sim.include(episode.scene_id for episode in dataset.episodes)
        self.metric_options = MetricOptions(*(config[name] for name in MetricOptions._fields))
        if any(len(episode.graph.instruction.encode()) > sim.instruction_bytes for episode in dataset.episodes):
            sim.instruction_bytes = MAX_INSTRUCTION_BYTES
        super().__init__(config=config, sim=sim, dataset=dataset)

    def step(self, action: dict[str, Any], episode: GraphEpisode) -> Any:
        """Habitat would read a bare integer as the choice of an action; here it is the move's argument."""
        if isinstance(action["action"], int | np.integer | np.ndarray):
            action = {"action": "move", "action_args": {"index": np.asarray(action["action"]).item()}}
        elif action["action"] == "move" and not isinstance(action.get("action_args"), dict):
            # What `action_space.sample()` gives.
            action = {"action": "move", "action_args": {"index": int(action["action_args"])}}
        return super().step(action, episode)

    def _check_episode_is_active(self, *args: Any, **kwargs: Any) -> bool:
        return not self.is_stop_called
