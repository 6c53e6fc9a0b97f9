"""The yardstick that any trained agent must beat."""

import random
import statistics
from collections.abc import Sequence

import numpy as np

from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Trails


def random_trails(data: DataFolder, episodes: Sequence[Episode], seed: int = 0) -> Trails:
    """As many hops as the split's average path, each to a random neighbour, turning back only at dead ends."""
    hops = round(statistics.fmean(len(e.path) - 1 for e in episodes))
    rng = random.Random(seed)
    trails = {}
    for episode in episodes:
        trail = [episode.path[0]]
        for _ in range(hops):
            neighbours = np.flatnonzero(data.house(episode.scan).joined_NN[trail[-1]]).tolist()
            onward = [viewpoint for viewpoint in neighbours if viewpoint not in trail[-2:]]
            trail.append(rng.choice(onward or neighbours or trail[-1:]))
        trails[episode.instr_id] = trail
    return trails
