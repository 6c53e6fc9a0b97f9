"""Walking given paths hop by hop, for the trainers in which no policy decides. Shapes: B episodes, D decisions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from habitat_sdb.common.shapes import bucket, is_static
from habitat_sdb.common.tensors import select_rows
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.expert import STOP
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import Evidence, Offer, Walker
from habitat_sdb.policies.duet.policy import Duet
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.steps import Steps
from habitat_sdb.trainers.feedback import teacher
from habitat_sdb.trainers.rollout import Options, rollout
from habitat_sdb.trainers.trajectory import STEP_BUCKETS, Rollout, packed


class MapBuilder(Walker):
    """Offers only the neighbours, as a path needs, and keeps DUET's own offer as its layout."""

    def __init__(self, duet: Duet) -> None:
        super().__init__()
        self.duet = duet

    def empty_history(self, seed_B: Tensor) -> Any:
        return self.duet.empty_history(seed_B)

    def offer_actions(self, observation: Observation, history: Any) -> tuple[Offer, Any]:
        own, map = self.duet.offer_actions(observation, history)
        return super().offer_actions(observation, ())[0]._replace(layout=own), map

    def overflowed(self, history: Any) -> Tensor:
        return self.duet.overflowed(history)


class Walks(NamedTuple):
    """All that DUET saw along some paths."""

    observation: Observation
    offer: Offer
    steps: Steps
    last_B: Tensor  # the row of each path's last decision


@torch.no_grad()
def follow_paths(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor, walker: Walker) -> Rollout:
    """Call it within `shapes_for`. A path may be longer than the policy's own limit."""
    steps = max(len(episode.path) for episode in episodes)
    if is_static():
        steps = bucket(steps, STEP_BUCKETS, max(steps, STEP_BUCKETS[-1]))
    return rollout(model, env, episodes, seed_B, Options(teacher, steps, walker, inputs=True))


def map_paths(
    model: Model,
    duet: Duet,
    env: BatchedEnv,
    episodes: Sequence[Episode],
    paths: Sequence[Sequence[int]],
    seed_B: Tensor,
) -> Walks:
    walked = [msgspec.structs.replace(episode, path=tuple(path)) for episode, path in zip(episodes, paths, strict=True)]
    recorded = follow_paths(model, env, walked, seed_B, MapBuilder(duet))
    trajectory, steps = packed(recorded, recorded.steps)
    assert trajectory.observation and trajectory.offer
    row_D = torch.arange(len(steps.live_D), device=steps.live_D.device)
    last_B = steps.to_grid(row_D * (trajectory.action_D == STOP)).amax(0)
    return Walks(trajectory.observation, trajectory.offer.layout, steps, last_B)


def final_evidence(duet: Duet, walks: Walks) -> Evidence:
    """Returns the evidence at each path's end, whose map holds all that was seen on the way."""
    panorama, embedding_DMH = duet.embed_steps(walks.observation, walks.offer, walks.steps)
    return duet.evidence(*select_rows((panorama, embedding_DMH, walks.offer), walks.last_B))
