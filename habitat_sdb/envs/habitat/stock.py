"""Which of Habitat's own sensors and measures work on a graph, and how they fit beside ours in a task's config."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, cast

import habitat
from habitat.config import default_structured_configs as stock
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from habitat_sdb.common.errors import UserError, did_you_mean
from habitat_sdb.envs.observation import FEATURE_UUIDS

# Each of these tables gives a part's uuid and its config class.
_SENSORS = {
    "GPSSensor": ("gps", stock.GPSSensorConfig),
    "CompassSensor": ("compass", stock.CompassSensorConfig),
    "HeadingSensor": ("heading", stock.HeadingSensorConfig),
    "InstructionSensor": ("instruction", stock.InstructionSensorConfig),
    "PointGoalSensor": ("pointgoal", stock.PointGoalSensorConfig),
    "PointGoalWithGPSCompassSensor": ("pointgoal_with_gps_compass", stock.PointGoalWithGPSCompassSensorConfig),
    "ImageGoalSensor": ("imagegoal", stock.ImageGoalSensorConfig),
}
# Habitat wants a measure listed after those that it reads, so the order matters.
_MEASURES = {
    "DistanceToGoal": ("distance_to_goal", stock.DistanceToGoalMeasurementConfig),
    "Success": ("success", stock.SuccessMeasurementConfig),
    "SPL": ("spl", stock.SPLMeasurementConfig),
    "SoftSPL": ("soft_spl", stock.SoftSPLMeasurementConfig),
    "DistanceToGoalReward": ("distance_to_goal_reward", stock.DistanceToGoalRewardMeasurementConfig),
    "Collisions": ("collisions", stock.CollisionsMeasurementConfig),
    "NumStepsMeasure": ("num_steps", stock.NumStepsMeasurementConfig),
    "TopDownMap": ("top_down_map", stock.TopDownMapMeasurementConfig),
}
_READ_THE_DISTANCE = {"Success", "SPL", "SoftSPL", "DistanceToGoalReward"}
_GOAL_SENSORS = {"PointGoalSensor", "PointGoalWithGPSCompassSensor", "ImageGoalSensor"}
_NEED_GOALS = {"DistanceToGoal", *_READ_THE_DISTANCE, *_GOAL_SENSORS}


def with_stock_defaults(name: str, entry: Mapping[str, Any], schema: type) -> DictConfig:
    """Returns an entry with the settings that it leaves out taken from Habitat's config class."""
    known = [field.name for field in fields(schema)]
    for key in entry:
        if key not in (*known, "uuid"):
            remedy = did_you_mean(key, known) or f"It has {', '.join(known)}."
            raise UserError(f"{name} ({entry['type']}) has no setting {key}. {remedy}")
    config = OmegaConf.structured(schema)
    try:
        config.merge_with({key: entry[key] for key in entry if key != "uuid"})
    except OmegaConfBaseException as error:
        raise UserError(f"Bad value for {name}.{error.full_key}: {str(error).splitlines()[0]}.") from error
    completed = OmegaConf.create(OmegaConf.to_container(config))
    assert isinstance(completed, DictConfig)
    if "uuid" in entry:
        completed.uuid = entry["uuid"]
    return completed


def complete_task_config(config: DictConfig, with_goals: bool) -> DictConfig:
    """Returns a copy of the task's config that Habitat can build, or refuses the part that cannot work."""
    registry = habitat.registry
    settings = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    _entries(settings["actions"], registry.get_task_action, {}, with_goals)
    sensors = _entries(settings["lab_sensors"], registry.get_sensor, _SENSORS, with_goals)
    if settings["features_on_demand"] or "features" not in sensors:
        sensors = {uuid: entry for uuid, entry in sensors.items() if uuid not in FEATURE_UUIDS}

    measures = _entries(settings["measurements"], registry.get_measure, _MEASURES, with_goals)
    if any(entry["type"] in _READ_THE_DISTANCE for entry in measures.values()):
        measures.setdefault("distance_to_goal", OmegaConf.structured(stock.DistanceToGoalMeasurementConfig))
    if "top_down_map" in measures and measures["top_down_map"]["type"] == "TopDownMap":
        measures["top_down_map"].type = "GraphTopDownMap"
        measures["top_down_map"].draw_shortest_path &= with_goals
    if any(entry["type"] in _MEASURES for entry in measures.values()):
        measures = {uuid: measures[uuid] for uuid, _ in _MEASURES.values() if uuid in measures} | measures

    return OmegaConf.create(settings | {"lab_sensors": sensors, "measurements": measures})


def _entries(
    entries: dict[str, Any], find: Callable[[str], Any], supported: Mapping[str, tuple[str, type]], with_goals: bool
) -> dict[str, Any]:
    """Returns the checked entries. A stock part is filed under its uuid, and replaces ours of that name."""
    own = {}
    stock_parts = {}
    for name, entry in entries.items():
        kind = entry.get("type") if isinstance(entry, dict) else None
        part = find(kind) if kind else None
        if kind is None:
            raise UserError(f"The task's entry {name} has no type. Set {name}.type.")
        if part is None:
            raise UserError(f"{name}'s type {kind} is not registered. Add plugins=[its_module].")
        if kind in _NEED_GOALS and not with_goals:
            raise UserError(f"{name} ({kind}) needs goals, which a test split holds back. Leave it out.")
        if kind in supported:
            uuid, schema = supported[kind]
            stock_parts[entry.get("uuid", uuid)] = with_stock_defaults(name, entry, schema)
        elif part.__module__.startswith("habitat."):
            remedy = f"Those of Habitat's that can are {', '.join(supported)}." if supported else "Leave it out."
            raise UserError(f"{name} ({kind}) cannot work on a navigation graph. {remedy}")
        elif part.__module__.startswith("habitat_sdb.") and len(entry) > 1:
            key = next(key for key in entry if key != "type")
            remedy = "vision.width and vision.height set its size." if "Panorama" in kind else "Check its type."
            raise UserError(f"{name} ({kind}) has no setting {key}. {remedy}")
        else:
            own[name] = entry
    return own | stock_parts
