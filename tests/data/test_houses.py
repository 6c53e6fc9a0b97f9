import gzip
import json
import math

import msgspec
import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from habitat_sdb.common.errors import UserError
from habitat_sdb.data.angles import nearest_view, wrap
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.episodes import has_goals
from habitat_sdb.data.houses import connectivity_entries, read_house
from habitat_sdb.envs.nav_graphs import NavGraphs
from tests.helpers import CPU, random_house


def test_real_graphs_have_the_published_size(real_data):
    houses = [real_data.house(scan) for scan in real_data.scans()]
    assert (len(houses), sum(map(len, houses))) == (90, 10_567)
    assert sum(house.joined_NN.sum() for house in houses) == 2 * 21_468


def test_candidates_match_the_simulators(real_root, real_data):
    expected = json.loads((real_root / "expected" / "candidates.json").read_text())["scans"]
    graphs = NavGraphs([real_data.house(scan) for scan in expected], CPU)
    for house in graphs.houses:
        assert set(house.viewpoints) == set(expected[house.scan])
        for viewpoint, entry in expected[house.scan].items():
            node, count = graphs.first_node[house.scan] + house.index[viewpoint], len(entry["candidates"])
            neighbours, views, _, directions = (table[node].numpy() for table in graphs.candidates)
            assert (neighbours[count:] == -1).all()
            ours = [[house.viewpoints[n], view] for n, view in zip(neighbours[:count], views, strict=False)]
            assert ours == [candidate[:2] for candidate in entry["candidates"]]
            angles = np.reshape([candidate[2:] for candidate in entry["candidates"]], (-1, 2))
            np.testing.assert_allclose(wrap(directions[:count] - angles), 0, atol=1e-4)
            np.testing.assert_allclose(graphs.position_N3[node], entry["position"], atol=1e-4)


def test_start_poses_snap_as_the_simulators_do(real_root):
    starts = np.array(json.loads((real_root / "expected" / "candidates.json").read_text())["starts"])
    assert nearest_view(starts[:, 0], starts[:, 1]).tolist() == starts[:, 4].tolist()


@given(st.integers(0, 10_000))
def test_routes_match_networkx(seed):
    house, graph = random_house(seed), nx.Graph()
    for a, b in np.argwhere(house.joined_NN).tolist():
        graph.add_edge(a, b, weight=math.dist(house.position_N3[a], house.position_N3[b]))
    lengths, paths = nx.single_source_dijkstra(graph, 3)
    for goal in range(len(house)):
        assert house.distance_NN[3, goal] == pytest.approx(lengths[goal])
        assert house.shortest_route(3, goal) == paths[goal]


@pytest.mark.parametrize(
    ("split", "count"), [("train", 14_039), ("val_seen", 1021), ("val_unseen", 2349), ("test", 4173)]
)
def test_r2r_loads_as_published(real_data, split, count):
    episodes = read_episodes(real_data, "r2r", split)
    assert len(episodes) == count and has_goals(episodes) == (split != "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_graph_reads_the_same_however_it_was_saved(tmp_path, encoding):
    house = random_house(0)
    text = json.dumps(msgspec.to_builtins(connectivity_entries(house)), indent=1).replace("\n", "\r\n")
    (tmp_path / "graph.json.gz").write_bytes(gzip.compress(text.encode(encoding)))
    read = read_house("house", tmp_path / "graph.json.gz")
    assert (read.joined_NN == house.joined_NN).all() and (read.position_N3 == house.position_N3).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entries: entries[0].pop("pose"), "pose"),
        (lambda entries: entries[0]["unobstructed"].pop(), "one flag for each"),
        (lambda entries: entries[0]["unobstructed"].__setitem__(1, False), "one-way"),
        (lambda entries: entries[0].update(image_id="v1"), "twice"),
        (lambda entries: entries[0]["pose"].__setitem__(3, math.nan), "finite"),
    ],
)
def test_a_wrong_graph_is_named(tmp_path, damage, message):
    entries = msgspec.to_builtins(connectivity_entries(random_house(0)))
    damage(entries)
    (tmp_path / "graph.json").write_text(json.dumps(entries))
    with pytest.raises(UserError, match=f"graph.json.*{message}"):
        read_house("house", tmp_path / "graph.json")
