"""The settings that bear on the evaluation of a user's agent."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import flatten, is_under, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.unused import refuse_unused, unused_in_evaluation
from habitat_sdb.data.predictions import MAX_TRAJECTORY_STEPS

STEP_LIMIT_KEY = "habitat.environment.max_episode_steps"
DEFAULT_STEP_LIMIT = 100
_PICTURE_KEYS = ("houses", "source", "renderer", "width", "height", "vfov_deg", "blank")
_FEATURE_KEYS = ("encoder", "crop", "projected", "objects", "object_names", "tune")
# These decide what an agent meets and how it is scored.
_DECIDING = (
    *("benchmark.name", "benchmark.shuffle_instructions", "protocol", "habitat"),
    *(f"vision.{key}" for key in (*_PICTURE_KEYS, *_FEATURE_KEYS)),
)
# These choose the episodes or suit the machine.
_ALSO_READ = (
    *("benchmark.languages", "eval.episodes", "data", "device", "plugins"),
    *("vision.scene_memory_gb", "vision.compile", "vision.checksum"),
)


def refuse_unread(config: Config, overrides: Mapping[str, Any]) -> None:
    """Refuses a user's setting that only training or a checkpoint would read."""
    for key in flatten(overrides):
        if key == "policy.max_steps":
            raise UserError(f"{key} has no effect on your own agent. Limit its steps with {STEP_LIMIT_KEY}.")
        if key not in ("benchmark", "vision") and not is_under(key, (*_DECIDING, *_ALSO_READ)):
            raise UserError(f"{key} has no effect on your own agent. Leave it out.")
    refuse_unused(unused_in_evaluation(config), overrides)


def for_agent(config: Config) -> Config:
    """Returns the config with a step limit, and with features left to be made if the agent reads them."""
    limited = OmegaConf.merge({"environment": {"max_episode_steps": DEFAULT_STEP_LIMIT}}, config.habitat)
    limit = limited.environment.max_episode_steps
    if not (isinstance(limit, int) and 0 < limit < MAX_TRAJECTORY_STEPS):
        raise UserError(f"{STEP_LIMIT_KEY} must be 1 to {MAX_TRAJECTORY_STEPS - 1:,}, not {limit}.")
    settings = OmegaConf.merge(limited, {"task": {"features_on_demand": True}})
    return config.with_changes({"habitat": OmegaConf.to_container(settings), "vision.augment": False})


def added_sensors(config: Config) -> list[str]:
    """Returns the types of the sensors that a user added, since some of Habitat's tell an agent where the goal is."""
    settings = flatten(config.habitat)
    return [str(value) for key, value in settings.items() if key.endswith(".type") and "_sensors." in key]


def deciding_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that all results in one folder must share, with a digest of each plug-in."""
    settings = {key: value for key, value in flatten(to_settings(config)).items() if is_under(key, _DECIDING)}
    for name in config.plugins:
        file = getattr(sys.modules.get(name), "__file__", None)
        settings[f"plug-in {name}"] = file and digest(Path(file).read_bytes())
    return settings
