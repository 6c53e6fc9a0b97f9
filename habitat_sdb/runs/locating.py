"""Making a config fit to be stored: complete, and the same from any directory."""

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import flatten, to_settings
from habitat_sdb.configs.paths import pin_paths
from habitat_sdb.configs.policies import NavGptConfig
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import default_roots


def locate(config: Config) -> Config:
    if config.vision.houses != "demo":
        config.data.roots = config.data.roots or default_roots()
    if isinstance(config.policy, NavGptConfig):
        from habitat_sdb.policies.navgpt.prompt import read_template

        config.policy.prompt = read_template(config.policy.prompt)
    for key, value in flatten(to_settings(pin_paths(config))).items():
        if "${" in str(value):
            raise UserError(
                f"{key} holds ${{, which a stored run may not: {value}. Reach it by a link of another name."
            )
    return config
