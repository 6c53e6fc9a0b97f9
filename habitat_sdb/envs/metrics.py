"""The benchmarks' scores. Shapes: B episodes, T trail, R reference."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.tensors import pick
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Trails
from habitat_sdb.envs.atlas import Atlas

SUCCESS_RADIUS_M = 3.0
SCORE_KEYS = ("tl", "ne", "osr", "sr", "spl", "ndtw", "sdtw", "cls")
_CHUNK_CELLS = 1 << 22

Scores = dict[str, float]


def extend_alignment(row: Tensor, cost: Tensor) -> Tensor:
    """The next row of dynamic time warping. A running minimum stands in for the loop along the row."""
    from_above = torch.minimum(row, F.pad(row[..., :-1], (1, 0), value=torch.inf))
    total = cost.cumsum(-1)
    return total + (from_above - (total - cost)).cummin(-1).values


def align(cost_BTR: Tensor, trail_BT: Tensor) -> Tensor:
    """The last row of dynamic time warping between each trail and reference, (B, R)."""
    row_BR, moved_BT = cost_BTR[:, 0].cumsum(-1), trail_BT.diff() != 0
    for step in range(1, trail_BT.size(1)):
        row_BR = torch.where(moved_BT[:, step - 1, None], extend_alignment(row_BR, cost_BTR[:, step]), row_BR)
    return row_BR


def score_nodes(
    atlas: Atlas,
    trail_BT: Tensor,
    reference_BR: Tensor,
    length_B: Tensor,
    spl_by_described_path: bool = False,
) -> dict[str, Tensor]:
    """Both walks are padded by repeating their last node; `length_B` is the reference's own length."""
    cost_BTR = atlas.distance(trail_BT[:, :, None], reference_BR[:, None])
    to_goal_BT = cost_BTR[..., -1]
    walked, described = (atlas.distance(walk[:, :-1], walk[:, 1:]).sum(1) for walk in (trail_BT, reference_BR))
    best = described if spl_by_described_path else to_goal_BT[:, 0]
    success = (to_goal_BT[:, -1] < SUCCESS_RADIUS_M).double()
    ndtw = torch.exp(-pick(align(cost_BTR, trail_BT), length_B - 1) / (SUCCESS_RADIUS_M * length_B))

    real_BR = torch.arange(reference_BR.size(1), device=length_B.device) < length_B[:, None]
    coverage = (torch.exp(-cost_BTR.amin(1) / SUCCESS_RADIUS_M) * real_BR).sum(1) / length_B
    expected = coverage * described
    return {
        "tl": walked,
        "ne": to_goal_BT[:, -1],
        "osr": (to_goal_BT.amin(1) < SUCCESS_RADIUS_M).double(),
        "sr": success,
        "spl": success * best / torch.maximum(best, walked).clamp_min(0.01),
        "ndtw": ndtw,
        "sdtw": success * ndtw,
        "cls": coverage * (expected / (expected + (expected - walked).abs())).nan_to_num(1.0),
    }


def score_trails(
    data: DataFolder, episodes: Sequence[Episode], trails: Trails, spl_by_described_path: bool = False
) -> dict[str, Scores]:
    """The scores of each episode that has a trail, by id."""
    episodes = [episode for episode in episodes if episode.instr_id in trails]
    atlas = Atlas([data.house(scan) for scan in sorted({e.scan for e in episodes})], torch.device("cpu"))
    longest_reference = max(len(episode.path) for episode in episodes)
    # Longest first, in chunks, so that one very long trail does not pad all the others.
    pending, scores = sorted(episodes, key=lambda episode: -len(trails[episode.instr_id])), {}
    while pending:
        size = max(_CHUNK_CELLS // (len(trails[pending[0].instr_id]) * longest_reference), 1)
        chunk, pending = pending[:size], pending[size:]
        scans = [episode.scan for episode in chunk]
        trail_BT, _ = atlas.nodes(scans, [trails[episode.instr_id] for episode in chunk])
        columns = score_nodes(atlas, trail_BT, *atlas.nodes(scans, [e.path for e in chunk]), spl_by_described_path)
        for episode, row in zip(chunk, torch.stack(list(columns.values()), 1).tolist(), strict=True):
            scores[episode.instr_id] = dict(zip(columns, row, strict=True))
    return {episode.instr_id: scores[episode.instr_id] for episode in episodes}


def mean_scores(rows: Sequence[Scores]) -> Scores:
    return {key: sum(row[key] for row in rows) / len(rows) for key in (rows[0] if rows else ())}


def summarise_by_house(episodes: Sequence[Episode], rows: Mapping[str, Scores]) -> dict[str, Any]:
    """Each house's mean scores, and their mean and standard deviation with every house counting equally."""
    grouped = defaultdict(list)
    for episode in episodes:
        grouped[episode.scan].append(rows[episode.instr_id])
    houses = {scan: mean_scores(grouped[scan]) for scan in sorted(grouped)}
    return {
        "house_mean": mean_scores(list(houses.values())),
        "house_spread": {key: statistics.pstdev(house[key] for house in houses.values()) for key in SCORE_KEYS},
        "per_house": [{"house": scan, "episodes": len(grouped[scan]), **scores} for scan, scores in houses.items()],
    }
