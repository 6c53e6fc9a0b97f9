"""Making the paths in a config absolute, so that a run can be resumed and evaluated from any directory."""

import os
from collections.abc import Callable

from habitat_sdb.configs.datasets import names_a_file
from habitat_sdb.configs.schema import Config

# Each of these may also be a name in a data folder or on the hub.
_FILES = {
    "vision": ("object_names",),
    "policy": ("image_dictionary", "text_dictionary", "front_dictionary", "qformer", "bert"),
    "reasoning": ("train", "validation"),
}
_FOLDERS = {"vision": ("encoder",), "policy": ("tokenizer", "bert", "blip", "language_model")}
_BUILT_IN = ("demo", "colours")


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def absolute_split(split: str) -> str:
    return _absolute_if(os.path.isfile, split) if names_a_file(split) else split


def pin_paths(config: Config) -> Config:
    data = config.data
    benchmark = config.benchmark
    vision = config.vision
    data.roots = list(map(absolute, data.roots))
    for name, location in vars(data).items():
        if isinstance(location, str):
            setattr(data, name, absolute(location))
    benchmark.train_split = absolute_split(benchmark.train_split)
    benchmark.validation_splits = list(map(absolute_split, benchmark.validation_splits))
    benchmark.augmented = benchmark.augmented and absolute_split(benchmark.augmented)
    if vision.stored:
        vision.source = _absolute_if(os.path.isfile, vision.source)
    if vision.stored_objects:
        vision.objects = _absolute_if(os.path.isfile, str(vision.objects))
    for exists, sections in ((os.path.isfile, _FILES), (os.path.isdir, _FOLDERS)):
        for section, names in sections.items():
            _pin(getattr(config, section), names, exists)
    config.train.init = config.train.init and absolute(config.train.init)
    config.back_translation.speaker = config.back_translation.speaker and absolute(config.back_translation.speaker)
    return config


def _pin(section: object, names: tuple[str, ...], exists: Callable[[str], bool]) -> None:
    for name in names:
        if (value := getattr(section, name, None)) and value not in _BUILT_IN:
            setattr(section, name, _absolute_if(exists, value))


def _absolute_if(exists: Callable[[str], bool], path: str) -> str:
    return absolute(path) if exists(absolute(path)) else path
