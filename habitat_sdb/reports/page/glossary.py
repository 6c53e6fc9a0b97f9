"""What each score means."""

from typing import NamedTuple

from habitat_sdb.reports.tables import RATES, heading


class Score(NamedTuple):
    """A score's full name, the arrow for its better direction, and its definition."""

    name: str
    better: str
    meaning: str


SCORES = {
    "tl": Score("Trajectory length", "", "Metres walked. Neither direction is better."),
    "ne": Score("Navigation error", "↓", "Metres along the graph from where the agent ended to the goal."),
    "osr": Score("Oracle success rate", "↑", "Episodes in which a stop somewhere on the way would have succeeded."),
    "sr": Score("Success rate", "↑", "Episodes that end within 3 m of the goal; in REVERIE, in sight of the object."),
    "spl": Score("Success weighted by path length", "↑", "Success, times the shortest length over the length walked."),
    "ndtw": Score("Normalised dynamic time warping", "↑", "How closely the walk follows the reference path, in order."),
    "sdtw": Score("Success weighted by nDTW", "↑", "nDTW, with a failure counted as 0."),
    "cls": Score(
        "Coverage weighted by length score", "↑", "How much of the reference path is covered, without detours."
    ),
    "rgs": Score("Remote grounding success", "↑", "Episodes in which the right object is named."),
    "rgspl": Score("RGS weighted by path length", "↑", "RGS, times the shortest length over the length walked."),
}


def with_unit(key: str) -> str:
    """Returns a score's heading with its unit and its better direction, such as "SR (%) ↑"."""
    return f"{heading(key)} ({'%' if key in RATES else 'm'}) {SCORES[key].better}".strip()


def scale_of(key: str) -> int:
    """Returns the factor from a stored score to its unit."""
    return 100 if key in RATES else 1
