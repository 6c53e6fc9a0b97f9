"""Settings that may leave this machine."""

import os
import re
from pathlib import PurePath
from typing import Any

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import from_settings, to_settings
from habitat_sdb.configs.schema import Config


def without_local_paths(config: Config) -> Config:
    """Returns the config with no data folders, and with every other absolute path cut down to its last name."""
    settings = _shortened(to_settings(config.with_changes({"data": DataConfig(), "train.wandb": None})))
    # These keys read "episodes of SPLIT", and a split may be a file.
    settings["inputs"] = {re.sub(r"(?<= of )/.*/", "", key): value for key, value in config.inputs.items()}
    return from_settings(settings)


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    return PurePath(value).name if isinstance(value, str) and os.path.isabs(value) else value
