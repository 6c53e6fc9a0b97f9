"""The one loop that teacher forcing, sampling and evaluation all run. Shapes: B episodes, A actions, W hops.

A step is two pure functions: the network's `forward`, then `move`. Where shapes follow the data, episodes leave the
batch as they end. With static shapes they stay, marked as not live, and the host looks at them only every few steps.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.shapes import is_static, static_shapes
from habitat_sdb.common.tensors import map_tensors, select_rows, to_host, zip_tensors
from habitat_sdb.common.threads import follow_free_cores
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.envs.state import EnvState, distance_to_goal, target_object, walk, with_alignment
from habitat_sdb.policies.base import CONTEXT, Evidence, HeadOutput, Instruction, Offer, Policy, Walker
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime import navigator
from habitat_sdb.policies.runtime.navigator import AgentState, Tokens
from habitat_sdb.trainers.feedback import ActionChoice, Feedback, Sample
from habitat_sdb.trainers.trajectory import STEP_BUCKETS, Labels, Rollout, StepRecords, join

_STEPS_PER_REFILL = 2


class RolloutState(NamedTuple):
    """The state of the episodes that are in the batch, and of their agents."""

    env_state: EnvState
    agent: AgentState
    live_B: Tensor
    instruction: Instruction | None  # None if the network does not run


class RolloutOptions(NamedTuple):
    """How a rollout picks its actions, and what it records."""

    feedback: Feedback
    max_steps: int
    walker: Walker | None = None  # offers the actions in the policy's place, so that no network runs
    labels: bool = False  # whether to record what the losses need
    inputs: bool = False  # whether to record what a replay needs, in place of the network's outputs
    think: bool = False
    batch_size: int | None = None  # with static shapes, further episodes wait for a free row of the batch
    text_width: int | None = None  # by default, what the episodes need


def enable_compiling(model: Model, env: BatchedEnv, repays: bool) -> None:
    """Applies the `compile` setting, for work that `repays` compiling or does not."""
    able = isinstance(model.policy, Policy) and model.policy.replayable and env.is_batched
    if able:
        model.compiler.enable(model.config.compile, env.graphs.device, repays)
    elif model.config.compile:
        raise UserError("compile=true needs a replayable policy, a frozen encoder and the batched runner. Drop it.")


def runs_statically(model: Model, env: BatchedEnv) -> bool:
    """Returns whether this model's rollouts have static shapes, as on a GPU or when compiled."""
    able = not isinstance(model.policy, Policy) or model.policy.keeps_static_shapes()
    return able and env.is_batched and (env.graphs.device.type == "cuda" or model.compiler.enabled)


def shapes_for(model: Model, env: BatchedEnv) -> AbstractContextManager:
    """Returns the context in which to roll this model out, and to work on what it recorded."""
    return static_shapes(model.compiler.headroom if runs_statically(model, env) else 0)


def offer(walker: Walker, state: AgentState, observation: Observation) -> tuple[Offer, None, AgentState]:
    """Stands in for `navigator.forward` when the teacher alone decides."""
    offered, history = walker.offer_actions(observation, state.history)
    return offered, None, state._replace(history=history)


