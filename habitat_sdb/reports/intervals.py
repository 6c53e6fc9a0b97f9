"""95% intervals for a mean score, or for a paired difference. Shapes: N episodes, G paths."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

_ROUNDING_ERROR = 1e-9


def interval(mean: float, margin: float | None, limit: float = math.inf) -> tuple[float, float] | None:
    """Returns the interval about a mean difference that can be at most `limit` either way.

    It returns None without a margin, and where all draws were equal, since those say nothing of the spread.
    """
    if margin is None or margin < _ROUNDING_ERROR:
        return None
    return max(mean - margin, -limit), min(mean + margin, limit)


def half_width(draws: np.ndarray) -> float | None:
    """Returns half the width of the t-interval for the mean of independent draws, or None for a single draw."""
    if len(draws) < 2:
        return None
    return float(stdtrit(len(draws) - 1, 0.975) * draws.std(ddof=1) / np.sqrt(len(draws)))


def half_width_over_paths(
    value_N: np.ndarray, paths: Sequence[str], weight_N: np.ndarray | None = None
) -> float | None:
    """Returns half the width of the interval for a weighted mean over new paths, or None for a single path.

    `paths` names each episode's path. A path's instructions count as one draw, since they succeed and fail together.
    """
    share_N = np.full(len(value_N), 1 / len(value_N)) if weight_N is None else weight_N / weight_N.sum()
    path_N = np.unique(paths, return_inverse=True)[1]
    residual_G = np.bincount(path_N, (value_N - value_N @ share_N) * share_N)
    return half_width(residual_G * len(residual_G))
