"""The means, deviations and confidence intervals in a study's tables. Shapes: S seeds, N episodes, H houses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from habitat_sdb.reports.intervals import half_width, half_width_over_paths, interval
from habitat_sdb.reports.tables import RATES
from habitat_sdb.studies.controls import CLIENTS_SPLIT, GLOBAL_MODEL, OTHER_MODEL
from habitat_sdb.studies.design import Arm, Study
from habitat_sdb.studies.trials import EpisodeScores, Outcome

# These follow a split's name in a table's title.
BY_HOUSE = ", mean of houses"
WORST_TENTH = ", worst tenth of houses"
IMPROVED = ", % of houses improved"
WORSENED = ", % of houses worsened"
# These stand in the place of a split's name.
TO_TARGET = "until the loss reaches its target"
TRAINING = "training"

_UNSEEN = "val_unseen"
# Two means of one house that are this close differ only by rounding.
_TIE = 1e-9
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
    # The difference from the group's baseline, and its 95% interval. For a control, it is the own models' gain over it.
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    # The published figure, and whether the run's data and protocol allow a comparison with it.
    paper: float | None = None
    comparable: bool = False


def estimates(study: Study, outcomes_by_arm: Sequence[Sequence[Outcome]]) -> Iterator[Estimate]:
    """Yields every estimate of the study's tables, arm by arm. Each arm has one outcome for each seed."""
    has_federation = any(outcomes[0].to_target is not None for outcomes in outcomes_by_arm)
    clients = named_clients([outcomes[0] for outcomes in outcomes_by_arm])
    splits = list(study.splits)
    if has_federation and all(_UNSEEN in outcomes[0].splits for outcomes in outcomes_by_arm):
        # Personalising may cost the global model, and only unseen houses show it.
        splits = list(dict.fromkeys([*splits, _UNSEEN]))
    shows_time = any(arm.iterations_factor != 1 for arm in study.arms)

    baselines: dict[str, Sequence[Outcome]] = {}
    for arm, outcomes in zip(study.arms, outcomes_by_arm, strict=True):
        baseline = baselines.get(arm.group)
        baselines.setdefault(arm.group, outcomes)
        comparable = all(outcome.comparable for outcome in outcomes)
        for split in splits:
            of_split = list(_of_split(arm, outcomes, baseline, split, study.metrics))
            if has_federation and split == CLIENTS_SPLIT:
                of_split += _of_clients(arm, outcomes, baseline, study.metrics, clients)
            for estimate in of_split:
                published = arm.paper.get(estimate.split)
                paper = published[study.metrics.index(estimate.metric)] if published else None
                yield estimate._replace(paper=paper, comparable=comparable)
        if outcomes[0].to_target is not None:
            reached = [outcome.to_target for outcome in outcomes if outcome.to_target]
            yield from _costs(arm, TO_TARGET, _COSTS, reached)
        elif shows_time:
            spent = [outcome.training_cost for outcome in outcomes]
            yield from _costs(arm, TRAINING, list(spent[0]), spent)


def named_clients(outcomes: Sequence[Outcome]) -> set[str]:
    """Returns the houses that the federations name as clients, or none if any of them has every training house."""
    named = [outcome.clients for outcome in outcomes if outcome.to_target is not None]
    return set().union(*named) if all(named) else set()


def paired_interval(
    difference_SN: np.ndarray, paths: Sequence[str], weight_N: np.ndarray, limit: float = math.inf
) -> tuple[float, float] | None:
    """Returns a 95% interval for the weighted mean difference, or None with one seed, one path or no spread at all.

    Seeds and paths each have a t-interval, in which a path's instructions count as one draw. The two add in quadrature
    (Banerjee's rule), which keeps the coverage with few seeds, where a bootstrap is far too narrow.
    """
    mean_S = np.average(difference_SN, 1, weight_N)
    over_seeds = half_width(mean_S)
    over_paths = half_width_over_paths(difference_SN.mean(0), paths, weight_N)
    if over_seeds is None or over_paths is None:
        return None
    return interval(float(mean_S.mean()), math.hypot(over_seeds, over_paths), limit)


def _of_split(
    arm: Arm, outcomes: Sequence[Outcome], baseline: Sequence[Outcome] | None, split: str, metrics: Sequence[str]
) -> Iterator[Estimate]:
    """Yields an arm's mean over one split's episodes, for each metric."""
    paths = [episode.path for episode in outcomes[0].splits[split]]
    for metric in metrics:
        blank = Estimate(arm.group, arm.name, split, metric, len(outcomes), None, None)
        ours_SN, theirs_SN = _paired_values(outcomes, baseline, split, metric)
        gain_SN = None if theirs_SN is None else ours_SN - theirs_SN
        yield _mean(blank, ours_SN, gain_SN, paths, np.ones(len(paths)))


