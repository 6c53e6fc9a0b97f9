"""Compares a device's rasteriser with the CPU's before it draws anything that counts."""

import importlib
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from habitat_sdb.vision.cameras import CUBE_AXES, pinhole
from habitat_sdb.vision.raster import cpu
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.rooms import camera_positions, rooms_mesh
from habitat_sdb.vision.scene import Scene, build_scene

_VIEW_SIZE = 16
# In levels of 255. A few pixels on the edges of triangles may fall either way.
_MEAN_ERROR = 1.0
# numba-cuda prefers CUDA 13's compiler wherever it is installed, and a CUDA 12 linker refuses what that writes.
_CUDA_12_REMEDY = (
    "Beside this CUDA 12 PyTorch, run: pip uninstall nvidia-nvvm nvidia-cuda-cccl && pip install 'numba-cuda[cu12]'"
)


class CpuFallback:
    """Draws on the CPU, for tensors that lie on another device."""

    def __init__(self, failure: str) -> None:
        self.failure = failure
        self._copies = WeakTensorKeyDictionary()

    def draw(self, scenes: Sequence[Scene], cameras_F12: Tensor, *sizes: Any) -> Tensor:
        copies = {id(scene): Scene(*map(self._on_cpu, scene)) for scene in scenes}
        return cpu.draw([copies[id(scene)] for scene in scenes], cameras_F12.cpu(), *sizes).to(cameras_F12.device)

    def resample(self, faces_N6SS: Tensor, taps_P: Tensor) -> Tensor:
        return cpu.resample(faces_N6SS.cpu(), self._on_cpu(taps_P)).to(taps_P.device)

    def look_up(self, skyboxes: Sequence[Tensor], rotations_N9: Tensor, rays_P3: Tensor) -> Tensor:
        faces = [faces_6SS.cpu() for faces_6SS in skyboxes]
        return cpu.look_up(faces, rotations_N9.cpu(), self._on_cpu(rays_P3)).to(rays_P3.device)

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        """Copies a tensor that never changes, once."""
        if tensor not in self._copies:
            self._copies[tensor] = tensor.cpu()
        return self._copies[tensor]


def checked_driver(module: str, device: torch.device) -> Any:
    """Returns that driver if it gives the CPU's pixels. If not, it says so and returns a `CpuFallback`."""
    scenes = [build_scene(rooms_mesh(5000, 16, seed)) for seed in range(2)]
    expected = _pictures(cpu, scenes, torch.device("cpu"))
    try:
        driver = importlib.import_module(module)
        for found, reference in zip(_pictures(driver, scenes, device), expected, strict=True):
            if (found.float() - reference).abs().mean() > _MEAN_ERROR:
                raise ValueError("its pixels are not the CPU's")
    except Exception as error:
        failure = textwrap.shorten(str(error) or repr(error), 160)
        print(f"The rasteriser fails on {device}, so the CPU draws, which is slower ({failure}).", file=sys.stderr)
        if str(torch.version.cuda).startswith("12."):
            print(_CUDA_12_REMEDY, file=sys.stderr)
        return CpuFallback(failure)
    return driver


def _pictures(driver: Any, scenes: Sequence[Scene], device: torch.device) -> list[Tensor]:
    """Returns a panorama in each scene, both resampled from its faces and looked up as a skybox."""
    rays = Rays.of_views(_VIEW_SIZE, _VIEW_SIZE, 60.0, device)
    size = rays.face_size
    position_F3 = camera_positions(len(scenes)).repeat(6, 0)
    cameras_F12 = pinhole(position_F3, np.tile(CUBE_AXES, (len(scenes), 1, 1)), size, size, size / 2 - 1)
    frames = [frame for scene in scenes for frame in [scene.to(device)] * 6]
    faces_N6SS = driver.draw(frames, torch.from_numpy(cameras_F12).to(device), size, size).view(-1, 6, size, size)
    rotations_N9 = torch.eye(3, device=device).flatten().repeat(len(scenes), 1)
    return [
        driver.resample(faces_N6SS, rays.taps_P).cpu(),
        driver.look_up(list(faces_N6SS), rotations_N9, rays.unit_P3).cpu(),
    ]
