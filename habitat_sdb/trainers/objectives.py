"""What a training iteration minimises. Shapes: B episodes, T steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import entropy, pick
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import TrainConfig
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.expert import NO_TARGET, STOP, follow_reference, recover
from habitat_sdb.envs.metrics import SUCCESS_RADIUS_M
from habitat_sdb.envs.world import World
from habitat_sdb.policies.base import AUXILIARY_LOSS, VALUE
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.randomness import sample_actions
from habitat_sdb.trainers.rollout import Choice, rollout

_STOP_REWARD = 2.0


class Loss(NamedTuple):
    total: Tensor
    parts: dict[str, Tensor]  # unweighted, for the log
    decisions: int


Objective = Callable[[Model, World, Sequence[Episode], Tensor], Loss]


def episodes_per_iteration(config: TrainConfig) -> int:
    return config.batch_size * (bool(config.teacher_weight) + bool(config.sample_weight))


class TrainingDriver:
    """The first `forced` episodes follow their reference, and the rest sample the policy.

    With an `expert`, sampled episodes have targets too, and end on reaching the goal.
    """

    def __init__(self, world: World, forced: int, seed_B: Tensor, expert: str | None = None) -> None:
        self._world, self._forced, self._seed_B, self._expert = world, forced, seed_B, expert
        self._progress_B = torch.zeros_like(seed_B)

    def __call__(self, choice: Choice) -> Tensor:
        """Also leaves the step's `target_B`, `action_B` and `distance_B` to the goal here, for the loss."""
        world, rows = self._world, choice.rows
        taught_B, self._progress_B[rows] = follow_reference(world, rows, choice.option_BA, self._progress_B[rows])
        self.target_B, self.action_B, self.distance_B = taught_B, taught_B, world.distance_to_goal()[rows]
        if self._forced < len(self._seed_B):
            sampled_B = sample_actions(choice.logits_BA, self._seed_B[rows], choice.step)
            advised_B = torch.full_like(rows, NO_TARGET)
            if self._expert:
                advised_B = recover(world, rows, choice.option_BA, self._expert)
                sampled_B = sampled_B.masked_fill(advised_B == STOP, STOP)
            self.target_B = torch.where(rows < self._forced, taught_B, advised_B)
            self.action_B = torch.where(rows < self._forced, taught_B, sampled_B)
        return self.action_B


class Played(NamedTuple):
    """Each episode's sums over its steps."""

    imitation_B: Tensor
    auxiliary_B: Tensor
    decisions: int


def _play(
    model: Model,
    world: World,
    episodes: Sequence[Episode],
    seed_B: Tensor,
    driver: TrainingDriver,
    after_step: Callable[[Choice], None] = lambda choice: None,
) -> Played:
    imitation_B = auxiliary_B = torch.zeros(len(episodes), device=seed_B.device)
    decisions = 0
    for choice in rollout(model, world, episodes, seed_B, driver):
        with stopwatch.section("policy"):
            after_step(choice)
            step_B = F.cross_entropy(choice.logits_BA, driver.target_B, ignore_index=NO_TARGET, reduction="none")
            imitation_B = imitation_B.index_add(0, choice.rows, step_B)
            if AUXILIARY_LOSS in choice.extras:
                auxiliary_B = auxiliary_B.index_add(0, choice.rows, choice.extras[AUXILIARY_LOSS])
        decisions += len(choice.rows)
    return Played(imitation_B, auxiliary_B, decisions)


def imitation_loss(model: Model, world: World, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """Teacher-forced cross-entropy per episode, with no weight and no other term."""
    played = _play(model, world, episodes, seed_B, TrainingDriver(world, len(episodes), seed_B))
    return Loss(played.imitation_B.mean(), {}, played.decisions)


def _weighted(config: TrainConfig, forced: int, played: Played, sampled_loss: Tensor) -> Loss:
    teacher_loss = played.imitation_B[:forced].sum() / config.batch_size
    taught_auxiliary, sampled_auxiliary = (
        part.sum() / config.batch_size for part in played.auxiliary_B.tensor_split([forced])
    )
    total = config.teacher_weight * (teacher_loss + taught_auxiliary) + config.sample_weight * (
        sampled_loss + sampled_auxiliary
    )
    parts = {"teacher_loss": teacher_loss, "sample_loss": sampled_loss, "auxiliary_loss": played.auxiliary_B.mean()}
    return Loss(total, {name: value.detach() for name, value in parts.items()}, played.decisions)


def dagger_loss(model: Model, world: World, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """A teacher-forced batch, and a sampled one that the expert corrects, rolled out together."""
    config = model.config.train
    forced = config.batch_size if config.teacher_weight else 0
    played = _play(model, world, episodes, seed_B, TrainingDriver(world, forced, seed_B, config.expert))
    return _weighted(config, forced, played, played.imitation_B[forced:].sum() / config.batch_size)


def actor_critic_loss(model: Model, world: World, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """A teacher-forced batch, and a sampled one that is rewarded for nearing the goal and stopping there."""
    config = model.config.train
    forced = config.batch_size if config.teacher_weight else 0
    driver, columns = TrainingDriver(world, forced, seed_B), []

    def record(choice: Choice) -> None:
        if choice.step == model.config.policy.max_steps - 1:
            driver.target_B = torch.full_like(driver.target_B, NO_TARGET)
        if VALUE not in choice.extras:
            raise UserError(f"policy={model.config.policy.name} has no critic. Use train.objective=dagger.")
        before_B, after_B = driver.distance_B, world.distance_to_goal()[choice.rows]
        reward_B = torch.where(
            driver.action_B == STOP,
            torch.where(after_B < SUCCESS_RADIUS_M, _STOP_REWARD, -_STOP_REWARD),
            (before_B - after_B).sign(),
        )
        log_probability_BA = choice.logits_BA.log_softmax(1)
        step = [
            pick(log_probability_BA, driver.action_B),
            entropy(choice.logits_BA),
            choice.extras[VALUE],
            reward_B.float(),
        ]
        live_B5 = torch.stack([*step, torch.ones_like(step[0])], 1)
        columns.append(live_B5.new_zeros(len(episodes), 5).index_copy(0, choice.rows, live_B5)[forced:])

    played = _play(model, world, episodes, seed_B, driver, record)
    # The last permitted step cannot move. It only gives the value from which unfinished episodes bootstrap.
    out_of_steps = len(columns) == model.config.policy.max_steps > 1
    future_B = columns.pop()[:, 2].detach() if out_of_steps else torch.zeros_like(columns[0][:, 2])
    log_probability_BT, entropy_BT, value_BT, reward_BT, live_BT = torch.stack(columns, 1).unbind(2)
    returns = [future_B := reward_B.detach() + config.discount * future_B for reward_B in reward_BT.unbind(1)[::-1]]
    advantage_BT = torch.stack(returns[::-1], 1) - value_BT
    step_BT = (
        -log_probability_BT * advantage_BT.detach() + advantage_BT.square() / 2 - config.entropy_weight * entropy_BT
    )
    return _weighted(config, forced, played, step_BT.sum() / live_BT.detach().sum().clamp_min(1))


OBJECTIVES: dict[str, Objective] = {"dagger": dagger_loss, "actor_critic": actor_critic_loss}
