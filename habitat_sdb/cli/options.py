"""Turning the options that several commands share into settings."""

import os
from argparse import Namespace
from typing import Any

from habitat_sdb.api import settings
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT
from habitat_sdb.configs.schema import Config


def experiment_config(experiment: str, arguments: Namespace) -> Config:
    return settings.config_of(experiment, getattr(arguments, "overrides", []), data_folders(arguments))


def training_config(experiment: str, arguments: Namespace) -> Config:
    return settings.config_to_train(experiment, arguments.overrides, data_folders(arguments))


def located(config: Config, arguments: Namespace) -> Config:
    return settings.with_data(config, data_folders(arguments))


def data_folders(arguments: Namespace) -> list[str]:
    """Returns the absolute paths of --data."""
    return settings.data_roots(getattr(arguments, "data", None))


def leading_experiment(arguments: Namespace) -> str:
    """Takes an optional experiment off the front of the settings, and returns it or the default one."""
    named = arguments.overrides and "=" not in arguments.overrides[0]
    return arguments.overrides.pop(0) if named else DEFAULT_EXPERIMENT


def evaluation_changes(arguments: Namespace) -> dict[str, Any]:
    return settings.changes_to_run(arguments.overrides, data_folders(arguments))


def is_first_process() -> bool:
    """Whether this is the process that prints the results of a job with several ranks."""
    return int(os.environ.get("RANK", 0)) == 0 or int(os.environ.get("WORLD_SIZE", 1)) == 1
