"""Turning options that several commands share into settings."""

import os
from argparse import Namespace
from typing import Any

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.idle import asked_for, idle_in_training, refuse_idle, unread_overrides
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT, flatten, load_config, parse_overrides
from habitat_sdb.configs.paths import absolute
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.locating import locate


def experiment_config(experiment: str, arguments: Namespace) -> Config:
    return located(load_config(experiment, getattr(arguments, "overrides", [])), arguments)


def training_config(experiment: str, arguments: Namespace) -> Config:
    config = experiment_config(experiment, arguments)
    overrides = flatten(parse_overrides(arguments.overrides))
    refuse_idle(idle_in_training(config), overrides | asked_for(config))
    refuse_idle(unread_overrides(config), overrides)
    return config


def located(config: Config, arguments: Namespace) -> Config:
    return locate(config.with_changes({"data.roots": data_folders(arguments) or config.data.roots}))


def data_folders(arguments: Namespace) -> list[str]:
    """Those of --data. A missing one would otherwise go unnoticed beside one that has the files."""
    roots = [absolute(root) for root in getattr(arguments, "data", None) or ()]
    for root in roots:
        if not os.path.isdir(root):
            raise UserError(f"--data {root} is not a folder. Check its name.")
    return roots


def leading_experiment(arguments: Namespace) -> str:
    """For commands whose experiment is optional: takes it off the front of the settings."""
    named = arguments.overrides and "=" not in arguments.overrides[0]
    return arguments.overrides.pop(0) if named else DEFAULT_EXPERIMENT


def evaluation_changes(arguments: Namespace) -> dict[str, Any]:
    changes = parse_overrides(arguments.overrides)
    if roots := data_folders(arguments):
        if not isinstance(changes.setdefault("data", {}), dict):
            raise UserError("data is a section. Set a key in it, such as data.annotations, or use --data alone.")
        changes["data"]["roots"] = roots
    return changes
