import gzip
import json
import re
import sys
from pathlib import Path

import pytest

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.datasets import REGISTERED
from habitat_sdb.data.benchmarks.registry import READERS
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import open_data
from tests.data.hallways import write, write_hallways

OPTIONS = ["--dataset", "demo", "--split", "val_seen"]


@pytest.fixture
def perfect():
    data = open_data(DataConfig(), "demo")
    return [
        {"instr_id": e.instr_id, "trajectory": [[data.house(e.scan).viewpoints[index], 0, 0] for index in e.path]}
        for e in read_episodes(data, "demo", "val_seen")
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rows: rows[0]["trajectory"].pop(1), "which are not connected"),
        (lambda rows: rows[0]["trajectory"].pop(0), "does not begin at its start"),
        (lambda rows: rows[0]["trajectory"].clear(), "does not begin at its start"),
        (lambda rows: rows[0]["trajectory"].append(["cellar", 0, 0]), "cellar, which is not a viewpoint"),
        (lambda rows: rows[0]["trajectory"].extend(rows[0]["trajectory"][-1:] * 10_000), "limit of 10,000"),
        (lambda rows: rows.pop(), "misses 1 of"),
        (lambda rows: rows.append(rows[0]), "appears twice"),
        (lambda rows: rows[0].update(instr_id="x"), "not in this split: x"),
        (lambda rows: rows[0].pop("trajectory"), "needs `instr_id` and `trajectory`"),
    ],
)
def test_a_wrong_prediction_is_named(perfect, tmp_path, refused, damage, message):
    damage(perfect)
    (tmp_path / "p.json").write_text(json.dumps(perfect))
    assert message in refused("score", tmp_path / "p.json", *OPTIONS)


@pytest.mark.parametrize("content", [b"", b'[{"instr_id": "0_0", "traj', b"\x1f\x8b\x08\xff", b"[" * 100_000])
def test_a_broken_file_is_named(tmp_path, refused, content):
    for name in ("p.json", "p.json.gz"):
        (tmp_path / name).write_bytes(content)
        assert f"{name} is truncated or is not JSON" in refused("score", tmp_path / name, *OPTIONS)


def test_partial_scores_what_is_there_and_the_input_is_safe(perfect, tmp_path, cli, refused):
    file = tmp_path / "p.json"
    file.write_text(json.dumps(perfect[:3]))
    scores = json.loads(cli("score", file, *OPTIONS, "--partial", "--json")[1])
    assert (scores["episodes"], scores["spl"]) == (3, pytest.approx(1))
    assert "would overwrite" in refused("score", file, *OPTIONS, "--partial", "--per-episode", file)


def test_the_manuals_reader_is_found_in_the_current_folder_and_its_faults_are_named(
    tmp_path, monkeypatch, cli, refused
):
    manual = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text()
    (tmp_path / "my_errands.py").write_text(re.search(r"(?s)# my_benchmark.py(.*?)```", manual)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    # This has the registration undone when the test ends.
    monkeypatch.setitem(REGISTERED, "errands", "r2r")
    write_hallways(tmp_path)
    file = write(
        tmp_path / "datasets/errands/val.json.gz",
        [{"id": 1, "house": "hall", "viewpoints": ["v0", "v1"], "messages": ["Go."]}],
    )
    file.write_bytes(gzip.compress(file.read_bytes()))
    write(tmp_path / "p.json", [{"instr_id": "1_0", "trajectory": ["v0", "v1"]}])
    command = ["score", "p.json", "--dataset", "errands", "--split", "val", "--data", ".", "--json", "--plugins"]
    assert "leave out .py" in refused(*command, "my_errands.py")
    assert json.loads(cli(*command, "my_errands")[1])["spl"] == 1
    file.write_bytes(gzip.compress(b"[{}]"))
    assert re.search(r"errands cannot read .*KeyError: 'id' \(my_errands.py, line", refused(*command, "my_errands"))
    monkeypatch.setitem(READERS, "errands", lambda file: None)
    assert "plug-in errands returned None" in refused(*command, "my_errands")
