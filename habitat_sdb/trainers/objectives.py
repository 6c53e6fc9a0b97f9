"""What a training iteration minimises. Shapes: B episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import TrainConfig
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.expert import NO_TARGET, STOP, follow_reference, recover
from habitat_sdb.envs.world import World
from habitat_sdb.policies.base import AUXILIARY_LOSS
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.randomness import sample_actions
from habitat_sdb.trainers.rollout import Choice, rollout


class Loss(NamedTuple):
    total: Tensor
    parts: dict[str, Tensor]  # unweighted, per episode, for the log
    decisions: int


def episodes_per_iteration(config: TrainConfig) -> int:
    return config.batch_size * (bool(config.teacher_weight) + bool(config.sample_weight))


class DaggerDriver:
    """Forced episodes follow their reference; the rest sample the policy until they reach the goal."""

    def __init__(self, world: World, forced_B: Tensor, seed_B: Tensor, expert: str) -> None:
        self._world, self._forced_B, self._seed_B, self._expert = world, forced_B, seed_B, expert
        self._progress_B = torch.zeros_like(seed_B)

    def __call__(self, choice: Choice) -> Tensor:
        """Leaves the expert's action in `target_B`."""
        world, rows = self._world, choice.rows
        taught_B, self._progress_B[rows] = follow_reference(world, rows, choice.option_BA, self._progress_B[rows])
        advised_B = recover(world, rows, choice.option_BA, self._expert)
        sampled_B = sample_actions(choice.logits_BA, self._seed_B[rows], choice.step)
        self.target_B = torch.where(self._forced_B[rows], taught_B, advised_B)
        return torch.where(self._forced_B[rows], taught_B, sampled_B.masked_fill(advised_B == STOP, STOP))


def dagger_loss(model: Model, world: World, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """A teacher-forced batch and a sampled one, rolled out together."""
    config = model.config.train
    forced_B = torch.arange(len(episodes), device=seed_B.device) < (config.batch_size if config.teacher_weight else 0)
    driver = DaggerDriver(world, forced_B, seed_B, config.expert)
    imitation_B = auxiliary_B = torch.zeros(len(episodes), device=seed_B.device)
    decisions = 0
    for choice in rollout(model, world, episodes, seed_B, driver):
        with stopwatch.section("policy"):
            step_B = F.cross_entropy(choice.logits_BA, driver.target_B, ignore_index=NO_TARGET, reduction="none")
            imitation_B = imitation_B.index_add(0, choice.rows, step_B)
            if AUXILIARY_LOSS in choice.extras:
                auxiliary_B = auxiliary_B.index_add(0, choice.rows, choice.extras[AUXILIARY_LOSS])
        decisions += len(choice.rows)
    weight_B = torch.where(forced_B, config.teacher_weight, config.sample_weight) / config.batch_size
    parts = {
        "teacher_loss": (imitation_B * forced_B).sum() / config.batch_size,
        "sample_loss": (imitation_B * ~forced_B).sum() / config.batch_size,
        "auxiliary_loss": auxiliary_B.mean(),
    }
    total = (weight_B * (imitation_B + auxiliary_B)).sum()
    return Loss(total, {name: value.detach() for name, value in parts.items()}, decisions)
