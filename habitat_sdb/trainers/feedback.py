"""How a rollout picks its actions, which DUET calls feedback. Shapes: B episodes, A actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from habitat_sdb.common.randomness import sample_actions
from habitat_sdb.envs.expert import NO_TARGET, STOP, expert_action, teacher_action
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.state import EnvState


class ActionChoice(NamedTuple):
    """The action that each episode takes, and the one that it should learn."""

    action_B: Tensor
    target_B: Tensor  # what imitation should teach; NO_TARGET where there is nothing
    progress_B: Tensor  # the teacher's next index in the reference path


# Called with the graphs, the episodes' state, each one's step, the viewpoint behind each action, and the logits.
Feedback = Callable[[NavGraphs, EnvState, Tensor, Tensor, Tensor], ActionChoice]


def argmax(
    graphs: NavGraphs, env_state: EnvState, step_B: Tensor, action_viewpoint_BA: Tensor, logits_BA: Tensor
) -> ActionChoice:
    """Takes the policy's likeliest action, as evaluation does."""
    return ActionChoice(logits_BA.argmax(1), torch.full_like(step_B, NO_TARGET), env_state.progress_B)


def teacher(
    graphs: NavGraphs, env_state: EnvState, step_B: Tensor, action_viewpoint_BA: Tensor, logits_BA: Tensor
) -> ActionChoice:
    """Takes the teacher's action along the reference path, which is teacher forcing."""
    action_B, progress_B = teacher_action(graphs, env_state, action_viewpoint_BA)
    return ActionChoice(action_B, action_B, progress_B)


@dataclass(frozen=True)
class Sample:
    """Lets the first `forced` episodes follow the teacher, and the rest sample the policy.

    With an `expert` this is DAgger: the sampled episodes have the expert's action as their target, and end on reaching
    the goal.
    """

    forced: int
    expert: str | None = None

    def __call__(
        self, graphs: NavGraphs, env_state: EnvState, step_B: Tensor, action_viewpoint_BA: Tensor, logits_BA: Tensor
    ) -> ActionChoice:
        teacher_B, progress_B = teacher_action(graphs, env_state, action_viewpoint_BA)
        sampled_B = sample_actions(logits_BA, env_state.seed_B, step_B)
        expert_B = torch.full_like(step_B, NO_TARGET)
        if self.expert:
            expert_B = expert_action(graphs, env_state, action_viewpoint_BA, self.expert)
            sampled_B = sampled_B.masked_fill(expert_B == STOP, STOP)
        forced_B = env_state.episode_B < self.forced
        return ActionChoice(
            torch.where(forced_B, teacher_B, sampled_B), torch.where(forced_B, teacher_B, expert_B), progress_B
        )
