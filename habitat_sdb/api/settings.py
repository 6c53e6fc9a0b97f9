"""From an experiment, overrides and data folders to the settings that training or an evaluation uses."""

import os
import re
from collections.abc import Sequence
from typing import Any

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import PathLike
from habitat_sdb.configs.loading import Overrides, as_words, flatten, load_config, parse_overrides
from habitat_sdb.configs.paths import absolute
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.unused import non_default_settings, refuse_unused, unused_in_training, unused_overrides
from habitat_sdb.runs.locating import locate

# One data folder, or several. None stands for $HABITAT_SDB_DATA, and then ./data.
DataFolders = PathLike | Sequence[PathLike] | None
_FILLED_IN = {"vision.added", "vision.pixels", "pretrain.view_classes", "pretrain.object_classes"}


def data_roots(data: DataFolders) -> list[str]:
    """Returns the folders' absolute paths. A missing one is refused, as it would go unnoticed beside a full one."""
    folders = [data] if isinstance(data, str | os.PathLike) else data or []
    roots = [absolute(os.fspath(folder)) for folder in folders]
    for root in roots:
        if not os.path.isdir(root):
            raise UserError(f"--data {root} is not a folder. Check its name.")
    return roots


def with_data(config: Config, data: DataFolders) -> Config:
    """Returns the config with these data folders, and with every path absolute."""
    return locate(config.with_changes({"data.roots": data_roots(data) or config.data.roots}))


def config_of(experiment: PathLike, overrides: Overrides, data: DataFolders) -> Config:
    return with_data(load_config(os.fspath(experiment), overrides), data)


def config_to_train(experiment: PathLike, overrides: Overrides, data: DataFolders) -> Config:
    """Returns an experiment's config, after refusing any setting that training would not read."""
    config = config_of(experiment, overrides, data)
    given = flatten(parse_overrides(overrides))
    for key in _FILLED_IN & given.keys():
        raise UserError(f"{key} is filled in from the data, so setting it has no effect. Leave it out.")
    refuse_unused(unused_in_training(config), given | non_default_settings(config))
    refuse_unused(unused_overrides(config), given)
    return config


def changes_to_run(overrides: Overrides, data: DataFolders) -> dict[str, Any]:
    """Returns the tree of settings to lay over those of a stored run."""
    # A stored run has no groups left to choose from, and `benchmark=NAME` would replace the keys given beside it.
    changes = parse_overrides([re.sub(r"^\+?benchmark=", "benchmark.name=", word) for word in as_words(overrides)])
    roots = data_roots(data)
    if roots:
        if not isinstance(changes.setdefault("data", {}), dict):
            raise UserError("data is a section. Set a key in it, such as data.annotations, or use --data alone.")
        changes["data"]["roots"] = roots
    return changes
