"""Runs of a fraction of a second, on a few of the demo's paths."""

import json

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import open_data

BRIEF = ["train.iterations=2", "train.batch_size=2", "train.sample_weight=0", "train.schedule=constant"]
BRIEF += ["policy.max_steps=3", "benchmark.validation_splits=[val_unseen]"]


def write_data(root, start, houses=("demo00",)):
    """A data folder with three paths of each split, and of each training house, from number `start` on."""
    demo = open_data(DataConfig(), "demo")
    (folder := root / "datasets" / "demo").mkdir(parents=True, exist_ok=True)
    for split in ("train", "val_unseen", "test"):
        records = json.loads(demo.annotations("demo", split).read_text())
        groups = [[r for r in records if r["scan"] == scan] for scan in houses] if split == "train" else [records]
        kept = [record for group in groups for record in group[start : start + 3]]
        (folder / f"DEMO_{split}.json").write_text(json.dumps(kept))
    return root


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