def move(
    walker: Walker,
    graphs: NavGraphs,
    feedback: Feedback,
    max_steps: int,
    labelled: bool,
    state: RolloutState,
    evidence: Evidence | Offer,
    output: HeadOutput | None,
    execute: Callable[..., tuple[Tensor, ...]] | None = None,
) -> tuple[RolloutState, StepRecords]:
    """Picks each episode's action and walks its route. `execute` lets Habitat's environments walk it first."""
    env_state = state.env_state
    agent = state.agent
    live_B = state.live_B
    logits_BA = (
        output.logits_BA.detach() if output else torch.zeros_like(evidence.action_viewpoint_BA, dtype=torch.float)
    )
    chosen: ActionChoice = feedback(graphs, env_state, agent.step_B, evidence.action_viewpoint_BA, logits_BA)
    if output is None:
        # A map policy ends where stopping looked likeliest, so the teacher's choice counts as certain.
        action_A = torch.arange(logits_BA.size(1), device=logits_BA.device)
        output = HeadOutput(logits_BA.masked_fill(action_A != chosen.action_B[:, None], -torch.inf), {})
    viewpoint_B = graphs.viewpoint_N[env_state.node_B]
    moved, route_BW, ends_B, object_B = navigator.act(
        walker, agent, viewpoint_B, evidence, output, chosen.action_B, max_steps
    )
    route_BW = route_BW.masked_fill(~live_B[:, None], NO_VIEWPOINT)
    if execute:
        route_BW, ends_B, object_B = execute(env_state, route_BW, ends_B, object_B)
    after = walk(graphs, env_state._replace(progress_B=chosen.progress_B), route_BW)
    labels = None
    if labelled:
        labels = Labels(
            chosen.target_B,
            target_object(env_state),
            distance_to_goal(graphs, env_state),
            distance_to_goal(graphs, after),
        )
    record = StepRecords(env_state.episode_B, agent.step_B, live_B, chosen.action_B, route_BW, object_B, labels)
    moved = moved._replace(step_B=torch.where(live_B, moved.step_B, agent.step_B))
    return RolloutState(after, moved, live_B & ~ends_B, None), record


def rollout(
    model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor, options: RolloutOptions
) -> Rollout:
    """Runs the episodes to their ends, within `shapes_for`. `seed_B` is on the CPU."""
    if not is_static():
        return _Runner(model, env, episodes, seed_B, options).run_shrinking()
    while True:
        with static_shapes(model.compiler.headroom):
            done = _Runner(model, env, episodes, seed_B, options).run_static()
        if done:
            return done
        model.compiler.headroom *= 2


