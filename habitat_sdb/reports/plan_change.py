"""SPCR, the step-wise planning change rate (SDB's Eq. 21)."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from rapidfuzz.distance import Levenshtein

_FIRST_STEPS = 9


def change(before: str, after: str, boilerplate: Sequence[str] = ()) -> float:
    """Returns the normalised edit distance between two thoughts, in words."""
    for phrase in boilerplate:
        before = before.replace(phrase, " ")
        after = after.replace(phrase, " ")
    return Levenshtein.normalized_distance(before.split(), after.split())


def plan_change(episodes: Iterable[Sequence[str]], boilerplate: Sequence[str] = ()) -> dict[str, Any]:
    """Returns SPCR from each episode's thoughts: the mean at each step, and that of the first nine steps."""
    changes = [[change(*pair, boilerplate) for pair in pairwise(thoughts)] for thoughts in episodes]
    steps = [[own[step] for own in changes if step < len(own)] for step in range(max(map(len, changes), default=0))]
    by_step = [statistics.fmean(values) for values in steps]
    first = by_step[:_FIRST_STEPS]
    overall = {"mean": statistics.fmean(first), "std": statistics.pstdev(first)} if first else {}
    return {**overall, "by_step": by_step, "episodes_by_step": list(map(len, steps))}
