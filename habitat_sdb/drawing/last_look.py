"""Where the camera looks when an episode ends."""

import math

import numpy as np
import torch

from habitat_sdb.data.angles import direction_of
from habitat_sdb.data.episodes import Direction
from habitat_sdb.data.houses import House
from habitat_sdb.drawing.trace import GAZE_RAD, EpisodeTrace
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose, PictureSource

_COLUMNS = 72
_COLUMNS_IN_VIEW = 15
_ROWS = 10
# A view with less than this share of the fullest view's detail is taken for a bare wall.
_BARE_WALL = 0.2


def last_look(trace: EpisodeTrace, house: House, source: PictureSource, device: torch.device) -> Direction | None:
    """Returns the direction of the named object or, if the agent ends facing a bare wall, of the fullest view.

    Returns None where the camera should stay as it is.
    """
    trajectory = trace.trajectory
    if trace.predicted_object.direction or len(trajectory) < 2:
        return trace.predicted_object.direction
    heading = float(direction_of(house.position_N3[trajectory[-1]] - house.position_N3[trajectory[-2]])[0])
    strip = source.look([CameraPose(house, trajectory[-1])], Rays.of_strip(_COLUMNS, _ROWS, device))[0]
    colours = strip.cpu().numpy().astype(float)
    # Upright edges tell doors and furniture from a wall, and squaring keeps a wall's faint pattern from counting.
    edges = np.square(colours - np.roll(colours, 1, 1)).sum((0, 2))
    reach = _COLUMNS_IN_VIEW // 2
    detail = np.sum([np.roll(edges, shift) for shift in range(-reach, reach + 1)], 0)
    ahead = round((heading / math.tau + 0.5) * _COLUMNS) % _COLUMNS
    if detail[ahead] >= _BARE_WALL * detail.max():
        return None
    return (int(detail.argmax()) / _COLUMNS - 0.5) * math.tau, GAZE_RAD
