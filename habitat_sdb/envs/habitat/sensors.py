"""What an agent in Habitat observes. A sensor's uuid is its key in `task.lab_sensors`."""

from typing import Any

import habitat
import numpy as np
from gym import spaces

from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.houses import MAX_VIEWPOINTS
from habitat_sdb.envs.habitat.on_demand import PICTURES_BYTES
from habitat_sdb.envs.habitat.simulator import GraphSimulator
from habitat_sdb.envs.observation import OBJECT_FEATURES, write_text

_TEXT_BYTES = {"house": 255, "pictures": PICTURES_BYTES}


def _pixel_space(sim: GraphSimulator) -> spaces.Box:
    return spaces.Box(0, 255, (VIEWS, sim.vision.height, sim.vision.width, 3), np.uint8)


class GraphSensor(habitat.Sensor):
    kind = habitat.SensorTypes.TENSOR

    def __init__(self, *args: Any, sim: GraphSimulator, name: str, **kwargs: Any) -> None:
        self._sim = sim
        self._name = name
        super().__init__(*args, **kwargs)

    def _get_uuid(self, *args: Any, **kwargs: Any) -> str:
        return self._name

    def _get_sensor_type(self, *args: Any, **kwargs: Any) -> Any:
        return self.kind


@habitat.registry.register_sensor
class GraphObservationSensor(GraphSensor):
    """Gives one field of the batched environment's Observation."""

    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        if self._name == "features" and self._sim.vision.patch_tokens:
            tokens: Any = self._sim.env.assets.panoramas
            return spaces.Box(-np.inf, np.inf, tokens.shape, tokens.dtype)
        if self._name == "features" and self._sim.vision.gives_pixels:
            return _pixel_space(self._sim)
        field = self._name.removeprefix("candidate_")
        slots = () if field == self._name else (self._sim.candidate_slots,)
        low, high, shape, dtype = {
            "viewpoint": (-1, MAX_VIEWPOINTS, (), np.int64),
            "view": (0, VIEWS - 1, (), np.int64),
            "position": (-np.inf, np.inf, (3,), np.float64),
            "direction": (-np.pi, np.pi, (2,), np.float64),
            "features": (-np.inf, np.inf, (VIEWS, self._sim.env.assets.panoramas.width), np.float32),
        }[field]
        return spaces.Box(low, high, (*slots, *shape), dtype)

    def get_observation(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self._sim.readings[self._name].copy()


@habitat.registry.register_sensor
class GraphObjectSensor(GraphObservationSensor):
    """Gives `object_features` or `object_boxes`."""

    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        objects = self._sim.env.assets.objects
        width = (objects.width if self._name == OBJECT_FEATURES else objects.box_width) if objects else 0
        return spaces.Box(-np.inf, np.inf, (self._sim.object_slots, width), np.float32)


@habitat.registry.register_sensor
class GraphTextSensor(GraphSensor):
    """Gives the `instruction`, the `house` by which an agent picks its personal model, or how `pictures` are made.

    The text is zero-padded UTF-8, since only arrays pass through gym and VectorEnv.
    """

    kind = habitat.SensorTypes.TEXT

    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        return spaces.Box(0, 255, (_TEXT_BYTES.get(self._name, self._sim.instruction_bytes),), np.uint8)

    def get_observation(self, *args: Any, **kwargs: Any) -> np.ndarray:
        if self._name == "pictures":
            return self._sim.surroundings.pictures()
        episode = self._sim.episode
        text = episode.scan if self._name == "house" else episode.instruction
        return write_text(text, self.observation_space.shape[0])


@habitat.registry.register_sensor
class PanoramaSensor(GraphSensor):
    """Gives the 36 views as pixels, rendered at every step. It is off by default."""

    kind = habitat.SensorTypes.COLOR

    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        return _pixel_space(self._sim)

    def get_observation(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self._sim.panorama()


@habitat.registry.register_sensor
class PanoramaDepthSensor(GraphSensor):
    """Gives metres along each of the 36 views' axes, and 0 where there is no surface. It is off by default."""

    kind = habitat.SensorTypes.DEPTH

    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        return spaces.Box(0, np.inf, (*_pixel_space(self._sim).shape[:-1], 1), np.float32)

    def get_observation(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self._sim.depth()[..., None]
