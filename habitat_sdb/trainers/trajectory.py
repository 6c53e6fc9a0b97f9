"""What a rollout records. Shapes: D decisions, A actions, W hops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.shapes import bucket, is_static
from habitat_sdb.common.tensors import concatenate, select_rows
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import (
    AUXILIARY_LOSS,
    HYPOTHESIS_EXTRAS,
    HYPOTHESIS_LOGITS,
    OBJECT_LOGITS,
    VALUE,
    HeadOutput,
    Offer,
)
from habitat_sdb.policies.steps import Steps

# With static shapes, a batch has one of these numbers of steps for each episode. R2R's paths fit the first.
STEP_BUCKETS = (7, 11, 16, 24, 36, 54, 81, 128, 256, 512)
_EXTRAS = (VALUE, OBJECT_LOGITS, *HYPOTHESIS_EXTRAS)
_PADDING = {
    **dict.fromkeys(("action_viewpoint_BA", "route_DW", "candidate_viewpoint_BC"), NO_VIEWPOINT),
    **dict.fromkeys(("logits_BA", OBJECT_LOGITS, HYPOTHESIS_LOGITS), -torch.inf),
}


class Labels(NamedTuple):
    """What only the losses may know of each decision."""

    target_D: Tensor  # the teacher's or the expert's action
    target_object_D: Tensor
    distance_before_D: Tensor  # metres to the goal
    distance_after_D: Tensor


class StepRecords(NamedTuple):
    """A row for each decision, one step after another. With static shapes, rows that are not live are padding."""

    episode_D: Tensor
    step_D: Tensor
    live_D: Tensor
    action_D: Tensor
    route_DW: Tensor
    object_D: Tensor  # the object to name, if the episode ends here
    labels: Labels | None = None
    offer: Offer | None = None
    output: HeadOutput | None = None
    observation: Observation | None = None


class Rollout(NamedTuple):
    """A finished rollout: its trajectory, and how many episodes, decisions and steps that holds."""

    trajectory: StepRecords
    episodes: int
    decisions: int
    steps: int  # with static shapes, a bucket that holds the longest episode
    thoughts: Sequence[str] = ()  # for each decision
    step_outputs: Sequence[HeadOutput] = ()  # where shapes follow the data: each step's, with all of its extras


def join(records: Sequence[StepRecords]) -> StepRecords:
    """Joins the steps' records. It keeps only the extras that losses and traces read, as others may have any form."""
    outputs = [record.output for record in records if record.output]
    names = [name for name in _EXTRAS if outputs and all(name in output.extras for output in outputs)]
    has_auxiliary_loss = any(AUXILIARY_LOSS in output.extras for output in outputs)

    def reduced(output: HeadOutput) -> HeadOutput:
        extras = {name: output.extras[name] for name in names}
        if has_auxiliary_loss:
            extras[AUXILIARY_LOSS] = _auxiliary_loss(output)
        return output._replace(extras=extras)

    return concatenate(
        [record._replace(output=record.output and reduced(record.output)) for record in records], _PADDING
    )


def _auxiliary_loss(output: HeadOutput) -> Tensor:
    episodes = len(output.logits_BA)
    if AUXILIARY_LOSS not in output.extras:
        return output.logits_BA.new_zeros(episodes)
    loss_B = output.extras[AUXILIARY_LOSS]
    if loss_B.shape != (episodes,):
        raise UserError(f"A policy's {AUXILIARY_LOSS} must have shape ({episodes},), not {tuple(loss_B.shape)}.")
    return loss_B


def packed(rollout: Rollout, max_steps: int) -> tuple[StepRecords, Steps]:
    """Returns the trajectory with as little padding as a bucket allows, and where each of its decisions lies."""
    trajectory = rollout.trajectory
    if not is_static():
        return in_order(rollout)
    per_episode = bucket(-(-rollout.decisions // rollout.episodes), STEP_BUCKETS, rollout.steps)
    if per_episode < rollout.steps:
        live_first = trajectory.live_D.byte().argsort(descending=True, stable=True)
        trajectory = select_rows(trajectory, live_first[: per_episode * rollout.episodes])
    # The grid's height costs next to nothing, so one serves every batch.
    return in_order(rollout._replace(trajectory=trajectory, steps=max_steps))


def in_order(rollout: Rollout) -> tuple[StepRecords, Steps]:
    """Returns the whole trajectory and where each decision lies. With static shapes the rows are a full grid."""
    trajectory = rollout.trajectory
    step_D = trajectory.step_D.where(trajectory.live_D, 0)
    return trajectory, Steps(trajectory.episode_D, step_D, trajectory.live_D, rollout.steps, rollout.episodes)
