"""The world's scores as Habitat measures. A measure's uuid is its key in `task.measurements`."""

from typing import Any

import habitat

from habitat_sdb.envs.habitat.simulator import GraphSimulator

# These shape the gym wrapper's reward, and are not scores.
REWARD_MEASURES = ("progress", "success")


class GraphMeasure(habitat.Measure):
    def __init__(self, *args: Any, sim: GraphSimulator, task: Any, name: str, **kwargs: Any) -> None:
        self._sim = sim
        self._task = task
        self._name = name
        super().__init__()

    def _get_uuid(self, *args: Any, **kwargs: Any) -> str:
        return self._name

    def reset_metric(self, *args: Any, **kwargs: Any) -> None:
        """Scores are worked out when asked for, which Benchmark does once an episode."""

    update_metric = reset_metric


@habitat.registry.register_measure
class GraphScore(GraphMeasure):
    """One of the benchmark's scores, as it would be if the episode ended here."""

    def get_metric(self) -> float:
        # A test split has no targets, and so no grounding scores.
        return self._sim.scores(self._task.metric_options).get(self._name, 0.0)


@habitat.registry.register_measure
class GraphSuccess(GraphMeasure):
    """1 once the agent has stopped where the benchmark counts it a success, so that lingering there earns nothing."""

    def get_metric(self) -> float:
        return float(self._task.is_stop_called and self._sim.scores(self._task.metric_options)["sr"])


@habitat.registry.register_measure
class GraphProgress(GraphMeasure):
    """Metres by which the last action brought the goal nearer."""

    def reset_metric(self, *args: Any, **kwargs: Any) -> None:
        self._distance = self._sim.distance_to_goal()
        self._metric = 0.0

    def update_metric(self, *args: Any, **kwargs: Any) -> None:
        before = self._distance
        self._distance = self._sim.distance_to_goal()
        self._metric = before - self._distance