def _of_clients(
    arm: Arm,
    outcomes: Sequence[Outcome],
    baseline: Sequence[Outcome] | None,
    metrics: Sequence[str],
    clients: set[str],
) -> Iterator[Estimate]:
    """Yields an arm's estimates by house and under each control. Houses that are no clients would dilute them."""
    if clients:
        outcomes = [outcome.in_houses(clients) for outcome in outcomes]
        baseline = [outcome.in_houses(clients) for outcome in baseline or ()]
    episodes = outcomes[0].splits[CLIENTS_SPLIT]
    if not episodes:
        return
    paths = [episode.path for episode in episodes]
    house_N = np.unique([episode.house for episode in episodes], return_inverse=True)[1]

    for metric in metrics:
        blank = Estimate(arm.group, arm.name, CLIENTS_SPLIT, metric, len(outcomes), None, None)
        ours_SN, theirs_SN = _paired_values(outcomes, baseline, CLIENTS_SPLIT, metric)
        gain_SN = None if theirs_SN is None else ours_SN - theirs_SN
        by_house = blank._replace(split=CLIENTS_SPLIT + BY_HOUSE)
        yield _mean(by_house, ours_SN, gain_SN, paths, 1 / np.bincount(house_N)[house_N])
        yield from _across_houses(blank, ours_SN, theirs_SN, house_N)
        for control in (GLOBAL_MODEL, OTHER_MODEL):
            if all(control in outcome.controls for outcome in outcomes):
                control_SN = _values([outcome.controls[control] for outcome in outcomes], metric)
                under_control = blank._replace(split=f"{CLIENTS_SPLIT}, {control}")
                yield _mean(under_control, control_SN, ours_SN - control_SN, paths, np.ones(len(paths)))


def _paired_values(
    outcomes: Sequence[Outcome], baseline: Sequence[Outcome] | None, split: str, metric: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns an arm's scores and the baseline's, which are None unless both ran the same episodes."""
    ours_SN = _values([outcome.splits[split] for outcome in outcomes], metric)
    paths = [episode.path for episode in outcomes[0].splits[split]]
    if not baseline or [episode.path for episode in baseline[0].splits[split]] != paths:
        return ours_SN, None
    return ours_SN, _values([outcome.splits[split] for outcome in baseline], metric)


def _mean(
    blank: Estimate, values_SN: np.ndarray, difference_SN: np.ndarray | None, paths: Sequence[str], weight_N: np.ndarray
) -> Estimate:
    """Fills in the weighted mean over episodes and, if there are paired differences, their mean and its interval."""
    estimate = _over_seeds(blank, np.average(values_SN, 1, weight_N))
    if difference_SN is None:
        return estimate
    difference = float(np.average(difference_SN, 1, weight_N).mean())
    low, high = paired_interval(difference_SN, paths, weight_N, _limit(blank.metric)) or (None, None)
    return estimate._replace(difference=difference, low=low, high=high)


def _across_houses(
    blank: Estimate, ours_SN: np.ndarray, theirs_SN: np.ndarray | None, house_N: np.ndarray
) -> Iterator[Estimate]:
    """Yields the mean of the worst tenth of houses, and the shares of houses that beat and trail the baseline."""
    # Rates are better high, and distances low.
    sign = 1 if blank.metric in RATES else -1

    def merit(values_SN: np.ndarray) -> np.ndarray:
        return sign * np.array([np.bincount(house_N, values_N) for values_N in values_SN]) / np.bincount(house_N)

    def worst_tenth(merit_SH: np.ndarray) -> np.ndarray:
        return sign * np.sort(merit_SH)[:, : math.ceil(merit_SH.shape[1] / 10)].mean(1)

    ours_SH = merit(ours_SN)
    worst = _over_seeds(blank._replace(split=blank.split + WORST_TENTH), worst_tenth(ours_SH))
    if theirs_SN is None:
        yield worst
        return
    theirs_SH = merit(theirs_SN)
    difference_S = worst_tenth(ours_SH) - worst_tenth(theirs_SH)
    difference = float(difference_S.mean())
    low, high = interval(difference, half_width(difference_S), _limit(blank.metric)) or (None, None)
    yield worst._replace(difference=difference, low=low, high=high)
    for label, lead_SH in ((IMPROVED, ours_SH - theirs_SH), (WORSENED, theirs_SH - ours_SH)):
        yield _over_seeds(blank._replace(split=blank.split + label), 100 * (lead_SH > _TIE).mean(1))


def _limit(metric: str) -> float:
    """Returns the largest difference that there can be in a metric."""
    return 100 if metric in RATES else math.inf


def _values(episodes_by_seed: Sequence[Sequence[EpisodeScores]], metric: str) -> np.ndarray:
    values_SN = np.array([[episode.scores[metric] for episode in episodes] for episodes in episodes_by_seed])
    return 100 * values_SN if metric in RATES else values_SN


def _costs(arm: Arm, label: str, names: Sequence[str], spent: Sequence[Mapping[str, float]]) -> Iterator[Estimate]:
    """Yields each of an arm's costs, over the seeds that are in `spent`."""
    for name in names:
        blank = Estimate(arm.group, arm.name, label, name, len(spent), None, None)
        yield _over_seeds(blank, np.array([costs[name] for costs in spent]))


def _over_seeds(blank: Estimate, value_S: np.ndarray) -> Estimate:
    """Fills in the mean and the standard deviation, as far as there are seeds for them."""
    mean = float(value_S.mean()) if len(value_S) else None
    sd = float(value_S.std(ddof=1)) if len(value_S) > 1 else None
    return blank._replace(mean=mean, sd=sd)
