"""Vision-and-language navigation in Habitat.

Importing this package is cheap. It registers its task with Habitat when `habitat` is imported, before or after.
"""

import importlib
from typing import Any

from habitat_sdb.common import habitat_import

__version__ = "0.3.0"

# Loaded on first use, since each brings in PyTorch or Habitat.
_EXPORTS = {
    "CheckpointAgent": "runs.agent",
    **dict.fromkeys(("Evidence", "HeadOutput", "Instruction", "Policy"), "policies.base"),
    "NavigationTask": "trainers.navigation",
    "Trainer": "configs.trainers",
    "TrainingTask": "trainers.task",
    "PolicyConfig": "configs.policies",
    "UserError": "common.errors",
    "habitat_config": "envs.habitat.schemas",
    "load_config": "configs.loading",
    "register_aggregator": "common.plugins",
    "register_cue": "common.plugins",
    "register_loss_term": "common.plugins",
    "register_policy": "configs.policies",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


habitat_import.install(
    {"habitat": f"{__name__}.envs.habitat.registration", "habitat_baselines": f"{__name__}.trainers.baselines"}
)
