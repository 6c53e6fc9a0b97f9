"""Vision-and-language navigation in Habitat.

Importing this package is cheap. It registers its task with Habitat when `habitat` is imported, before or after.
"""

import importlib
from typing import TYPE_CHECKING, Any

from habitat_sdb.common import habitat_import

if TYPE_CHECKING:
    from habitat_sdb.api.adapting import adapt as adapt
    from habitat_sdb.api.evaluation import evaluate as evaluate
    from habitat_sdb.api.exporting import export as export
    from habitat_sdb.api.navigation import navigate as navigate
    from habitat_sdb.api.navigation import panorama as panorama
    from habitat_sdb.api.recording import record as record
    from habitat_sdb.api.rendering import render as render
    from habitat_sdb.api.rendering import sheet as sheet
    from habitat_sdb.api.reporting import report as report
    from habitat_sdb.api.results import Result as Result
    from habitat_sdb.api.results import Route as Route
    from habitat_sdb.api.results import Run as Run
    from habitat_sdb.api.scans import add_scan as add_scan
    from habitat_sdb.api.scoring import score as score
    from habitat_sdb.api.training import train as train
    from habitat_sdb.common.errors import UserError as UserError
    from habitat_sdb.common.plugins import register_aggregator as register_aggregator
    from habitat_sdb.common.plugins import register_cue as register_cue
    from habitat_sdb.common.plugins import register_loss_term as register_loss_term
    from habitat_sdb.common.preemption import Preempted as Preempted
    from habitat_sdb.configs.federated import register_strategy as register_strategy
    from habitat_sdb.configs.loading import load_config as load_config
    from habitat_sdb.configs.policies import PolicyConfig as PolicyConfig
    from habitat_sdb.configs.policies import register_policy as register_policy
    from habitat_sdb.configs.trainers import Trainer as Trainer
    from habitat_sdb.data.benchmarks.registry import register_benchmark as register_benchmark
    from habitat_sdb.envs.habitat.schemas import habitat_config as habitat_config
    from habitat_sdb.policies.base import Evidence as Evidence
    from habitat_sdb.policies.base import HeadOutput as HeadOutput
    from habitat_sdb.policies.base import Instruction as Instruction
    from habitat_sdb.policies.base import Policy as Policy
    from habitat_sdb.policies.checkpoint_adapter import CheckpointAdapter as CheckpointAdapter
    from habitat_sdb.policies.checkpoint_adapter import Release as Release
    from habitat_sdb.runs.agent import CheckpointAgent as CheckpointAgent
    from habitat_sdb.trainers.federated.strategy import LocalRound as LocalRound
    from habitat_sdb.trainers.federated.strategy import Strategy as Strategy
    from habitat_sdb.trainers.navigation import NavigationTask as NavigationTask
    from habitat_sdb.trainers.task import TrainingTask as TrainingTask

__version__ = "0.4.0"

# Each name's module. It is loaded on first use, since most bring in PyTorch or Habitat.
_EXPORTS = {
    "CheckpointAdapter": "policies.checkpoint_adapter",
    "CheckpointAgent": "runs.agent",
    "Evidence": "policies.base",
    "HeadOutput": "policies.base",
    "Instruction": "policies.base",
    "LocalRound": "trainers.federated.strategy",
    "NavigationTask": "trainers.navigation",
    "Policy": "policies.base",
    "PolicyConfig": "configs.policies",
    "Preempted": "common.preemption",
    "Release": "policies.checkpoint_adapter",
    "Result": "api.results",
    "Route": "api.results",
    "Run": "api.results",
    "Strategy": "trainers.federated.strategy",
    "Trainer": "configs.trainers",
    "TrainingTask": "trainers.task",
    "UserError": "common.errors",
    "adapt": "api.adapting",
    "add_scan": "api.scans",
    "evaluate": "api.evaluation",
    "export": "api.exporting",
    "habitat_config": "envs.habitat.schemas",
    "load_config": "configs.loading",
    "navigate": "api.navigation",
    "panorama": "api.navigation",
    "record": "api.recording",
    "register_aggregator": "common.plugins",
    "register_benchmark": "data.benchmarks.registry",
    "register_cue": "common.plugins",
    "register_loss_term": "common.plugins",
    "register_policy": "configs.policies",
    "register_strategy": "configs.federated",
    "render": "api.rendering",
    "report": "api.reporting",
    "score": "api.scoring",
    "sheet": "api.rendering",
    "train": "api.training",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


habitat_import.install(
    {"habitat": f"{__name__}.envs.habitat.registration", "habitat_baselines": f"{__name__}.trainers.baselines"}
)
