"""The benchmarks' scores. Shapes: B episodes, T trajectory, R reference."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.tensors import pick
from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.data.angles import HEADINGS, direction_of, nearest_view
from habitat_sdb.data.episodes import Episode, PredictedObject, is_grounded
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.envs.nav_graphs import NavGraphs

SUCCESS_RADIUS_M = 3.0
SCORE_KEYS = ("tl", "ne", "osr", "sr", "spl", "ndtw", "sdtw", "cls")
OBJECT_SCORE_KEYS = ("rgs", "rgspl")
_CHUNK_CELLS = 1 << 22

Scores = dict[str, float]


def extend_alignment(row: Tensor, cost: Tensor) -> Tensor:
    """Returns the next row of dynamic time warping. A running minimum stands in for the loop along the row."""
    from_above = torch.minimum(row, F.pad(row[..., :-1], (1, 0), value=torch.inf))
    total = cost.cumsum(-1)
    return total + (from_above - (total - cost)).cummin(-1).values


def align(cost_BTR: Tensor, trajectory_BT: Tensor, repeats_BT: Tensor | None = None) -> Tensor:
    """Returns the last row of dynamic time warping between each trajectory and its reference, (B, R).

    `repeats_BT` says how many more times each node counts, as it does when the agent turns there.
    """
    row_BR = cost_BTR[:, 0].cumsum(-1)
    count_BT = F.pad(trajectory_BT.diff() != 0, (1, 0)).long()
    count_BT = count_BT if repeats_BT is None else count_BT + repeats_BT
    for step, most in enumerate(count_BT.amax(0).tolist()):
        for done in range(most):
            row_BR = torch.where(count_BT[:, step, None] > done, extend_alignment(row_BR, cost_BTR[:, step]), row_BR)
    return row_BR


def _turns(graphs: NavGraphs, episodes: Sequence[Episode], trajectory_BT: Tensor) -> Tensor:
    """Returns how many 30-degree turns, always to the right, EnvDrop's agent makes at each node before it moves on."""
    trajectory = trajectory_BT.cpu().numpy()
    toward_BT = nearest_view(*direction_of(np.diff(graphs.position_N3.cpu().numpy()[trajectory], axis=1)))
    facing_B = nearest_view(np.array([episode.heading for episode in episodes]))
    turns_BT = np.zeros_like(trajectory)
    for step, (toward_B, moves_B) in enumerate(zip(toward_BT.T, np.diff(trajectory).T != 0, strict=True)):
        turns_B = abs(toward_B // HEADINGS - facing_B // HEADINGS) + (toward_B - facing_B) % HEADINGS
        turns_BT[:, step] = np.where(moves_B, turns_B, 0)
        facing_B = np.where(moves_B, toward_B, facing_B)
    return torch.from_numpy(turns_BT).to(trajectory_BT.device)


def score_episodes(
    graphs: NavGraphs,
    episodes: Sequence[Episode],
    trajectory_BT: Tensor,
    predicted_objects: Mapping[str, PredictedObject],
    options: MetricOptions,
) -> dict[str, Tensor]:
    """Returns each metric for episodes of one benchmark. Trajectories are padded by repeating their last node."""
    scans = [episode.scan for episode in episodes]
    targets = [e.target for e in episodes if e.target]
    reference_BR, length_B = graphs.nodes(scans, [episode.path for episode in episodes])
    cost_BTR = graphs.distance(trajectory_BT[:, :, None], reference_BR[:, None])
    walked = graphs.distance(trajectory_BT[:, :-1], trajectory_BT[:, 1:]).sum(1)
    described = graphs.distance(reference_BR[:, :-1], reference_BR[:, 1:]).sum(1)
    to_goal_BT = cost_BTR[..., -1]
    arrived_BT = to_goal_BT < SUCCESS_RADIUS_M
    by_described_path = options.spl_by_described_path
    oracle_B = arrived_BT.any(1)
    if targets:
        goals_BG, _ = graphs.nodes(scans, [e.target.viewpoints if e.target else e.path[-1:] for e in episodes])
        arrived_BT = (trajectory_BT[:, :, None] == goals_BG[:, None]).any(2)
        oracle_B = arrived_BT.any(1)
    if targets and targets[0].outlines:
        # In SOON, whichever goal viewpoint the agent stops on becomes the goal.
        goal_B1 = torch.where(arrived_BT[:, -1:], trajectory_BT[:, -1:], reference_BR[:, -1:])
        nearest_B = to_goal_BT.argmin(1)
        to_goal_BT = graphs.distance(trajectory_BT, goal_B1)
        arrived_BT = to_goal_BT < SUCCESS_RADIUS_M
        by_described_path = False
        oracle_B = pick(arrived_BT, nearest_B) if options.soon_as_published else arrived_BT.any(1)

    best = described if by_described_path else to_goal_BT[:, 0]
    success = arrived_BT[:, -1].double()
    efficiency = best / torch.maximum(best, walked).clamp_min(0.01)
    row_BR = align(cost_BTR, trajectory_BT, _turns(graphs, episodes, trajectory_BT) if options.count_turns else None)
    ndtw = torch.exp(-pick(row_BR, length_B - 1) / (SUCCESS_RADIUS_M * length_B))
    real_BR = torch.arange(reference_BR.size(1), device=length_B.device) < length_B[:, None]
    coverage = torch.exp(-cost_BTR.amin(1) / SUCCESS_RADIUS_M).where(real_BR, 0).sum(1) / length_B
    expected = coverage * described
    scores = {
        "tl": walked,
        "ne": to_goal_BT[:, -1],
        "osr": oracle_B.double(),
        "sr": success,
        "spl": success * efficiency,
        "ndtw": ndtw,
        "sdtw": success * ndtw,
        "cls": coverage * (expected / (expected + (expected - walked).abs())).nan_to_num(1.0),
    }
    if targets:
        ends = graphs.viewpoint_N[trajectory_BT[:, -1]].tolist()
        unwrap = not options.soon_as_published
        grounded = [
            e.target is not None
            and is_grounded(e.target, end, predicted_objects.get(e.instr_id, PredictedObject()), unwrap)
            for e, end in zip(episodes, ends, strict=True)
        ]
        scores["rgs"] = success.new_tensor(grounded)
        scores["rgspl"] = scores["rgs"] * efficiency
    return scores


def score_predictions(
    data: DataFolder, episodes: Sequence[Episode], predictions: Predictions, options: MetricOptions | None = None
) -> dict[str, Scores]:
    """Returns the scores of each episode that has a trajectory, by id."""
    trajectories, predicted_objects = predictions
    episodes = [episode for episode in episodes if episode.instr_id in trajectories]
    graphs = NavGraphs([data.house(scan) for scan in sorted({e.scan for e in episodes})], torch.device("cpu"))
    longest_reference = max(len(episode.path) for episode in episodes)
    # Longest first, in chunks, so that one very long trajectory does not pad all the others.
    pending = sorted(episodes, key=lambda episode: -len(trajectories[episode.instr_id]))
    scores = {}
    while pending:
        size = max(_CHUNK_CELLS // (len(trajectories[pending[0].instr_id]) * longest_reference), 1)
        chunk = pending[:size]
        pending = pending[size:]
        trajectory_BT, _ = graphs.nodes([e.scan for e in chunk], [trajectories[e.instr_id] for e in chunk])
        columns = score_episodes(graphs, chunk, trajectory_BT, predicted_objects, options or MetricOptions())
        for episode, row in zip(chunk, torch.stack(list(columns.values()), 1).tolist(), strict=True):
            scores[episode.instr_id] = dict(zip(columns, row, strict=True))
    return {episode.instr_id: scores[episode.instr_id] for episode in episodes}


def mean_scores(rows: Sequence[Scores]) -> Scores:
    """Returns each key's mean over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return {key: sum(values) / len(values) for key, values in columns.items()}


def summarise_by_house(episodes: Sequence[Episode], rows: Mapping[str, Scores]) -> dict[str, Any]:
    """Returns each house's mean scores, and their mean and standard deviation with every house counting equally."""
    grouped = defaultdict(list)
    for episode in episodes:
        grouped[episode.scan].append(rows[episode.instr_id])
    houses = {scan: mean_scores(grouped[scan]) for scan in sorted(grouped)}
    means = mean_scores(list(houses.values()))
    return {
        "house_mean": means,
        "house_spread": {key: statistics.pstdev(house[key] for house in houses.values()) for key in means},
        "per_house": [{"house": scan, "episodes": len(grouped[scan]), **scores} for scan, scores in houses.items()],
    }
