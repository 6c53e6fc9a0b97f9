"""The benchmarks' scores as Habitat measures. A measure's uuid is its key in `task.measurements`."""

import warnings
from collections.abc import Iterator
from typing import Any

import habitat
import numpy as np
from habitat.tasks.nav.nav import TopDownMap

from habitat_sdb.envs.habitat.simulator import GraphSimulator
from habitat_sdb.envs.metrics import OBJECT_SCORE_KEYS, SCORE_KEYS, Scores


class GraphMeasure(habitat.Measure):
    def __init__(self, *args: Any, sim: GraphSimulator, task: Any, name: str, **kwargs: Any) -> None:
        self._sim = sim
        self._task = task
        self._name = name
        super().__init__()

    def _get_uuid(self, *args: Any, **kwargs: Any) -> str:
        return self._name

    def reset_metric(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since a score is worked out only when it is asked for."""

    update_metric = reset_metric


@habitat.registry.register_measure
class GraphScore(GraphMeasure):
    """Gives one of the benchmark's scores, as it would be if the episode ended here."""

    def get_metric(self) -> float:
        # A test split has no targets, and so no grounding scores.
        return self._sim.scores(self._task.metric_options).get(self._name, 0.0)


@habitat.registry.register_measure
class GraphSuccess(GraphMeasure):
    """Gives 1 once the agent has stopped where the benchmark counts a success. Lingering there earns nothing."""

    def get_metric(self) -> float:
        return float(self._task.is_stop_called and self._sim.scores(self._task.metric_options)["sr"])


@habitat.registry.register_measure
class GraphProgress(GraphMeasure):
    """Gives the metres by which the last action brought the goal nearer."""

    def reset_metric(self, *args: Any, **kwargs: Any) -> None:
        self._distance = self._sim.distance_to_goal()
        self._metric = 0.0

    def update_metric(self, *args: Any, **kwargs: Any) -> None:
        before = self._distance
        self._distance = self._sim.distance_to_goal()
        self._metric = before - self._distance


@habitat.registry.register_measure
class GraphTopDownMap(TopDownMap):
    """Serves for `type: TopDownMap`, which would hide a goal that lies even a centimetre below the start."""

    def _is_on_same_floor(self, *args: Any, **kwargs: Any) -> bool:
        return True


def added_measures(env: habitat.Env) -> Scores:
    """Returns the numbers of the measures that a user added. One that has a score's name gets the prefix `habitat_`."""
    metrics = {
        f"habitat_{uuid}" if uuid in (*SCORE_KEYS, *OBJECT_SCORE_KEYS) else uuid: measure.get_metric()
        for uuid, measure in env.task.measurements.measures.items()
        if not isinstance(measure, GraphMeasure | TopDownMap)
    }
    return dict(_numbers(metrics))


def _numbers(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Names a nested value as habitat.Benchmark does. None stands for no value in this episode."""
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
            continue
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "biuf":
            yield f"{prefix}{name}", float(array.item())
        elif value is not None:
            warnings.warn(f"The measure {prefix}{name} is not a number, so it has no mean.", stacklevel=1)
