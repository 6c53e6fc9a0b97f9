"""A rollout's decisions with gradients: from one pass over its trajectory, or kept step by step. D: decisions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from habitat_sdb.common.shapes import is_static
from habitat_sdb.common.tensors import select_rows, to_host
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.policies.base import HeadOutput, Policy
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime import navigator
from habitat_sdb.policies.runtime.navigator import Tokens
from habitat_sdb.policies.steps import Steps
from habitat_sdb.trainers.feedback import Feedback, teacher
from habitat_sdb.trainers.rollout import RolloutOptions, rollout, shapes_for
from habitat_sdb.trainers.trajectory import Labels, in_order, packed


class Decisions(NamedTuple):
    """The policy's outputs at every decision of a rollout, with the actions taken and the labels for the losses."""

    output: HeadOutput
    action_D: Tensor
    labels: Labels
    steps: Steps
    total: int  # the number of live ones
    step_outputs: Sequence[HeadOutput] = ()

    def by_step(self) -> Iterator[tuple[Tensor, HeadOutput]]:
        """Yields the rows of each step's live decisions, and the policy's output for them."""
        device = self.action_D.device
        step_D, live_D = to_host((self.steps.step_D, self.steps.live_D), device)
        for step in range(int(step_D.max()) + 1):
            rows = upload((live_D & (step_D == step)).nonzero()[:, 0], device)
            yield rows, self.step_outputs[step] if self.step_outputs else select_rows(self.output, rows)


def learns_in_one_pass(policy: Policy, feedback: Feedback) -> bool:
    """Returns whether to act without gradients, and then replay the whole trajectory with them."""
    if not (policy.replayable and policy.training):
        return False
    # Without static shapes, acting and then replaying would run the network twice for no gain.
    return is_static() or (feedback is teacher and not policy.recurrent)


def decide(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor, feedback: Feedback) -> Decisions:
    """Rolls the episodes out under this feedback, and returns their decisions with gradients."""
    policy = navigator.navigating_policy(model)
    options = RolloutOptions(feedback, model.config.policy.max_steps, labels=True)
    with shapes_for(model, env):
        if not learns_in_one_pass(policy, feedback):
            recorded = rollout(model, env, episodes, seed_B, options)
            trajectory, steps = in_order(recorded)
            assert trajectory.output and trajectory.labels
            return Decisions(
                trajectory.output,
                trajectory.action_D,
                trajectory.labels,
                steps,
                recorded.decisions,
                recorded.step_outputs,
            )
        options = options._replace(inputs=True, walker=policy if feedback is teacher else None)
        with torch.no_grad():
            recorded = rollout(model, env, episodes, seed_B, options)
    with shapes_for(model, env), stopwatch.section("policy"):
        trajectory, steps = in_order(recorded) if policy.recurrent else packed(recorded, options.max_steps)
        device = env.graphs.device
        tokens = Tokens(*model.tokenizer([episode.instruction for episode in episodes], device))
        text = navigator.before_compiling(policy, tokens)
        output = model.compiler(
            navigator.replay, policy, text, upload(seed_B, device), trajectory.observation, trajectory.offer, steps
        )
    assert trajectory.labels
    return Decisions(output, trajectory.action_D, trajectory.labels, steps, recorded.decisions)
