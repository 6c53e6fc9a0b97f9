"""Data folders whose houses are hallways of five viewpoints, v0 to v4, two metres apart."""

import json

import numpy as np

from habitat_sdb.common.files import write_json
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House, connectivity_entries
from habitat_sdb.vision.feature_files import write_feature_file

VIEWPOINTS = [f"v{index}" for index in range(5)]


def write_hallways(root, *scans):
    position = np.array([[0, 2.0 * index, 1.5] for index in range(5)])
    joined = np.abs(np.arange(5)[:, None] - np.arange(5)) == 1
    for scan in scans or ["hall"]:
        write_graph(root, House(scan, VIEWPOINTS, position, joined))
    return DataFolder(DataConfig([str(root)]))


def write_graph(root, house):
    write_json(root / "connectivity" / f"{house.scan}_connectivity.json", connectivity_entries(house))


def write_features(file, scans, value=1.0, width=8):
    rows = [(scan, viewpoint, np.full((36, width), value)) for scan in scans for viewpoint in VIEWPOINTS]
    write_feature_file(file, rows, (640, 480, 60), {})


def path_record(path_id=1, scan="hall", length=5, **fields):
    record = {"path_id": path_id, "scan": scan, "path": VIEWPOINTS[:length], "heading": 0.0}
    return record | {"instructions": [f"Walk to door {path_id}."]} | fields


def continuous(points, **instruction):
    """Returns a file of VLN-CE's with one episode, through these points of the floor."""
    instruction["instruction_text"] = "Go."
    episode = {"trajectory_id": 1, "scene_id": "mp3d/hall/hall.glb", "instruction": instruction}
    positions = [[x, 0, -y] for x, y in points]
    episode |= {"start_position": positions[0], "start_rotation": [0, 0, 0, 1], "reference_path": positions}
    return {"instruction_vocab": {"word2idx_dict": {"language": 1, "dialog": 2}}, "episodes": [episode]}


def write(file, content):
    """Writes JSON, or JSON Lines where the name says so."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = content if file.suffix == ".jsonl" else [content]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file