class _Runner:
    """One rollout in progress."""

    def __init__(
        self, model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor, options: RolloutOptions
    ):
        self._model = model
        self._env = env
        self._episodes = episodes
        self._options = options
        self._walker = options.walker or navigator.navigating_policy(model)
        self._records: list[StepRecords] = []
        self._thoughts: list[str] = []
        with stopwatch.section("world"):
            self._env_state = env.reset(episodes, seed_B, model.policy.training)
            if isinstance(options.feedback, Sample) and options.feedback.expert == "ndtw":
                self._env_state = with_alignment(env.graphs, self._env_state)
            if is_static():
                env.graphs.pin_for_compiling(with_hops=self._env_state.alignment_BR is not None)

    def run_shrinking(self) -> Rollout:
        """Runs the episodes with shapes that follow the data. Each leaves the batch when it ends."""
        state = self._begin(self._env_state, self._episodes)
        while len(state.live_B):
            follow_free_cores(self._env.graphs.device)
            state = self._step(state)
            if state.env_state.strayed_B.any():
                raise ValueError("A route must move between neighbouring viewpoints.")
            rows = state.live_B.nonzero()[:, 0]
            if len(rows) < len(state.live_B):
                with stopwatch.section("policy"):
                    state = select_rows(state, rows)
        trajectory = join(self._records)
        outputs = [record.output for record in self._records if record.output]
        decisions = len(trajectory.step_D)
        return Rollout(trajectory, len(self._episodes), decisions, len(self._records), self._thoughts, outputs)

    def run_static(self) -> Rollout | None:
        """Runs the episodes with static shapes. It returns None if a history outgrew its room."""
        total = len(self._episodes)
        size = self._options.batch_size or total
        state = self._batch_from(0, size)
        waiting = state
        started = min(size, total)
        decisions = 0
        for steps in self._sync_points():
            follow_free_cores(self._env.graphs.device)
            while len(self._records) < steps:
                state = self._step(state)
            status = state.live_B, state.agent.step_B, self._walker.overflowed(state.agent.history)
            live_B, step_B, overflowed_B = to_host(status, self._env.graphs.device)
            if overflowed_B is not None and overflowed_B.any():
                return None
            free = np.flatnonzero(~live_B.numpy())
            if started == total and len(free) == size:
                decisions += int(step_B.numpy().sum())
                break
            # Waiting episodes take the free rows. They are encoded a whole batch at a time.
            while len(free) and started < total:
                if started % size == 0:
                    waiting = self._batch_from(started, size)
                filled = free[: min(size - started % size, total - started)]
                state = self._refill(state, filled, waiting, started % size)
                decisions += int(step_B.numpy()[filled].sum())
                started += len(filled)
                free = free[len(filled) :]
        return Rollout(join(self._records), total, decisions, len(self._records))

    def _sync_points(self) -> Iterator[int]:
        """Yields the numbers of steps after which the host looks at the batch."""
        if self._options.batch_size:
            yield from count(_STEPS_PER_REFILL, _STEPS_PER_REFILL)
        yield from (steps for steps in STEP_BUCKETS if steps < self._options.max_steps)
        yield self._options.max_steps

    def _batch_from(self, first: int, size: int) -> RolloutState:
        """Begins `size` episodes from `first` on. A short batch is padded with copies that are not live."""
        if size == len(self._episodes):
            return self._begin(self._env_state, self._episodes)
        index_B = np.arange(first, first + size)
        rows = index_B.clip(max=len(self._episodes) - 1)
        device = self._env.graphs.device
        state = self._begin(select_rows(self._env_state, upload(rows, device)), [self._episodes[row] for row in rows])
        return state._replace(live_B=upload(index_B == rows, device))

    def _refill(self, state: RolloutState, rows: np.ndarray, waiting: RolloutState, first: int) -> RolloutState:
        """Puts the waiting episodes from `first` on in the rows of those that have ended."""
        with stopwatch.section("policy"):
            index = upload(rows, self._env.graphs.device)
            fresh = map_tensors(lambda values: values[first : first + len(rows)], waiting)
            return zip_tensors(lambda old, new: old.index_copy(0, index, new), state, fresh)

    def _begin(self, env_state: EnvState, episodes: Sequence[Episode]) -> RolloutState:
        live_B = torch.ones_like(env_state.strayed_B)
        if self._options.walker:
            agent = navigator.first_state(self._walker.empty_history(env_state.seed_B), (), env_state.seed_B)
            return RolloutState(env_state, agent, live_B, None)
        with stopwatch.section("policy"):
            policy = navigator.navigating_policy(self._model)
            texts = [episode.instruction for episode in episodes]
            tokens = self._model.tokenizer(texts, live_B.device, self._options.text_width)
            text = navigator.before_compiling(policy, Tokens(*tokens))
            object_steps = self._options.max_steps if self._env.assets.objects else 0
            instruction, agent = self._model.compiler(navigator.begin, policy, text, env_state.seed_B, object_steps)
        return RolloutState(env_state, agent, live_B, instruction)

    def _step(self, state: RolloutState) -> RolloutState:
        env = self._env
        options = self._options
        instruction = state.instruction
        evidence: Evidence | Offer
        output: HeadOutput | None
        with stopwatch.section("world"):
            observation = env.observe(state.env_state, state.live_B if is_static() else None)
        with stopwatch.section("policy"):
            if instruction is None:
                without_pictures = observation._replace(features_BVD=observation.features_BVD[:, :0], sensors={})
                evidence, output, agent = self._model.compiler(offer, self._walker, state.agent, without_pictures)
            else:
                policy = navigator.navigating_policy(self._model)
                evidence, output, agent = self._model.compiler(
                    navigator.forward, policy, instruction, state.agent, observation
                )
                if options.think:
                    self._thoughts += navigator.thoughts(policy, instruction, evidence, output)
        with stopwatch.section("world"):
            step = move if env.is_batched else partial(move, execute=env.execute)
            # Moving reads neither the instruction nor the memory, so one graph serves every text width.
            moving = state._replace(agent=agent._replace(memory=()), instruction=None)
            state, record = self._model.compiler(
                step,
                self._walker,
                env.graphs,
                options.feedback,
                options.max_steps,
                options.labels,
                moving,
                evidence,
                output,
            )
        if options.inputs:
            record = record._replace(
                offer=Offer(evidence.action_viewpoint_BA, evidence.layout), observation=observation
            )
        else:
            record = record._replace(
                offer=Offer(evidence.action_viewpoint_BA), output=output and _without_context(output)
            )
        self._records.append(record)
        return state._replace(agent=state.agent._replace(memory=agent.memory), instruction=instruction)


def _without_context(output: HeadOutput) -> HeadOutput:
    return output._replace(extras={name: value for name, value in output.extras.items() if name != CONTEXT})
