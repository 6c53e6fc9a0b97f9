"""Evaluating a stored checkpoint, and keeping the result in its run's folder."""

from collections.abc import Mapping
from typing import Any

from habitat_sdb.common import ranks
from habitat_sdb.common.files import write_json
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.datasets import layout_of
from habitat_sdb.configs.policies import EnvDropConfig
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.predictions import write_predictions
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.evaluation import Evaluation, evaluate_split


def save_evaluation(result: Evaluation, run: RunFolder, config: Config, split: str) -> None:
    if ranks.leads():
        path = run.predictions_path(config, split)
        write_json(run.traces_path(path), dict(result.traces))
        write_predictions(path, config.benchmark.name, result.predictions, result.episodes, result.data)


def default_split(config: Config) -> str:
    return "val_unseen_house" if layout_of(config.benchmark.name) == "soon" else "val_unseen"


def evaluate_run(
    run: RunFolder,
    split: str | None,
    checkpoint: str = "best",
    runner: str = "batched",
    changes: Mapping[str, Any] = {},
) -> tuple[Checkpoint, Model, Evaluation]:
    """Evaluates a stored checkpoint and writes its predictions into the run's folder."""
    opened, config = run.open(checkpoint, changes)
    split = split or default_split(config)
    if config.protocol == "paper" and isinstance(config.policy, EnvDropConfig) and split.startswith("test"):
        config.policy.mask_visited = True  # as the reference does, for submissions alone
    model = opened.model(config, resolve_device(config.device))
    result = evaluate_split(model, split, runner)
    save_evaluation(result, run, config, split)
    return opened, model, result
