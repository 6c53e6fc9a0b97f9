"""From outcomes to a table's figures. Shapes: S seeds, N episodes, G paths."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from habitat_sdb.reports.tables import RATES
from habitat_sdb.studies.design import Arm, Study
from habitat_sdb.studies.trials import Outcome

BY_HOUSE = ", mean of houses"
TO_TARGET = "until the loss reaches its target"


class Figure(NamedTuple):
    """Rates are in percent."""

    group: str
    arm: str
    split: str
    metric: str
    seeds: int
    mean: float | None  # None where no seed reached the target
    sd: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    paper: float | None = None
    comparable: bool = False


def paired_interval(
    difference_SN: np.ndarray, paths: Sequence[str], weight_N: np.ndarray
) -> tuple[float, float] | None:
    """95%, for the weighted mean over new seeds and new paths. One seed, or one path, says nothing of its spread.

    Each of the two has a t-interval, in which a path's instructions count as one draw. They add in quadrature
    (Banerjee's rule), which keeps the coverage with few seeds, where a bootstrap is far too narrow.
    """
    share_N = weight_N / weight_N.sum()
    path_N = np.unique(paths, return_inverse=True)[1]
    mean_S = difference_SN @ share_N
    residual_G = np.bincount(path_N, (difference_SN.mean(0) - mean_S.mean()) * share_N)
    if min(len(mean_S), len(residual_G)) < 2:
        return None
    reach = math.hypot(_half_width(mean_S), _half_width(residual_G * len(residual_G)))
    return float(mean_S.mean() - reach), float(mean_S.mean() + reach)


def _half_width(draws: np.ndarray) -> float:
    return stats.t.ppf(0.975, len(draws) - 1) * stats.sem(draws)


def figures(study: Study, outcomes: Sequence[Sequence[Outcome]]) -> Iterator[Figure]:
    """`outcomes` holds each arm's, by seed."""
    federated = any(outcome.to_target is not None for own in outcomes for outcome in own)
    baselines: dict[str, Sequence[Outcome]] = {}
    for arm, own in zip(study.arms, outcomes, strict=True):
        baseline = baselines.setdefault(arm.group, own)
        for split in study.splits:
            for label in [split, *[split + BY_HOUSE] * (federated and split == "val_seen")]:
                for metric, paper in zip(study.metrics, arm.paper.get(label, [None] * len(study.metrics)), strict=True):
                    figure = _score(arm, own, None if baseline is own else baseline, label, metric)
                    yield figure._replace(paper=paper, comparable=all(outcome.comparable for outcome in own))
        reached = [outcome.to_target for outcome in own if outcome.to_target]
        for cost in ("rounds", "seconds", "gradient steps", "megabytes up") if own[0].to_target is not None else ():
            yield Figure(
                arm.group, arm.name, TO_TARGET, cost, len(reached), *_spread([spent[cost] for spent in reached])
            )


def _score(arm: Arm, own: Sequence[Outcome], baseline: Sequence[Outcome] | None, label: str, metric: str) -> Figure:
    split = label.removesuffix(BY_HOUSE)

    def values(outcomes: Sequence[Outcome]) -> np.ndarray:
        rows = [[episode.scores[metric] for episode in outcome.splits[split]] for outcome in outcomes]
        return np.array(rows) * (100 if metric in RATES else 1)

    values_SN = values(own)
    episodes = own[0].splits[split]
    sizes = Counter(episode.house for episode in episodes)
    paths = [episode.path for episode in episodes]
    weight_N = np.array([1 / sizes[episode.house] if label != split else 1 for episode in episodes])
    figure = Figure(arm.group, arm.name, label, metric, len(own), *_spread(np.average(values_SN, 1, weight_N).tolist()))
    # Scores on different episodes cannot be paired.
    if baseline is None or [episode.path for episode in baseline[0].splits[split]] != paths:
        return figure
    difference_SN = values_SN - values(baseline)
    low, high = paired_interval(difference_SN, paths, weight_N) or (None, None)
    return figure._replace(difference=float(np.average(difference_SN, 1, weight_N).mean()), low=low, high=high)


def _spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    return float(np.mean(values)) if values else None, float(np.std(values, ddof=1)) if len(values) > 1 else None
