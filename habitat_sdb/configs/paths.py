"""Making the paths in a config absolute, so that a run can be resumed and evaluated from any directory."""

import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from habitat_sdb.configs.datasets import names_a_file
from habitat_sdb.configs.schema import Config

_BUILT_IN = ("demo", "colours")


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def absolute_split(split: str) -> str:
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
        "train.init": config.train.init and absolute(config.train.init),
        "back_translation.speaker": config.back_translation.speaker and absolute(config.back_translation.speaker),
    }
    for name, location in vars(config.data).items():
        if isinstance(location, str):
            pinned[f"data.{name}"] = absolute(location)
    if vision.stored:
        pinned["vision.source"] = _absolute_if(os.path.isfile, vision.source)
    if vision.stored_objects:
        pinned["vision.objects"] = _absolute_if(os.path.isfile, str(vision.objects))
    for kind, exists in (("file_keys", os.path.isfile), ("folder_keys", os.path.isdir)):
        for key in config.keys_of(kind):
            value = pinned.get(key, attrgetter(key)(config))
            if value and value not in _BUILT_IN:
                pinned[key] = _absolute_if(exists, value)
    return config.with_changes(pinned)


def _absolute_if(exists: Callable[[str], bool], path: str) -> str:
    return absolute(path) if exists(absolute(path)) else path
