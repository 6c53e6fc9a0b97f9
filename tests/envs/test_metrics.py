import gzip
import json
import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.houses import House
from habitat_sdb.envs.metrics import score_episodes
from habitat_sdb.envs.nav_graphs import NavGraphs
from tests.helpers import CPU, random_house


def score(house, trajectories, references, **options):
    graphs, scans = NavGraphs([house], CPU), [house.scan] * len(trajectories)
    episodes = [Episode(str(n), house.scan, "", math.pi / 2, tuple(path)) for n, path in enumerate(references)]
    columns = score_episodes(graphs, episodes, graphs.nodes(scans, trajectories)[0], {}, MetricOptions(**options))
    return [{key: values[row].item() for key, values in columns.items()} for row in range(len(trajectories))]


@pytest.mark.parametrize(
    "name",
    [
        "r2r_val_seen_prevalent_repo_agent",
        "r2r_val_seen_random_agent",
        "r2r_val_seen_synthetic",
        "r2r_val_seen_synthetic_nested",
        "r4r_val_seen_synthetic",
        "reverie_val_seen_synthetic",
        "reverie_val_seen_synthetic_nested",
    ],
)
def test_every_episode_matches_the_official_scorers(name, real_root, cli, tmp_path):
    folder, rows = real_root / "expected" / "scores", tmp_path / "rows.json"
    options = [
        "--dataset",
        name.partition("_")[0],
        "--split",
        "val_seen",
        "--data",
        real_root,
        "--partial",
        "--per-episode",
        rows,
    ]
    assert cli("score", folder / f"{name}.predictions.json.gz", *options)[0] == 0
    ours = {row["instr_id"]: row for row in json.loads(rows.read_text())}
    expected = json.loads(gzip.decompress((folder / f"{name}.expected.json.gz").read_bytes()))
    assert len(ours) == len(expected)
    for row in expected:
        assert {key: ours[row["instr_id"]][key] for key in row} == pytest.approx(row, abs=1e-4)


def test_shortest_path_agent_has_its_published_score(real_root, cli):
    file = real_root / "extra" / "r2r_val_unseen_shortest_agent.json.gz"
    scores = json.loads(
        cli("score", file, "--dataset", "r2r", "--split", "val_unseen", "--data", real_root, "--json")[1]
    )
    assert (scores["tl"], scores["sr"], scores["spl"]) == pytest.approx((9.480, 1, 1), abs=1e-3)


def test_turning_on_the_spot_changes_nothing():
    line = np.arange(7)
    house = House("line", list("abcdefg"), np.outer(2.0 * line, [1, 0, 0]), np.abs(line[:, None] - line) == 1)
    plain, turning = score(house, [[*range(7)], [0, 1, 2, 3, 4, 5, 5, 5, 5, 6]], [[*range(5)]] * 2)
    assert plain == turning and plain["ndtw"] == pytest.approx(0.670, abs=1e-3)


def test_paper_protocol_charges_for_each_turn_as_fedvlns_scorer_does():
    """Three turns at 10 m take nDTW from 0.670 to 0.449. The last hop is 90 degrees to the right."""
    position = np.outer(2.0 * np.arange(7), [1, 0, 0])
    position[6] = 10, -2, 0
    house = House("line", list("abcdefg"), position, np.abs(np.arange(7)[:, None] - np.arange(7)) == 1)
    assert score(house, [[*range(7)]], [[*range(5)]], count_turns=True)[0]["ndtw"] == pytest.approx(0.449, abs=1e-3)


def test_paper_protocol_divides_by_the_described_path():
    house = random_house(0)
    detour = [0, 1, 0, 1, 2]
    assert score(house, [detour], [detour])[0]["spl"] < 0.9
    assert score(house, [detour], [detour], spl_by_described_path=True)[0]["spl"] == pytest.approx(1)


walks = st.lists(st.integers(0, 100), max_size=9)


@given(st.lists(st.tuples(walks, walks), min_size=1, max_size=4))
def test_batched_warping_equals_the_textbook_loop(choices):
    house = random_house(2)
    distance = house.distance_NN

    def walk(turns):
        nodes = [0]
        for turn in turns:
            neighbours = np.flatnonzero(house.joined_NN[nodes[-1]])
            nodes.append(neighbours[turn % len(neighbours)])
        return nodes

    trajectories, references = ([walk(pair[side]) for pair in choices] for side in (0, 1))
    for trajectory, reference, ours in zip(
        trajectories, references, score(house, trajectories, references), strict=True
    ):
        table = np.full((len(trajectory) + 1, len(reference) + 1), np.inf)
        table[0, 0] = 0
        for i, j in np.ndindex(len(trajectory), len(reference)):
            table[i + 1, j + 1] = distance[trajectory[i], reference[j]] + min(
                table[i, j], table[i, j + 1], table[i + 1, j]
            )
        assert ours["ndtw"] == pytest.approx(math.exp(-table[-1, -1] / 3 / len(reference)))
        assert ours["tl"] == pytest.approx(sum(distance[hop] for hop in pairwise(trajectory)))
        assert all(0 <= ours[key] <= 1 + 1e-9 for key in ("cls", "spl", "sdtw"))
