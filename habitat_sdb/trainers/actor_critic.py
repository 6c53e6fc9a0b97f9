"""The advantage actor-critic (A2C) loss, as in EnvDrop. Shapes: D decisions, T steps, B episodes."""

import torch
from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.common.tensors import entropy, full_precision
from habitat_sdb.configs.training import TrainConfig
from habitat_sdb.envs.expert import STOP
from habitat_sdb.envs.metrics import SUCCESS_RADIUS_M
from habitat_sdb.policies.base import VALUE
from habitat_sdb.trainers.replay import Decisions

_STOP_REWARD = 2.0


def rewards(decisions: Decisions) -> Tensor:
    """Returns each decision's reward: 1 or -1 for a move toward or from the goal, 2 or -2 for a stop near or far."""
    labels = decisions.labels
    stop_reward_D = torch.where(labels.distance_after_D < SUCCESS_RADIUS_M, _STOP_REWARD, -_STOP_REWARD)
    move_reward_D = (labels.distance_before_D - labels.distance_after_D).sign().float()
    return torch.where(decisions.action_D == STOP, stop_reward_D, move_reward_D)


def advantage_loss(config: TrainConfig, decisions: Decisions, moves_D: Tensor, counted_D: Tensor) -> Tensor:
    """Returns the mean A2C loss of the counted decisions. One that cannot move has its value as its return."""
    steps = decisions.steps
    logits_DA = decisions.output.logits_BA
    value_D = decisions.output.extras[VALUE]
    reward_TB = steps.to_grid(torch.where(moves_D, rewards(decisions), value_D.detach()))
    step_T = torch.arange(steps.steps, device=value_D.device)
    discount_TT = (config.discount ** (step_T - step_T[:, None]).clamp_min(0)).triu()
    with full_precision(value_D):
        advantage_D = steps.from_grid(discount_TT @ reward_TB) - value_D
    log_probability_D = logits_DA.log_softmax(1).gather(1, decisions.action_D[:, None])[:, 0]
    actor_D = -log_probability_D.where(counted_D, 0) * advantage_D.detach() - config.entropy_weight * entropy(logits_DA)
    return distributed.mean((actor_D + advantage_D.square() / 2).where(counted_D, 0), counted_D.sum())
