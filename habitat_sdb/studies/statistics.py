"""The means, deviations and confidence intervals in a study's tables. Shapes: S seeds, N episodes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from habitat_sdb.reports.intervals import half_width, half_width_over_paths
from habitat_sdb.reports.tables import RATES
from habitat_sdb.studies.design import Arm, Study
from habitat_sdb.studies.trials import Outcome

# These stand in the place of a split's name: the first after it, and the second alone.
BY_HOUSE = ", mean of houses"
TO_TARGET = "until the loss reaches its target"

_COSTS = ("rounds", "seconds", "gradient steps", "megabytes up")


class Estimate(NamedTuple):
    """One metric of one arm on one split, over seeds. It is a row of the CSV file. Rates are in percent."""

    group: str
    arm: str
    split: str
    metric: str
    seeds: int
    mean: float | None  # None where no seed reached the target.
    sd: float | None
    # The difference from the group's baseline, and its 95% interval.
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    # The published figure, and whether the run's data and protocol allow a comparison with it.
    paper: float | None = None
    comparable: bool = False


def estimates(study: Study, outcomes_by_arm: Sequence[Sequence[Outcome]]) -> Iterator[Estimate]:
    """Yields every estimate of the study's tables, arm by arm. Each arm has one outcome for each seed."""
    has_federation = any(outcome.to_target is not None for outcomes in outcomes_by_arm for outcome in outcomes)
    labels = []
    for split in study.splits:
        labels.append(split)
        if has_federation and split == "val_seen":
            labels.append(split + BY_HOUSE)

    baselines: dict[str, Sequence[Outcome]] = {}
    for arm, outcomes in zip(study.arms, outcomes_by_arm, strict=True):
        baseline = baselines.get(arm.group)
        baselines.setdefault(arm.group, outcomes)
        comparable = all(outcome.comparable for outcome in outcomes)
        for label in labels:
            published = arm.paper.get(label, [None] * len(study.metrics))
            for metric, paper in zip(study.metrics, published, strict=True):
                yield _score(arm, outcomes, baseline, label, metric)._replace(paper=paper, comparable=comparable)
        if outcomes[0].to_target is not None:
            yield from _costs_to_target(arm, outcomes)


def paired_interval(
    difference_SN: np.ndarray, paths: Sequence[str], weight_N: np.ndarray
) -> tuple[float, float] | None:
    """Returns a 95% confidence interval for the weighted mean difference, or None with only one seed or one path.

    Seeds and paths each have a t-interval, in which a path's instructions count as one draw. The two add in quadrature
    (Banerjee's rule), which keeps the coverage with few seeds, where a bootstrap is far too narrow.
    """
    mean_S = np.average(difference_SN, 1, weight_N)
    over_seeds = half_width(mean_S)
    over_paths = half_width_over_paths(difference_SN.mean(0), paths, weight_N)
    if over_seeds is None or over_paths is None:
        return None
    mean = float(mean_S.mean())
    margin = math.hypot(over_seeds, over_paths)
    return mean - margin, mean + margin


def _score(
    arm: Arm, outcomes: Sequence[Outcome], baseline: Sequence[Outcome] | None, label: str, metric: str
) -> Estimate:
    """Returns the estimate of one metric, with its difference from the baseline if both ran the same episodes."""
    split = label.removesuffix(BY_HOUSE)
    episodes = outcomes[0].splits[split]
    weight_N = np.ones(len(episodes))
    if label.endswith(BY_HOUSE):
        house_sizes = Counter(episode.house for episode in episodes)
        weight_N = np.array([1 / house_sizes[episode.house] for episode in episodes])
    values_SN = _episode_values(outcomes, split, metric)
    mean, sd = _mean_and_sd(np.average(values_SN, 1, weight_N).tolist())
    estimate = Estimate(arm.group, arm.name, label, metric, len(outcomes), mean, sd)

    paths = [episode.path for episode in episodes]
    if baseline is None or [episode.path for episode in baseline[0].splits[split]] != paths:
        return estimate
    difference_SN = values_SN - _episode_values(baseline, split, metric)
    difference = float(np.average(difference_SN, 1, weight_N).mean())
    low, high = paired_interval(difference_SN, paths, weight_N) or (None, None)
    return estimate._replace(difference=difference, low=low, high=high)


def _episode_values(outcomes: Sequence[Outcome], split: str, metric: str) -> np.ndarray:
    values_SN = np.array([[episode.scores[metric] for episode in outcome.splits[split]] for outcome in outcomes])
    return 100 * values_SN if metric in RATES else values_SN


def _costs_to_target(arm: Arm, outcomes: Sequence[Outcome]) -> Iterator[Estimate]:
    """Yields what a federated arm spent until its loss reached the target, over the seeds with which it did."""
    reached = [outcome.to_target for outcome in outcomes if outcome.to_target]
    for cost in _COSTS:
        mean, sd = _mean_and_sd([costs[cost] for costs in reached])
        yield Estimate(arm.group, arm.name, TO_TARGET, cost, len(reached), mean, sd)


def _mean_and_sd(values: Sequence[float]) -> tuple[float | None, float | None]:
    mean = float(np.mean(values)) if values else None
    sd = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return mean, sd
