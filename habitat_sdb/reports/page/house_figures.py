"""Heat maps with a column for each of a federation's houses. Shapes: R rows, H houses, N viewpoints."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.sparse.csgraph import connected_components

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.generated.stand_ins import room_types
from habitat_sdb.reports.page.agents import Federation
from habitat_sdb.reports.page.plotting import Chart, Key, add_legend

_UNKNOWN = "#d4d4d8"
_MOST_NAMED_HOUSES = 64


class _HeatMap(NamedTuple):
    title: str
    value_RH: np.ndarray  # from 0 to 1, or NaN
    rows: list[str]
    houses: list[str]


def personalised_layers(federations: Sequence[Federation]) -> Chart | None:
    """Plots how often each house fused each group of layers. Returns None if no federation fuses any."""
    maps = []
    for name, federation in {federation.run.run_name: federation for federation in federations}.items():
        fusing = {scan: [visit for visit in own if "fused" in visit] for scan, own in federation.visits.items()}
        visits = [visit for own in fusing.values() for visit in own]
        if not visits:
            continue
        selectable = list(visits[0].get("alpha", {}))
        groups = list(dict.fromkeys([*selectable, *(group for visit in visits for group in visit["fused"])]))
        shares = [
            [np.mean([group in visit["fused"] for visit in own]) if own else np.nan for own in fusing.values()]
            for group in groups
        ]
        rows = [group.replace("_", " ") + ("" if group in selectable else " (always)") for group in groups]
        maps.append(_HeatMap(name, np.array(shares), rows, list(fusing)))
    if not maps:
        return None
    caption = (
        "From its second visit on, a house fuses some layers of the global model with its own. It chooses them by "
        "alpha, apart from those marked “always”. Layers that are never fused have no row."
    )
    draw = partial(_draw, maps, "visits with the\nlayer fused", ["none", "all"], "fewer than two visits")
    return Chart("layers", "Which layers each house personalised", caption, draw, reflows=False)


def heterogeneity(split: str, episodes: Sequence[Episode], data: DataFolder) -> Chart:
    """Plots how the houses differ in size and in their episodes."""
    by_house = defaultdict(list)
    for episode in episodes:
        by_house[episode.scan].append(episode)
    houses = [data.house(scan) for scan in sorted(by_house)]
    lengths = [[h.distance_NN[e.path[:-1], e.path[1:]].sum() for e in by_house[h.scan]] for h in houses]
    rows: dict[str, list[Any]] = {
        "episodes": [len(by_house[house.scan]) for house in houses],
        "words an instruction": [np.mean([len(e.instruction.split()) for e in by_house[h.scan]]) for h in houses],
        "variance of path length, m²": [np.var(own) for own in lengths],
        "viewpoints": [len(house) for house in houses],
    }
    with suppress(UserError):
        types = room_types(data)
        # Labels give only types, so a room is a connected set of viewpoints of one type.
        kinds = [np.array([types.get(h.scan, {}).get(viewpoint, "") for viewpoint in h.viewpoints]) for h in houses]
        rows["rooms"] = [
            connected_components(house.joined_NN & (kind_N[:, None] == kind_N))[0]
            for house, kind_N in zip(houses, kinds, strict=True)
        ]
    value_RH = np.array(list(rows.values()), float)
    scaled_RH = (value_RH - value_RH.min(1, keepdims=True)) / np.ptp(value_RH, axis=1, keepdims=True).clip(1e-9)
    names = [f"{name} ({min(values):,.0f} to {max(values):,.0f})" for name, values in rows.items()]
    draw = partial(_draw, [_HeatMap("", scaled_RH, names, sorted(by_house))], "", ["lowest", "highest"], "")
    caption = "Each row is scaled from its lowest house to its highest, whose values stand in brackets."
    return Chart("houses", f"How the houses of {split} differ", caption, draw, reflows=False)


def _draw(maps: Sequence[_HeatMap], scale: str, ends: list[str], unknown: str, width: float) -> Figure:
    heights = [1.2 + 0.22 * len(own.rows) for own in maps]
    width = min(width, 4.2 + 0.25 * max(len(own.houses) for own in maps))
    figure = Figure((width, sum(heights)), layout="constrained")
    colours = matplotlib.colormaps["viridis"].with_extremes(bad=_UNKNOWN)
    for panel, own in zip(figure.subplots(len(maps), squeeze=False, height_ratios=heights).flat, maps, strict=True):
        mesh = panel.pcolormesh(own.value_RH[::-1], cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=0.3)
        figure.colorbar(mesh, label=scale, pad=0.01, aspect=10).set_ticks([0, 1], labels=ends)
        panel.set_yticks(np.arange(len(own.rows)) + 0.5, own.rows[::-1])
        every = -(-len(own.houses) // _MOST_NAMED_HOUSES)
        panel.set_xticks(np.arange(0, len(own.houses), every) + 0.5, own.houses[::every], rotation=90, fontsize=7.5)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
        panel.set_title(own.title)
        panel.grid(False)
    if any(np.isnan(own.value_RH).any() for own in maps):
        add_legend(figure, [Key(unknown, Patch(color=_UNKNOWN))])
    return figure
