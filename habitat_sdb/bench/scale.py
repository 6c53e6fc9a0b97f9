"""How long a run of ScaleVLN's size takes to start, and in how much memory. All its inputs are generated."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from habitat_sdb.bench.measuring import Result
from habitat_sdb.bench.processes import workspace
from habitat_sdb.common.files import write_json
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.data.houses import House, connectivity_entries
from habitat_sdb.vision.feature_files import write_feature_file

_EXPERIMENT = "duet_scalevln_r2r"
# Each house is a square grid of viewpoints.
_SIDE = 13
_SPACING_M = 2.2
_PATHS = 500
# The features are narrow, since the figures are for all else.
_FEATURE_WIDTH = 4
_INSTRUCTION = (
    "walk past the dining table and turn left into the hallway . go through the second door on the right and stop "
    "next to the bed in room {} ."
)
_TOKEN_IDS = list(range(2000, 2032))


def time_scale(config: Config, episodes: int = 5_000_000, houses: int = 1200) -> Iterator[tuple[str, Result]]:
    """Yields the cost of starting with an empty cache and then with a full one.

    The demo's small agent runs to the end of one iteration on each set. The paper's stops before its first.
    """
    experiment = load_config(_EXPERIMENT)
    generated = experiment.benchmark.mix["generated"]
    shared = ["benchmark.validation_splits=[]", "--data", "data"]
    small = ["demo", "benchmark=r2r", "vision.houses=matterport3d", f"vision.source={experiment.vision.source}"]
    small += [f"benchmark.mix.generated.{key}={value}" for key, value in vars(generated).items() if value]
    small += ["train.iterations=2", *shared]
    with workspace(config) as space:
        _write_data(space.folder / "data", experiment, episodes, houses)
        for name in ("scale_cold", "scale_warm"):
            yield from space.run(["habitat_sdb", "train", *small, "--out", name]).results(name)
        paper = ["habitat_sdb", "train", _EXPERIMENT, *shared, "--out", "paper"]
        yield from space.run(paper, until="paper/metrics.jsonl").results("scale_warm_paper_size")


def _write_data(root: Path, experiment: Config, episodes: int, houses: int) -> None:
    """Writes graphs, episodes and features under the names that the experiment reads."""
    generated = experiment.benchmark.mix["generated"]
    rng = np.random.default_rng(0)
    scans = [f"{number:05d}-generated00" for number in range(houses)]
    for scan in scans:
        house = _grid_house(scan, rng)
        write_json(root / "connectivity" / f"{scan}_connectivity.json", connectivity_entries(house))
    # All houses have the same edges and names, so one house's paths serve for all.
    routes = (house.shortest_route(*rng.integers(len(house), size=2).tolist()) for _ in range(_PATHS))
    paths = [[house.viewpoints[index] for index in route[:7]] for route in routes if len(route) > 3]
    annotations = root / "datasets" / "r2r"
    _write_episodes(annotations / "R2R_train.json", scans[:1], paths, len(paths))
    _write_episodes(annotations / str(generated.split), scans, paths, episodes)
    features_VD = rng.random((VIEWS, _FEATURE_WIDTH))
    for name, own in ((experiment.vision.source, scans[:1]), (str(generated.source), scans)):
        rows = ((scan, viewpoint, features_VD) for scan in own for viewpoint in house.viewpoints)
        write_feature_file(root / "features" / name, rows, experiment.vision.camera, {})


def _grid_house(scan: str, rng: np.random.Generator) -> House:
    grid_N2 = np.argwhere(np.ones((_SIDE, _SIDE)))
    position_N3 = np.insert(grid_N2 * _SPACING_M + rng.uniform(-0.5, 0.5, grid_N2.shape), 2, 1.5, axis=1)
    joined_NN = np.abs(grid_N2[:, None] - grid_N2).sum(-1) == 1
    return House(scan, [f"{index:06d}" for index in range(len(grid_N2))], position_N3, joined_NN)


def _write_episodes(file: Path, scans: list[str], paths: list[list[str]], count: int) -> None:
    """Writes one JSON list, a record at a time. Each has one instruction and its token ids."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        for number in range(count):
            record = {
                "path_id": number,
                "scan": scans[number % len(scans)],
                "path": paths[number % len(paths)],
                "heading": number % 628 / 100,
                "instructions": [_INSTRUCTION.format(number)],
                "instr_encodings": [_TOKEN_IDS],
            }
            stream.write((b"," if number else b"[") + msgspec.json.encode(record))
        stream.write(b"]")
