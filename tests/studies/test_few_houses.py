"""The example that writes the smaller benchmarks of docs/results.md."""

import json
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "few_houses.py")


@pytest.fixture
def write(real_root, tmp_path, monkeypatch):
    def run(name, skip):
        monkeypatch.setattr(sys, "argv", [SCRIPT, str(real_root), str(tmp_path / name), f"--skip={skip}"])
        runpy.run_path(SCRIPT, run_name="__main__")
        files = [tmp_path / name / "datasets" / "r2r" / f"R2R_{split}.json" for split in ("train", "val_seen")]
        return [{(record["scan"], *record["path"]) for record in json.loads(file.read_text())} for file in files]

    return run


def houses(paths):
    return {path[0] for path in paths}


def test_held_out_paths_are_in_the_same_houses_and_a_pilot_gets_other_houses(write):
    train, val_seen = write("reported", 0)
    assert len(houses(train)) == 15 and houses(val_seen) == houses(train) and not train & val_seen
    assert not houses(write("pilot", 15)[0]) & houses(train)


@pytest.mark.parametrize("skip", [55, -5])
def test_too_few_houses_are_refused_and_nothing_is_written(skip, write, tmp_path):
    with pytest.raises(SystemExit):
        write("few", skip)
    assert not (tmp_path / "few").exists()
