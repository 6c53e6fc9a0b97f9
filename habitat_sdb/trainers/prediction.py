"""Running a model over episodes without learning, and reading off where it went. Shapes: D decisions."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.randomness import seeds_from_texts
from habitat_sdb.common.shapes import is_static
from habitat_sdb.common.tensors import to_host
from habitat_sdb.data.episodes import Episode, PredictedObject
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.envs.observation import NO_VIEWPOINT
from habitat_sdb.policies.base import HYPOTHESIS_EXTRAS
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.decisions import Decision, decisions_of
from habitat_sdb.trainers.feedback import Feedback, argmax
from habitat_sdb.trainers.rollout import RolloutOptions, rollout, shapes_for
from habitat_sdb.trainers.trajectory import Rollout

# With static shapes, this many batches follow one another through the same rows.
_BATCHES_PER_ROLLOUT = 32
_USUAL_SHARE = 0.75


class PredictedEpisodes(NamedTuple):
    """What a model did in some episodes, by instruction id."""

    trajectories: dict[str, Sequence[int]]
    predicted_objects: dict[str, PredictedObject]
    traces: Mapping[str, list[Decision]]
    own_measures: dict[str, Scores]  # the values of a user's own Habitat measures


class _Group(NamedTuple):
    """The episodes of one rollout."""

    episodes: list[Episode]
    options: RolloutOptions
    rare: bool = False  # whether its shapes are too rare to compile


class Traces(Mapping[str, list[Decision]]):
    """One rollout's decisions by episode. They stay arrays until someone reads one."""

    def __init__(self, episodes: Sequence[Episode], recorded: Rollout, device: torch.device) -> None:
        trajectory = recorded.trajectory
        assert trajectory.output and trajectory.offer
        extras = {name: value for name, value in trajectory.output.extras.items() if name in HYPOTHESIS_EXTRAS}
        columns = {
            "live": trajectory.live_D,
            "episode": trajectory.episode_D,
            "route": trajectory.route_DW,
            "object": trajectory.object_D,
            "action_viewpoint": trajectory.offer.action_viewpoint_BA,
            "probability": trajectory.output.logits_BA.softmax(1),
            **extras,
        }
        arrays = {name: values.numpy() for name, values in to_host(columns, device).items()}
        live = np.flatnonzero(arrays["live"])
        rows = live[arrays["episode"][live].argsort(kind="stable")]
        self._columns = {name: values[rows] for name, values in arrays.items()}
        if np.isnan(self._columns["probability"]).any():
            raise UserError(
                "The policy's outputs are not finite, so its training has diverged. Train with a lower rate."
            )
        self._thoughts = [recorded.thoughts[row] for row in rows] if recorded.thoughts else []
        self._bounds = np.searchsorted(self._columns["episode"], np.arange(len(episodes) + 1))
        self._index = {episode.instr_id: index for index, episode in enumerate(episodes)}

    def hops(self) -> list[list[int]]:
        """Returns the viewpoints that each episode walked through after its start."""
        route_DW = self._columns["route"]
        walked_DW = route_DW != NO_VIEWPOINT
        bounds = np.concatenate([[0], walked_DW.sum(1).cumsum()])[self._bounds].tolist()
        viewpoints = route_DW[walked_DW].tolist()
        return [viewpoints[start:end] for start, end in pairwise(bounds)]

    def named_objects(self) -> list[int]:
        """Returns the index of the object that each episode named at its end."""
        return self._columns["object"][self._bounds[1:] - 1].tolist()

    def __getitem__(self, instr_id: str) -> list[Decision]:
        index = self._index[instr_id]
        return self._decisions[self._bounds[index] : self._bounds[index + 1]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    @cached_property
    def _decisions(self) -> list[Decision]:
        columns = {name: torch.from_numpy(values) for name, values in self._columns.items()}
        return decisions_of(
            columns["probability"], columns["action_viewpoint"], columns, columns["route"], self._thoughts
        )


@torch.no_grad()
def predict(
    model: Model, env: BatchedEnv, episodes: Sequence[Episode], feedback: Feedback = argmax, think: bool = False
) -> PredictedEpisodes:
    """Rolls a model out on every episode.

    Ranks share out the very batches that one would run, so their number cannot show in the result.
    """
    model.policy.eval()
    options = RolloutOptions(feedback, model.config.policy.max_steps, think=think)
    with shapes_for(model, env):
        batches = _batches(model, episodes)
        groups = _static_groups(model, batches, options) if is_static() else _own_batches(batches, options)
    parts = []
    total = sum(len(group.episodes) for group in groups)
    with tqdm(total=total, desc="Evaluating", unit="episode", leave=False, disable=distributed.quiet()) as bar:
        for group, coming in pairwise([*groups, _Group([], options)]):
            if preemption.requested():
                break
            env.prefetch([*group.episodes, *coming.episodes])
            with model.compiler.paused(group.rare):
                parts.append(_predict_group(model, env, group.episodes, group.options))
            bar.update(len(group.episodes))
    if distributed.any_rank(preemption.requested()):
        raise preemption.Preempted
    parts = [part for own in distributed.all_gather_object(parts) for part in own]
    owner = {instr_id: part.traces for part in parts for instr_id in part.traces}
    return PredictedEpisodes(
        trajectories={instr_id: trajectory for part in parts for instr_id, trajectory in part.trajectories.items()},
        predicted_objects={
            instr_id: predicted_object
            for part in parts
            for instr_id, predicted_object in part.predicted_objects.items()
        },
        traces=_AllTraces(owner),
        own_measures={instr_id: measures for part in parts for instr_id, measures in part.own_measures.items()},
    )


class _AllTraces(Mapping[str, list[Decision]]):
    def __init__(self, owner: dict[str, Mapping[str, list[Decision]]]) -> None:
        self._owner = owner

    def __getitem__(self, instr_id: str) -> list[Decision]:
        return self._owner[instr_id][instr_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._owner)

    def __len__(self) -> int:
        return len(self._owner)


def _predict_group(
    model: Model, env: BatchedEnv, episodes: Sequence[Episode], options: RolloutOptions
) -> PredictedEpisodes:
    model.enter(episodes[0].scan)
    seed_B = seeds_from_texts([episode.instruction for episode in episodes], model.config.seed)
    with shapes_for(model, env), model.autocast(env.graphs.device):
        traces = Traces(episodes, rollout(model, env, episodes, seed_B, options), env.graphs.device)
    own_measures = dict(zip((episode.instr_id for episode in episodes), env.own_measures(), strict=False))
    predicted = PredictedEpisodes({}, {}, traces, own_measures)
    for episode, hops, named_object in zip(episodes, traces.hops(), traces.named_objects(), strict=True):
        trajectory = [episode.path[0], *hops]
        predicted.trajectories[episode.instr_id] = trajectory
        predicted_object = env.predicted_object(env.graphs.first_node[episode.scan] + trajectory[-1], named_object)
        if predicted_object:
            predicted.predicted_objects[episode.instr_id] = predicted_object
    return predicted


def _owner(model: Model, episode: Episode) -> str:
    """Returns the house whose own model serves this episode, if any."""
    return (model.personal and model.personal.owner(episode.scan)) or ""


def _batches(model: Model, episodes: Sequence[Episode]) -> list[list[Episode]]:
    """Batches episodes by house, to keep few scenes in memory, and then by length, to waste little on padding."""
    size = model.config.eval.batch_size
    ordered = sorted(episodes, key=lambda episode: (episode.scan, len(episode.instruction)))
    served_alike = [list(group) for _, group in groupby(ordered, lambda episode: _owner(model, episode))]
    return [group[start : start + size] for group in served_alike for start in range(0, len(group), size)]


def _own_batches(batches: list[list[Episode]], options: RolloutOptions) -> list[_Group]:
    return [_Group(batch, options) for batch in distributed.shard(batches)]


def _static_groups(model: Model, batches: list[list[Episode]], options: RolloutOptions) -> list[_Group]:
    """Joins batches that have the same weights and text width. Only the width that most of them fit is compiled."""
    size = max(map(len, batches))
    widths = [model.tokenizer.width([episode.instruction for episode in batch]) for batch in batches]
    usual = sorted(widths)[int(_USUAL_SHARE * len(widths))]
    groups: list[_Group] = []
    growing: dict[tuple[str, int], list[Episode]] = {}
    for batch, width in distributed.shard(list(zip(batches, widths, strict=True))):
        width = max(width, usual)
        kind = _owner(model, batch[0]), width
        if kind not in growing:
            growing[kind] = []
            groups.append(_Group(growing[kind], options._replace(batch_size=size, text_width=width), width > usual))
        growing[kind] += batch
        if len(batch) < size or len(growing[kind]) == _BATCHES_PER_ROLLOUT * size:
            del growing[kind]
    return groups
