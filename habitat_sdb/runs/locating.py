"""Making a config fit to be stored: complete, and the same from any directory."""

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import flatten, to_settings
from habitat_sdb.configs.paths import pin_paths
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import default_roots


def locate(config: Config) -> Config:
    """Returns the config with its data folders named, its paths absolute and its policy's files read."""
    if config.vision.houses != "demo" and not config.data.roots:
        config = config.with_changes({"data.roots": default_roots()})
    config = pin_paths(config.with_changes({"policy": config.policy.with_files_read()}))
    for key, value in flatten(to_settings(config)).items():
        if "${" in str(value):
            raise UserError(
                f"{key} holds ${{, which a stored run may not: {value}. Reach it by a link of another name."
            )
    return config
