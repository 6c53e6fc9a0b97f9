"""How fast panoramas are rendered and encoded."""

import subprocess
import sys
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from habitat_sdb.bench import habitat_sim_peer
from habitat_sdb.bench.habitat_sim_peer import SIZE, VFOV_DEG
from habitat_sdb.bench.measuring import Result, median_rate
from habitat_sdb.bench.rooms import camera_positions, rooms_file
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.vision.encoders import build_encoder
from habitat_sdb.vision.glb_reader import read_glb
from habitat_sdb.vision.renderer import PanoramaRenderer
from habitat_sdb.vision.scene import build_scene

_UNIT = "panoramas/s"


@cache
def _views(triangles: int, device: torch.device) -> Callable[[int, int], Tensor]:
    scene = build_scene(read_glb(rooms_file(triangles)), device)
    renderer = PanoramaRenderer.for_views(SIZE, SIZE, VFOV_DEG, device)
    return lambda count, round: renderer([scene] * count, camera_positions(count, round))


def render(config: Config, device: torch.device, triangles: int = 1_000_000) -> Result:
    views = _views(triangles, device)
    return Result(median_rate(lambda round: len(views(8, round)), device), _UNIT)


def render_habitat_sim(config: Config, device: torch.device, cameras: int, triangles: int = 1_000_000) -> Result:
    command = [
        sys.executable,
        "-m",
        habitat_sim_peer.__name__,
        str(rooms_file(triangles)),
        str(cameras),
        str(device),
    ]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        reason = (finished.stderr.strip().splitlines() or ["it aborted"])[-1]
        raise UserError(f"habitat-sim could not render ({reason}). It must be installed and have an OpenGL context.")
    return Result(float(finished.stdout.split()[-1]), _UNIT)


@torch.no_grad()
def live(config: Config, device: torch.device, rendering: bool = True) -> Result:
    views, encoder = _views(1_000_000, device), build_encoder(config.vision, device)
    count = 16 if device.type == "cuda" else 1
    ready = views(count, 0)

    def work(round: int) -> int:
        encoder((views(count, round) if rendering else ready).flatten(0, 1))
        return count

    return Result(median_rate(work, device), _UNIT)
