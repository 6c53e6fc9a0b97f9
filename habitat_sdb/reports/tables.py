"""Scores for people to read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from habitat_sdb.common.errors import name_a_few
from habitat_sdb.configs.vision import VisionConfig

_HOUSE_LABELS = {
    "matterport3d": "Matterport3D",
    "hm3d": "HM3D",
    "gibson": "Gibson",
    "mixed": "Matterport3D, HM3D and Gibson",
    "added": "houses added from scans",
    "stand_ins": "generated stand-in houses, not Matterport3D pictures",
    "demo": "generated demo houses",
}
_HEADINGS = {"tl": "TL", "ne": "NE", "ndtw": "nDTW"}
RATES = ("osr", "sr", "spl", "ndtw", "sdtw", "cls", "rgs", "rgspl", "bleu")


def picture_label(vision: VisionConfig) -> str:
    """Returns the words that say which houses and pictures a result comes from."""
    kind = {"mesh": "meshes", "skybox": "skybox photographs"}.get(
        vision.source, f"features from {Path(vision.source).name}"
    )
    if vision.source == "mesh" and vision.renderer == "habitat_sim":
        kind += " drawn by habitat-sim"
    houses = _HOUSE_LABELS[vision.houses]
    if vision.houses in ("matterport3d", "hm3d", "gibson", "mixed"):
        label = f"{houses} {kind}"
    else:
        label = houses if kind == "meshes" else f"{houses}; {kind}"
    return f"{label}; and the added {name_a_few(vision.added)}" if vision.added else label


def heading(key: str) -> str:
    return _HEADINGS.get(key, key.upper() if key in RATES else key)


def print_scores(rows: Mapping[str, Mapping[str, float]]) -> None:
    """Prints a table with a row for each name. Rates are in percent, TL and NE in metres."""
    keys = list(dict.fromkeys(key for scores in rows.values() for key in scores))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column()
    for key in keys:
        table.add_column(Text(heading(key)), justify="right")
    for name, scores in rows.items():
        table.add_row(Text(name), *(cell(key, scores.get(key)) for key in keys))
    Console(width=200).print(table)


def split_rows(split: str, scores: Mapping[str, float], by_house: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    """Returns a split's rows: the mean over episodes, which benchmarks report, then the mean and SD over houses."""
    if not by_house:
        return {split: scores}
    return {
        split: scores,
        f"{split}, mean of houses": by_house["house_mean"],
        f"{split}, SD of houses": by_house["house_spread"],
    }


def cell(key: str, value: float | None) -> str:
    """Returns a score as tables show it."""
    if value is None:
        return ""
    return f"{100 * value:.1f}" if key in RATES or key.endswith("_accuracy") else f"{value:.2f}"
