"""How fast panoramas are rendered and encoded."""

import subprocess
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from habitat_sdb.bench import habitat_sim_peer
from habitat_sdb.bench.habitat_sim_peer import SIZE, VFOV_DEG
from habitat_sdb.bench.measuring import Result, median_rate
from habitat_sdb.bench.rooms import HOUSES, mixed_shots, rooms_file
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.vision.encoders import TimmEncoder, build_encoder, feature_dtype
from habitat_sdb.vision.overlap import render_and_encode
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.builtin import BuiltinRenderer

_UNIT = "panoramas/s"


def _views(triangles: int, device: torch.device) -> Callable[[int, int], Tensor]:
    rays = Rays.of_views(SIZE, SIZE, VFOV_DEG, device)
    renderer = BuiltinRenderer(lambda scan: rooms_file(triangles, seed=int(scan)), device)
    return lambda count, round: renderer.look(mixed_shots(count, round), rays)


def render(config: Config, device: torch.device, triangles: int = 1_000_000) -> Result:
    """Returns how fast the built-in rasteriser draws panoramas, in two houses by turns."""
    views = _views(triangles, device)
    return Result(median_rate(lambda round: len(views(8, round)), device), _UNIT)


def render_habitat_sim(config: Config, device: torch.device, cameras: int, triangles: int = 1_000_000) -> Result:
    """Returns how fast habitat-sim draws the same panoramas."""
    scenes = [str(rooms_file(triangles, seed=seed)) for seed in range(len(HOUSES))]
    command = [sys.executable, "-m", habitat_sim_peer.__name__, str(cameras), str(device), *scenes]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        reason = (finished.stderr.strip().splitlines() or ["it aborted"])[-1]
        raise UserError(f"habitat-sim could not render ({reason}).")
    return Result(float(finished.stdout.split()[-1]), _UNIT)


def _panoramas_per_round(device: torch.device) -> int:
    return 16 if device.type == "cuda" else len(HOUSES)


@torch.no_grad()
def live(config: Config, device: torch.device) -> Result:
    """Returns how fast panoramas are rendered and encoded. On a GPU, one batch renders while another is encoded."""
    views = _views(1_000_000, device)
    count = _panoramas_per_round(device)
    num_batches = 8 if device.type == "cuda" else 1
    encoder = build_encoder(config.vision, device)

    def work(round: int) -> float:
        batches = range(round * num_batches, (round + 1) * num_batches)
        features = render_and_encode(batches, lambda batch: views(count, batch).flatten(0, 1), encoder, device)
        return sum(map(len, features)) / 36

    return Result(median_rate(work, device), _UNIT)


@torch.no_grad()
def encoder_alone(config: Config, device: torch.device) -> Result:
    """Returns how fast the bare, compiled network encodes ready images: in bf16, unless a CPU is faster without."""
    dtype = feature_dtype(device)
    count = _panoramas_per_round(device)
    network = torch.compile(TimmEncoder(config.vision).network.to(device, dtype))
    images = torch.randn(36 * count, 3, SIZE, SIZE, dtype=dtype, device=device)
    return Result(median_rate(lambda round: len(network(images)) / 36, device), _UNIT)
