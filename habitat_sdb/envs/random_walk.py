"""The yardstick that any trained agent must beat."""

import random
import statistics
from collections.abc import Sequence

import numpy as np

from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Trajectories


def random_trajectories(data: DataFolder, episodes: Sequence[Episode], seed: int = 0) -> Trajectories:
    """Walks as many hops as the split's mean path, at random, turning back only at dead ends."""
    hops = round(statistics.fmean(len(e.path) - 1 for e in episodes))
    rng = random.Random(seed)
    trajectories = {}
    for episode in episodes:
        trajectory = [episode.path[0]]
        for _ in range(hops):
            neighbours = np.flatnonzero(data.house(episode.scan).joined_NN[trajectory[-1]]).tolist()
            onward = [viewpoint for viewpoint in neighbours if viewpoint not in trajectory[-2:]]
            trajectory.append(rng.choice(onward or neighbours or trajectory[-1:]))
        trajectories[episode.instr_id] = trajectory
    return trajectories
