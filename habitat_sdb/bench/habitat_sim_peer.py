"""habitat-sim on the benchmark's houses, used as its own documentation shows, in a process of its own."""

import math
import sys
import weakref
from pathlib import Path

import numpy as np
import torch

from habitat_sdb.bench.measuring import median_rate
from habitat_sdb.bench.rooms import mixed_shots
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.data.angles import VIEW_ELEVATIONS, VIEW_HEADINGS
from habitat_sdb.vision.raster.factory import rasteriser_for
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.habitat_sim import gpu_transfer, open_context

SIZE = 224
VFOV_DEG = 60
_CUBE_DIRECTIONS = np.radians([[0, 0], [90, 0], [180, 0], [270, 0], [0, 90], [0, -90]])


class HabitatSimViews:
    """Renders the 36 views, with 36 cameras or with six cube faces that are resampled as ours are."""

    def __init__(self, scene: Path, cameras: int, device: torch.device) -> None:
        gpu, _ = open_context(device)
        import habitat_sim
        import magnum

        self._device = device
        self._cube = None
        directions = np.stack([VIEW_HEADINGS, VIEW_ELEVATIONS], 1)
        size = SIZE
        fov_deg = float(VFOV_DEG)
        if cameras == 6:
            self._cube = Rays.of_views(SIZE, SIZE, VFOV_DEG, device)
            directions = _CUBE_DIRECTIONS
            size = self._cube.face_size
            fov_deg = math.degrees(2 * math.atan(size / (size - 2)))
        agent = habitat_sim.agent.AgentConfiguration(sensor_specifications=[])
        for index, (heading, elevation) in enumerate(directions):
            camera = habitat_sim.CameraSensorSpec()
            camera.uuid = str(index)
            camera.resolution = [size, size]
            camera.hfov = fov_deg
            camera.position = magnum.Vector3(0, 0, 0)
            camera.orientation = magnum.Vector3(elevation, -heading, 0)
            camera.gpu2gpu_transfer = gpu_transfer(device).enabled
            agent.sensor_specifications.append(camera)
        settings = habitat_sim.SimulatorConfiguration()
        settings.scene_id = str(scene)
        settings.gpu_device_id = gpu
        self._sim = habitat_sim.Simulator(habitat_sim.Configuration(settings, [agent]))
        weakref.finalize(self, self._sim.close, False)  # before the shared context goes
        self._state = habitat_sim.AgentState()

    def __call__(self, position: np.ndarray) -> torch.Tensor:
        self._state.position = np.array([position[0], position[2], -position[1]])
        self._sim.get_agent(0).set_state(self._state)
        seen = self._sim.get_sensor_observations()
        rgba = torch.stack([torch.as_tensor(seen[str(index)]) for index in range(len(seen))]).to(self._device)
        if self._cube is None:
            return rgba[..., :3]
        faces_16SS = rgba.view(torch.int32)[None, ..., 0] & 0xFFFFFF
        return rasteriser_for(self._device).resample(faces_16SS, self._cube.taps_P).view(self._cube.shape)


if __name__ == "__main__":
    cameras = int(sys.argv[1])
    device = resolve_device(sys.argv[2])
    views = {str(number): HabitatSimViews(Path(path), cameras, device) for number, path in enumerate(sys.argv[3:])}
    print(median_rate(lambda round: len([views[s.house.scan](s.position_3) for s in mixed_shots(8, round)]), device))
