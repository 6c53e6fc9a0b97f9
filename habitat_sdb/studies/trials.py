"""A trial, which is one arm of a study with one seed, and its stored outcome."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.idle import idle_in_training
from habitat_sdb.configs.loading import flatten, is_under, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.metrics import Scores, score_predictions
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.changes import machine_keys
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.studies.design import is_comparable
from habitat_sdb.trainers.results import evaluate_run
from habitat_sdb.trainers.setup import read_splits
from habitat_sdb.trainers.training import train


class EpisodeScores(msgspec.Struct):
    """One validation episode's scores."""

    house: str
    path: str  # Episodes that share a path are not independent.
    scores: Scores


class Outcome(msgspec.Struct):
    """The contents of a finished trial's outcome.json."""

    splits: dict[str, list[EpisodeScores]]
    pictures: str
    protocol: str
    comparable: bool
    # What a federation spent until its loss reached the target. It is empty if that never happened, and None for
    # central training.
    to_target: dict[str, float] | None = None


class Trial(NamedTuple):
    """One training run of a study."""

    config: Config
    folder: Path
    episodes: int | None  # How many episodes of each split are scored, if not all.

    @classmethod
    def within(cls, out: Path, config: Config, episodes: int | None = None) -> "Trial":
        """Returns the trial under `out`. Its folder is named after its settings and data, so equal trials share it."""
        config = read_splits(config).config
        # A pretrained checkpoint counts by the digest of its weights, and not by its path.
        ignored = (*machine_keys(config), "paper", "train.log_every", *config.inputs, *idle_in_training(config))
        settings = {key: value for key, value in flatten(to_settings(config)).items() if not is_under(key, ignored)}
        key = digest(json.dumps([settings, episodes], sort_keys=True))
        name = f"{config.policy.name}-{config.benchmark.name}-{key[:8]}"
        return cls(config, out / "runs" / f"{name}-seed{config.seed}", episodes)

    def outcome(self) -> Outcome | None:
        """Returns the stored outcome, or None if the trial has not finished."""
        path = self.folder / "outcome.json"
        return read_json(path, Outcome) if path.exists() else None

    def run(self, scale: str) -> None:
        """Trains or resumes the run, scores each validation split, and stores the outcome."""
        run = RunFolder(self.folder)
        splits = {}
        config, progress = train(self.config, run)
        if not self.config.inputs.items() <= config.inputs.items():
            raise UserError(f"The data changed while the study ran. Delete {self.folder}, and run the study again.")
        changes = {"eval": {"episodes": self.episodes}, "device": config.device, "data": to_settings(config)["data"]}
        for split in config.benchmark.validation_splits:
            result = evaluate_run(run, split, changes=changes)[2]
            rows = score_predictions(result.data, result.episodes, result.predictions, config.metric_options)
            splits[split] = [EpisodeScores(e.scan, f"{e.scan} {e.path}", rows[e.instr_id]) for e in result.episodes]
        outcome = Outcome(splits, picture_label(config.vision), config.protocol, is_comparable(config, scale))
        if config.is_federated:
            outcome.to_target = _costs(self.folder, progress.target_round) if progress.target_round else {}
        write_json(self.folder / "outcome.json", outcome)


def _costs(folder: Path, rounds: int) -> dict[str, float]:
    """Returns what the first `rounds` rounds of a federated run cost, from its log."""
    rows = [row for row in read_log(folder) if row["kind"] == "round" and row["step"] <= rounds]
    return {
        "rounds": rounds,
        "seconds": sum(row["stage_seconds"]["total"] for row in rows),
        "gradient steps": sum(row["gradient_steps"] for row in rows),
        "megabytes up": sum(row["bytes_up"] for row in rows) / 1e6,
    }
