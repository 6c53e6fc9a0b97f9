"""Directions as a policy sees them."""

import torch
from torch import Tensor

from habitat_sdb.data.angles import HEADINGS, VIEW_STEP_RAD


def view_direction(view: Tensor) -> Tensor:
    """Heading and elevation of view indices, (..., 2)."""
    return torch.stack([view % HEADINGS, view // HEADINGS - 1], -1) * VIEW_STEP_RAD


def angle_features(direction: Tensor) -> Tensor:
    """(..., 2) heading and elevation to (..., 4): sin h, cos h, sin e, cos e."""
    return torch.stack([direction.sin(), direction.cos()], -1).flatten(-2).float()
