"""SPCR, the step-wise planning change rate (SDB's Eq. 21)."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from rapidfuzz.distance import Levenshtein

_FIRST_STEPS = 9


def change(before: str, after: str, boilerplate: Sequence[str] = ()) -> float:
    for phrase in boilerplate:
        before = before.replace(phrase, " ")
        after = after.replace(phrase, " ")
    return Levenshtein.normalized_distance(before.split(), after.split())


def plan_change(episodes: Iterable[Sequence[str]], boilerplate: Sequence[str] = ()) -> dict[str, Any]:
    """From each episode's thoughts: each step's mean over the episodes under way, and the first nine's."""
    changes = [[change(*pair, boilerplate) for pair in pairwise(thoughts)] for thoughts in episodes]
    steps = [[own[step] for own in changes if step < len(own)] for step in range(max(map(len, changes), default=0))]
    by_step = [statistics.fmean(values) for values in steps]
    first = by_step[:_FIRST_STEPS]
    overall = {"mean": statistics.fmean(first), "std": statistics.pstdev(first)} if first else {}
    return {**overall, "by_step": by_step, "episodes_by_step": list(map(len, steps))}
