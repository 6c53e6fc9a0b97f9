"""Hydra structured configs for our parts of Habitat."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import habitat
from habitat.config import default_structured_configs as stock
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.configs.habitat import habitat_yaml
from habitat_sdb.configs.loading import Overrides, load_config, own_hydra
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.envs.metrics import SCORE_KEYS
from habitat_sdb.envs.observation import SENSOR_UUIDS, TEXT_UUIDS


@dataclass
class GraphDatasetConfig(stock.DatasetConfig):
    type: str = "GraphVLN-v0"
    benchmark: BenchmarkConfig = field(default_factory=BenchmarkConfig)
    data: DataConfig = field(default_factory=DataConfig)
    episodes: int | None = None


@dataclass
class GraphSimulatorConfig(stock.SimulatorConfig):
    type: str = "GraphSim-v0"
    agents: dict[str, stock.AgentConfig] = field(default_factory=lambda: {"main_agent": stock.AgentConfig()})
    device: str = "auto"
    data: DataConfig = field(default_factory=DataConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
    training: bool = False  # Whether vision.augment applies.


def _sensors() -> dict[str, Any]:
    sensors = {uuid: {"type": "GraphObservationSensor"} for uuid in SENSOR_UUIDS}
    return {uuid: {"type": "GraphTextSensor"} for uuid in TEXT_UUIDS} | sensors


def _measures() -> dict[str, Any]:
    scores = {key: {"type": "GraphScore"} for key in SCORE_KEYS}
    return {**scores, "progress": {"type": "GraphProgress"}, "success": {"type": "GraphSuccess"}}


@dataclass
class GraphTaskConfig(stock.TaskConfig):
    type: str = "GraphVLN-v0"
    reward_measure: str | None = "progress"
    success_measure: str | None = "success"
    spl_by_described_path: bool = False
    count_turns: bool = False
    soon_as_published: bool = False
    features_on_demand: bool = False  # Whether features are left out of the keys, so that no encoder is opened.
    # The entries are untyped, so that a sensor or measure can bring any settings.
    actions: dict[str, Any] = field(default_factory=lambda: {"move": {"type": "GraphMoveAction"}})
    lab_sensors: dict[str, Any] = field(default_factory=_sensors)
    measurements: dict[str, Any] = field(default_factory=_measures)


for _group, _name, _schema in (
    ("dataset", "graph_vln", GraphDatasetConfig),
    ("simulator", "graph", GraphSimulatorConfig),
    ("task", "graph_vln", GraphTaskConfig),
):
    ConfigStore.instance().store(_name, _schema, group=f"habitat/{_group}", package=f"habitat.{_group}")


@contextmanager
def habitat_file(config: Config, split: str | None = None) -> Iterator[str]:
    """Gives a config file for the length of the block, since Habitat's entry points take only paths."""
    with tempfile.TemporaryDirectory() as folder, own_hydra():
        path = Path(folder, "habitat.yaml")
        path.write_text(habitat_yaml(config, split), "utf-8")
        try:
            yield str(path)
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"Habitat refuses a setting under `habitat`: {' '.join(str(error).split())}") from error


def habitat_config(
    experiment: Config | str | Path = "demo", overrides: Overrides = (), split: str | None = None
) -> DictConfig:
    """Returns a config for habitat.Env and the gym wrapper, from a Config, an experiment's name or a YAML file."""
    config = experiment if isinstance(experiment, Config) else load_config(experiment, overrides)
    with habitat_file(config, split) as path:
        return habitat.get_config(path)
