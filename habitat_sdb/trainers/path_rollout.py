"""Walking given paths hop by hop, for the trainers in which no policy decides. Shapes: B episodes, D decisions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from habitat_sdb.common.shapes import bucket, is_static
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.policies.base import Walker
from habitat_sdb.policies.model import Model
from habitat_sdb.trainers.feedback import teacher
from habitat_sdb.trainers.rollout import RolloutOptions, rollout
from habitat_sdb.trainers.trajectory import STEP_BUCKETS, Rollout


@torch.no_grad()
def follow_paths(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor, walker: Walker) -> Rollout:
    """Records a walk along each episode's path, which may exceed the policy's limit. Call it within `shapes_for`."""
    steps = max(len(episode.path) for episode in episodes)
    if is_static():
        steps = bucket(steps, STEP_BUCKETS, max(steps, STEP_BUCKETS[-1]))
    return rollout(model, env, episodes, seed_B, RolloutOptions(teacher, steps, walker, inputs=True))
