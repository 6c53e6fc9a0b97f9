"""Prints how well found graphs cover generated houses: python -m tests.scans.coverage SEED --data DIR [--data DIR]."""

import argparse
from pathlib import Path

import numpy as np

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import open_data
from habitat_sdb.scans.survey import Survey
from habitat_sdb.scans.upright import find_upright
from habitat_sdb.vision.meshes.formats import read_mesh
from tests.scans.scanned import Y_UP, crossings, roughened, share_covered, true_floor, turn, two_storeys


def measured(triangles, floor, seed=None):
    """Finds a graph in the mesh or, given a seed, in a turned, Y-up and roughened copy, and checks it on the mesh."""
    turned = turn(0 if seed is None else 31 + 37 * seed)
    mesh = triangles if seed is None else roughened(triangles @ turned.T, seed) @ Y_UP.T
    upright = find_upright(mesh, Path("scan"), None, None)
    assert (upright.up, upright.tilt_deg) == ("z" if seed is None else "y", 0)
    house = Survey("home", (mesh @ upright.turn_33).astype(np.float32), Path("scan")).house()
    position = house.position_N3 @ turned
    starts, ends = position[np.argwhere(np.triu(house.joined_NN)).T]
    return {
        "position": position,
        "starts": starts,
        "ends": ends,
        "edges": len(starts),
        "crossings": crossings(triangles, starts, ends),
        "covered": share_covered(floor, position - [0, 0, 1.5]),
        "length": np.linalg.norm(ends - starts, axis=1).mean(),
        "neighbours": 2 * len(starts) / len(house),
    }


def houses(roots):
    yield "two storeys", *two_storeys()
    for dataset, kind in (("demo", "demo"), ("r2r", "stand_ins")):
        data = open_data(DataConfig(roots=roots), dataset)
        for scan in sorted({episode.scan for episode in read_episodes(data, dataset, "val_unseen")}):
            triangles = np.concatenate([surface.corners_T33 for surface in read_mesh(data.scene(kind, scan)).surfaces])
            yield scan, triangles.astype(float), true_floor(data.house(scan))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("seed", type=int)
    parser.add_argument("--data", action="append", default=[])
    arguments = parser.parse_args()
    for name, triangles, floor in houses(arguments.data):
        for form, seed in (("clean", None), ("rough", arguments.seed)):
            found = measured(triangles, floor, seed)
            figures = (f"{key} {value:.4g}" for key, value in found.items() if np.isscalar(value))
            print(name, form, *figures, sep="\t", flush=True)
