"""Checking a device's compiled training step against the CPU's eager one. It needs no data and no download."""

import math
import time
from itertools import product

import numpy as np
import torch

from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.scene_assets import SceneAssets
from habitat_sdb.policies.model import build_model
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.vision.features import FeatureSource

_FEATURE_WIDTH = 32
_COMPARED_STEPS = 5
_TIMED_STEPS = 20
_TOLERANCE = 0.05  # wide enough for bf16


def check_training_step(device: torch.device) -> tuple[bool, str]:
    """Returns whether a small DUET trains there as on the CPU, and a line that says so with its rate."""
    expected = _train(*_learner(torch.device("cpu"), compiled=False), range(_COMPARED_STEPS))
    learner, episodes = _learner(device, compiled=True)
    found = _train(learner, episodes, range(_COMPARED_STEPS))
    failure = learner.model.compiler.failure
    if failure:
        return False, f"Compiled training step: it fails, so training would run eagerly. {failure}"
    for name in ("loss", "grad_norm"):
        if not math.isclose(found[name], expected[name], rel_tol=_TOLERANCE):
            return False, f"Compiled training step: {name} is {found[name]:.4g}, and {expected[name]:.4g} on the CPU."
    learner.decisions = 0
    start = time.perf_counter()
    _train(learner, episodes, range(_COMPARED_STEPS, _COMPARED_STEPS + _TIMED_STEPS))
    rate = learner.decisions / (time.perf_counter() - start)
    return True, f"Compiled training step of a small DUET: as on the CPU, at {rate:,.0f} decisions/s"


def _learner(device: torch.device, compiled: bool) -> tuple[Learner, list[Episode]]:
    """Returns a small DUET's learner and episodes, in a grid of four by four viewpoints with random features."""
    position_N3 = np.array([(2.0 * x, 2.1 * y, 1.5) for x, y in product(range(4), repeat=2)])
    apart_NN = np.linalg.norm(position_N3[:, None] - position_N3, axis=2)
    house = House("grid", [str(number) for number in range(16)], position_N3, (apart_NN > 0) & (apart_NN < 2.5))
    episodes = [
        Episode(str(goal), house.scan, "Walk past the piano and stop.", 0, tuple(house.shortest_route(0, goal)))
        for goal in range(1, len(house))
    ]
    config = load_config("demo", ["sdb.hypotheses=0", "train.sample_weight=0", "train.lr=1e-4", f"compile={compiled}"])
    torch.manual_seed(0)
    features = FeatureSource(torch.randn(len(house), VIEWS, _FEATURE_WIDTH).to(device))
    model = build_model(config, _FEATURE_WIDTH)
    model.policy.to(device)
    return Learner(
        model, BatchedEnv(SceneAssets(DataFolder(config.data), NavGraphs([house], device), features))
    ), episodes


def _train(learner: Learner, episodes: list[Episode], steps: range) -> dict[str, float]:
    for step in steps:
        learner.step(episodes, 0, step)
    return learner.take_means()
