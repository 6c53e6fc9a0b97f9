"""Making the paths in a config absolute, so that a run can be resumed and evaluated from any directory."""

import os
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

from habitat_sdb.common.hub import is_hub_name
from habitat_sdb.configs.data import TrainingSet
from habitat_sdb.configs.datasets import names_a_file
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.vision import FEATURE_SUFFIXES

_BUILT_IN = ("demo", "colours")
WEIGHT_SUFFIXES = (".pth", ".ckpt")


def absolute(path: str) -> str:
    """Returns the absolute path, or a name on the Hugging Face Hub as it is."""
    return path if is_hub_name(path) else os.path.abspath(os.path.expanduser(path))


def absolute_split(split: str) -> str:
    """Returns the absolute path of a split that names a file from here, and any other split as it is."""
    return _absolute_if(os.path.isfile, split) if names_a_file(split) else split


def pin_paths(config: Config) -> Config:
    """Returns the config with every path absolute. A name in a data folder or on the hub stays as it is."""
    benchmark = config.benchmark
    vision = config.vision
    pinned: dict[str, Any] = {
        "data.roots": list(map(absolute, config.data.roots)),
        "benchmark.train_split": absolute_split(benchmark.train_split),
        "benchmark.validation_splits": list(map(absolute_split, benchmark.validation_splits)),
        "benchmark.augmented": benchmark.augmented and absolute_split(benchmark.augmented),
        "benchmark.mix": {name: _pinned_set(training_set) for name, training_set in benchmark.mix.items()},
        "train.init": config.train.init and absolute(config.train.init),
        "back_translation.speaker": config.back_translation.speaker and absolute(config.back_translation.speaker),
    }
    for name, location in vars(config.data).items():
        if isinstance(location, str):
            pinned[f"data.{name}"] = absolute(location)
    if vision.stored:
        pinned["vision.source"] = _absolute_if(os.path.exists, vision.source)
    if vision.stored_objects:
        pinned["vision.objects"] = _absolute_if(os.path.exists, str(vision.objects))
    for kind, exists in (("file_keys", os.path.isfile), ("folder_keys", os.path.isdir)):
        for key in config.keys_of(kind):
            value = pinned.get(key, attrgetter(key)(config))
            if value and value not in _BUILT_IN:
                pinned[key] = _absolute_if(exists, value)
    for key in config.keys_of("file_keys"):
        if str(pinned.get(key)).endswith(WEIGHT_SUFFIXES):
            pinned[key] = _among_pretrained(pinned[key], pinned["data.roots"])
    return config.with_changes(pinned)


def _pinned_set(training_set: TrainingSet) -> TrainingSet:
    changes = {"split": training_set.split and absolute_split(training_set.split)}
    if training_set.source and training_set.source.lower().endswith(FEATURE_SUFFIXES):
        changes["source"] = _absolute_if(os.path.isfile, training_set.source)
    return training_set.with_changes(changes)


def _among_pretrained(name: str, roots: list[str]) -> str:
    """Returns the path of a weights file that lies where the reference codebases keep it, or else `name`."""
    for root in roots:
        for folder in (Path(root, "pretrained"), Path(root, "datasets", "pretrained")):
            for place in (folder, *sorted(folder.glob("*"))):
                if os.path.isfile(place / name):
                    return str(place / name)
    return name


def _absolute_if(exists: Callable[[str], bool], path: str) -> str:
    return absolute(path) if exists(absolute(path)) else path
