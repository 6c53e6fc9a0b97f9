"""The two parts of Habitat that have no registry and cannot serve our task as they are.

Neither change makes a difference to any other task.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import habitat
import numpy as np
from habitat.utils.visualizations import utils

from habitat_sdb.common.errors import UserError
from habitat_sdb.envs.habitat.on_demand import GraphObservations


def pictures_among(observations: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the observations to draw. Habitat would take our tables, such as `features`, for pictures too."""
    if not (isinstance(observations, GraphObservations) or "candidate_viewpoint" in observations):
        return observations
    pictures = {}
    for uuid, value in observations.items():
        shape = list(getattr(value, "shape", ()))
        if len(shape) == 3 and shape[2] in (1, 3):
            pictures[uuid] = value
        elif len(shape) == 4 and shape[3] == 3:
            pictures[uuid] = np.asarray(value[int(observations["view"])])
    if pictures:
        return pictures
    if isinstance(observations, GraphObservations):
        return {"rgb": observations["rgb"]}
    raise UserError("These observations hold no picture. Add a HabitatSimRGBSensor to the agent's sim_sensors.")


def _draw_only_pictures() -> None:
    """Changes `observations_to_image` in place, since Habitat's modules and users' have imported it by name."""

    def observations_to_image(observation: Any, info: Any, *, draw: Callable, select: Callable) -> np.ndarray:
        return draw(select(observation), info)

    function = utils.observations_to_image
    original = FunctionType(function.__code__, function.__globals__)
    function.__code__ = observations_to_image.__code__
    function.__kwdefaults__ = {"draw": original, "select": pictures_among}


def _preload_for_vector_envs() -> None:
    """Makes a fork server that VectorEnv starts import us before Habitat, and then restores the user's list."""
    construct = habitat.VectorEnv.__init__

    @functools.wraps(construct)
    def construct_with_preload(*args: Any, **kwargs: Any) -> None:
        # Python has no public way to read the list.
        users = multiprocessing.forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
        multiprocessing.set_forkserver_preload(["habitat_sdb", "habitat", *users])
        try:
            construct(*args, **kwargs)
        finally:
            multiprocessing.set_forkserver_preload(users)

    habitat.VectorEnv.__init__ = construct_with_preload


def apply() -> None:
    _draw_only_pictures()
    _preload_for_vector_envs()
