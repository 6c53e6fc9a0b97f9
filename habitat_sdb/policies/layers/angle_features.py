"""Directions as a policy sees them."""

import torch
from torch import Tensor

from habitat_sdb.data.angles import HEADINGS, VIEW_STEP_RAD


def view_direction(view: Tensor) -> Tensor:
    """Returns the heading and elevation of each view index, (..., 2)."""
    return torch.stack([view % HEADINGS, view // HEADINGS - 1], -1) * VIEW_STEP_RAD


def angle_features(direction: Tensor) -> Tensor:
    """Returns the sine and cosine of each heading and then of its elevation, from (..., 2) to (..., 4)."""
    return torch.stack([direction.sin(), direction.cos()], -1).flatten(-2).float()
