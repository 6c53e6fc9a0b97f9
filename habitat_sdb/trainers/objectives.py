"""What a training iteration minimises: plain functions of a trajectory. Shapes: B episodes, D decisions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.plugins import LOSS_TERMS
from habitat_sdb.common.tensors import full_precision
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.training import TrainConfig
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.expert import NO_TARGET
from habitat_sdb.policies.base import AUXILIARY_LOSS, OBJECT_LOGITS, VALUE
from habitat_sdb.policies.model import Model
from habitat_sdb.trainers.actor_critic import advantage_loss
from habitat_sdb.trainers.feedback import Feedback, Sample, teacher
from habitat_sdb.trainers.hypothesis_log import hypothesis_sums
from habitat_sdb.trainers.replay import Decisions, decide


class Loss(NamedTuple):
    """An iteration's loss, its parts, and the number of decisions that it covers."""

    total: Tensor
    parts: dict[str, Tensor]  # unweighted, for the log
    decisions: int


# The seeds, one for each episode, are on the CPU.
Objective = Callable[[Model, BatchedEnv, Sequence[Episode], Tensor], Loss]


def backpropagated(loss: Loss) -> Loss:
    """Adds the loss's gradients to the weights', unless that has been done. Returns it without its graph."""
    if loss.total.requires_grad:
        with stopwatch.section("policy"), full_precision(loss.total):
            loss.total.backward()
    return loss._replace(total=loss.total.detach())


def episodes_per_iteration(config: TrainConfig) -> int:
    """Returns how many episodes an iteration takes: a batch for teacher forcing, and one for sampling."""
    rollouts = [weight for weight in (config.teacher_weight, config.sample_weight) if weight]
    return config.batch_size * len(rollouts)


def object_loss(logits_BO: Tensor, object_B: Tensor) -> Tensor:
    """Returns the object grounding loss, which is 0 where the target is not among the objects that the policy saw."""
    target_B = object_B.masked_fill((object_B < 0) | (object_B >= logits_BO.size(1)), NO_TARGET)
    return F.cross_entropy(logits_BO, target_B, ignore_index=NO_TARGET, reduction="none")


def cross_entropy(decisions: Decisions) -> Tensor:
    """Returns each decision's loss on its action and on its object."""
    output = decisions.output
    labels = decisions.labels
    loss_D = F.cross_entropy(output.logits_BA, labels.target_D, ignore_index=NO_TARGET, reduction="none")
    if OBJECT_LOGITS in output.extras:
        loss_D = loss_D + object_loss(output.extras[OBJECT_LOGITS], labels.target_object_D)
    return loss_D


def auxiliary_loss(config: TrainConfig, decisions: Decisions) -> Tensor:
    """Returns each decision's sum of the policy's own loss and the user's terms."""
    output = decisions.output
    loss_D = output.extras.get(AUXILIARY_LOSS, output.logits_BA.new_zeros(len(output.logits_BA)))
    if not config.loss_terms:
        return loss_D
    for rows, output in decisions.by_step():
        arguments = output.logits_BA, decisions.labels.target_D[rows], output.extras
        for name, weight in config.loss_terms.items():
            loss_D = loss_D.index_add(0, rows, LOSS_TERMS.call(name, (len(rows),), *arguments).float(), alpha=weight)
    return loss_D


def imitation_loss(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """Returns the teacher-forced cross-entropy per episode, with no weight and no other term."""
    decisions = decide(model, env, episodes, seed_B, teacher)
    return Loss(_sum(cross_entropy(decisions), decisions.steps.live_D) / len(episodes), {}, decisions.total)


def dagger_loss(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """Returns the DAgger loss of a teacher-forced batch and a sampled one that the expert labels, run together."""
    config = model.config.train
    forced, feedback = _feedback(config, len(episodes), config.expert)
    decisions = decide(model, env, episodes, seed_B, feedback)
    with stopwatch.section("policy"):
        forced_D, sampled_D = _split(decisions, forced, decisions.steps.live_D)
        loss_D = cross_entropy(decisions)
        teacher_loss = _sum(loss_D, forced_D) / config.batch_size
        sample_loss = _sum(loss_D, sampled_D) / config.batch_size
        return _weighted(config, decisions, teacher_loss, sample_loss, forced_D, sampled_D)


def actor_critic_loss(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """Returns the imitation loss of a teacher-forced batch plus the A2C loss of a sampled one."""
    config = model.config.train
    forced, feedback = _feedback(config, len(episodes))
    decisions = decide(model, env, episodes, seed_B, feedback)
    if VALUE not in decisions.output.extras:
        raise UserError(f"policy={model.config.policy.name} has no critic. Use train.objective=dagger.")
    with stopwatch.section("policy"):
        # The last permitted step cannot move. It only gives the value that unfinished episodes bootstrap from.
        moves_D = decisions.steps.live_D & (decisions.steps.step_D < model.config.policy.max_steps - 1)
        forced_D, sampled_D = _split(decisions, forced, moves_D)
        teacher_loss = _sum(cross_entropy(decisions), forced_D) / config.batch_size
        sample_loss = advantage_loss(config, decisions, moves_D, sampled_D)
        return _weighted(config, decisions, teacher_loss, sample_loss, forced_D, sampled_D)


def _feedback(config: TrainConfig, episodes: int, expert: str | None = None) -> tuple[int, Feedback]:
    """Returns how many of this rank's episodes are teacher-forced, and the feedback that makes them so."""
    if not config.sample_weight:
        return episodes, teacher
    forced = episodes // 2 if config.teacher_weight else 0
    return forced, Sample(forced, expert)


def _split(decisions: Decisions, forced: int, counted_D: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the masks of the counted decisions that were teacher-forced, and of those that were sampled."""
    forced_D = decisions.steps.episode_D < forced
    return counted_D & forced_D, counted_D & ~forced_D


def _sum(loss_D: Tensor, counted_D: Tensor) -> Tensor:
    return torch.where(counted_D, loss_D, 0).sum()


def _weighted(
    config: TrainConfig,
    decisions: Decisions,
    teacher_loss: Tensor,
    sample_loss: Tensor,
    forced_D: Tensor,
    sampled_D: Tensor,
) -> Loss:
    """Adds the auxiliary losses to each batch's loss, and sums the two by their weights."""
    auxiliary_D = auxiliary_loss(config, decisions)
    forced_auxiliary = _sum(auxiliary_D, forced_D)
    sampled_auxiliary = _sum(auxiliary_D, sampled_D)
    forced_total = teacher_loss + forced_auxiliary / config.batch_size
    sampled_total = sample_loss + sampled_auxiliary / config.batch_size
    parts = {
        "teacher_loss": teacher_loss.detach(),
        "sample_loss": sample_loss.detach(),
        "auxiliary_loss": (forced_auxiliary + sampled_auxiliary).detach() / episodes_per_iteration(config),
        **hypothesis_sums(decisions, forced_D | sampled_D),
    }
    return Loss(config.teacher_weight * forced_total + config.sample_weight * sampled_total, parts, decisions.total)


OBJECTIVES: dict[str, Objective] = {"dagger": dagger_loss, "actor_critic": actor_critic_loss}
