"""Matterport3DSimulator's angles: z is up, heading is 0 along +y and grows clockwise from above."""

import math

import numpy as np

HEADINGS = 12
VIEWS = 36
VIEW_STEP_RAD = math.pi / 6
# The lowest row comes first, as in every released feature file.
VIEW_HEADINGS = np.arange(VIEWS) % HEADINGS * VIEW_STEP_RAD
VIEW_ELEVATIONS = (np.arange(VIEWS) // HEADINGS - 1) * VIEW_STEP_RAD


def direction_of(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the heading and elevation of offsets shaped (..., 3)."""
    east, north, up = np.moveaxis(offset, -1, 0)
    return np.arctan2(east, north), np.arctan2(up, np.hypot(east, north))


def wrap(angle: np.ndarray | float) -> np.ndarray:
    """Returns the same angle in [-pi, pi)."""
    return np.mod(np.add(angle, math.pi), math.tau) - math.pi


def nearest_view(heading: np.ndarray | float, elevation: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns the view that a pose snaps to. Halfway headings round up, and halfway elevations stay level."""
    column = np.floor(np.mod(heading, math.tau) / VIEW_STEP_RAD + 0.5).astype(np.int64) % HEADINGS
    row = 1 + np.where(np.abs(elevation) > VIEW_STEP_RAD / 2, np.sign(elevation), 0).astype(np.int64)
    return row * HEADINGS + column


def camera_axes(heading: np.ndarray | float, elevation: np.ndarray | float) -> np.ndarray:
    """Returns a camera's right, down and forward axes as rows, shaped (..., 3, 3)."""
    heading, elevation = np.broadcast_arrays(heading, elevation)
    level = np.cos(elevation)
    right = np.stack([np.cos(heading), -np.sin(heading), np.zeros_like(level)], -1)
    forward = np.stack([np.sin(heading) * level, np.cos(heading) * level, np.sin(elevation)], -1)
    return np.stack([right, np.cross(forward, right), forward], -2)
