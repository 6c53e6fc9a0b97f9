"""Habitat's stock RGB and depth sensor configs, drawn from the run's own source of pictures."""

import math
from collections.abc import Mapping
from typing import Any

import habitat
import numpy as np
from gym import spaces
from habitat.config import default_structured_configs as stock
from habitat.core.simulator import AgentState, DepthSensor, RGBSensor
from scipy.spatial.transform import Rotation

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.houses import House
from habitat_sdb.envs.habitat.houses import Houses
from habitat_sdb.envs.habitat.poses import from_habitat, nearest_viewpoint
from habitat_sdb.envs.habitat.stock import with_stock_defaults
from habitat_sdb.vision.sources.base import CameraPose, Intrinsics

MAX_SIDE = 4096
# A viewpoint is already a camera's position, so Habitat's default mounting height stands for no offset.
_DEFAULT_MOUNT_3 = np.array(stock.SimulatorSensorConfig().position)


class Camera(habitat.Sensor):
    """A pinhole camera that is fixed to the agent."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        focal = config.width / 2 / math.tan(math.radians(config.hfov) / 2)
        self._intrinsics = Intrinsics(config.width, config.height, focal)
        self._offset_3 = np.array(list(config.position)) - _DEFAULT_MOUNT_3
        self._orientation = Rotation.from_euler("xyz", list(config.orientation))

    def _pose(self, houses: Houses, house: House, agent: AgentState) -> CameraPose:
        body = Rotation.from_quat([*agent.rotation.imag, agent.rotation.real])
        position_3 = agent.position + body.apply(self._offset_3)
        viewpoint = nearest_viewpoint(house, position_3)
        offset_3 = from_habitat(position_3) - house.position_N3[viewpoint]
        if np.linalg.norm(offset_3) > 1e-3 and houses.picture_vision.source == "skybox":
            raise UserError(
                f"Photographs exist only at viewpoints, and the camera {self.uuid} is not at one. "
                "Leave its `position` at the default, or use vision.source=mesh."
            )
        # Habitat's camera looks along -z with +y up, and ours takes its right, down and forward axes.
        axes_33 = (body * self._orientation).apply(np.diag([1.0, -1, -1]))
        return CameraPose(house, viewpoint, offset_3, from_habitat(axes_33))


class RgbCamera(Camera, RGBSensor):
    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        return spaces.Box(0, 255, (self.config.height, self.config.width, 3), np.uint8)

    def get_observation(self, houses: Houses, house: House, agent: AgentState) -> np.ndarray:
        return houses.picture(self._pose(houses, house, agent), self._intrinsics)


class DepthCamera(Camera, DepthSensor):
    def _get_observation_space(self, *args: Any, **kwargs: Any) -> spaces.Box:
        config = self.config
        low, high = (0, 1) if config.normalize_depth else (config.min_depth, config.max_depth)
        return spaces.Box(low, high, (config.height, config.width, 1), np.float32)

    def get_observation(self, houses: Houses, house: House, agent: AgentState) -> np.ndarray:
        config = self.config
        depth_HW = houses.depth(self._pose(houses, house, agent), self._intrinsics)
        depth_HW1 = depth_HW.clip(config.min_depth, config.max_depth)[..., None]
        if config.normalize_depth:
            return (depth_HW1 - config.min_depth) / (config.max_depth - config.min_depth)
        return depth_HW1


_CAMERAS = {
    "HabitatSimRGBSensor": (RgbCamera, stock.HabitatSimRGBSensorConfig),
    "HabitatSimDepthSensor": (DepthCamera, stock.HabitatSimDepthSensorConfig),
}


def build_camera(name: str, entry: Mapping[str, Any]) -> Camera:
    """Returns the camera for an entry of `sim_sensors`. Settings that it leaves out have Habitat's defaults."""
    if not entry.get("type"):
        raise UserError(f"The sensor {name} has no `type`. Give it one of {', '.join(_CAMERAS)}.")
    if entry.get("type") not in _CAMERAS:
        raise UserError(
            f"The sensor {name} ({entry.get('type')}) cannot work on a navigation graph. "
            f"The cameras that can are {' and '.join(_CAMERAS)}."
        )
    camera, schema = _CAMERAS[entry["type"]]
    config = with_stock_defaults(name, entry, schema)
    requirements = {
        "sensor_subtype": (config.sensor_subtype == "PINHOLE", "PINHOLE"),
        "noise_model": (config.noise_model == "None", "'None', since noise models are part of habitat-sim"),
        "width": (0 < config.width <= MAX_SIDE, f"1 to {MAX_SIDE}"),
        "height": (0 < config.height <= MAX_SIDE, f"1 to {MAX_SIDE}"),
        "hfov": (0 < config.hfov < 180, "between 0 and 180"),
        "position": (len(config.position) == 3, "three numbers"),
        "orientation": (len(config.orientation) == 3, "three angles"),
        "max_depth": (config.get("min_depth", 0) < config.get("max_depth", 1), "above min_depth"),
    }
    for key, (met, allowed) in requirements.items():
        if not met:
            raise UserError(f"{name}.{key} must be {allowed}, not {config[key]}.")
    return camera(config)
