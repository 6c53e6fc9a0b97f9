"""One arm with one seed: training it, and what came out."""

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


class Scored(msgspec.Struct):
    house: str
    path: str  # episodes that share one are not independent
    scores: Scores


class Outcome(msgspec.Struct):
    splits: dict[str, list[Scored]]
    pictures: str
    protocol: str
    comparable: bool
    # What a federation spent until its loss first reached the target. Empty if it never did; None if it is central.
    to_target: dict[str, float] | None = None


class Trial(NamedTuple):
    config: Config
    folder: Path
    episodes: int | None  # how many of each split are scored, if not all

    @classmethod
    def within(cls, out: Path, config: Config, episodes: int | None = None) -> "Trial":
        """Named after its settings and data, so that arms and studies that need the same run share it."""
        config = read_splits(config).config
        # A pretrained checkpoint counts by the digest of its weights, and not by its path.
        ignored = (*machine_keys(config), "paper", "train.log_every", *config.inputs, *idle_in_training(config))
        settings = {key: value for key, value in flatten(to_settings(config)).items() if not is_under(key, ignored)}
        key = digest(json.dumps([settings, episodes], sort_keys=True))
        name = f"{config.policy.name}-{config.benchmark.name}-{key[:8]}"
        return cls(config, out / "runs" / f"{name}-seed{config.seed}", episodes)

    def outcome(self) -> Outcome | None:
        return read_json(path, Outcome) if (path := self.folder / "outcome.json").exists() else None

    def run(self, scale: str) -> None:
        """Trains or resumes, and scores each validation split."""
        run = RunFolder(self.folder)
        splits = {}
        config, progress = train(self.config, run)
        if not self.config.inputs.items() <= config.inputs.items():
            raise UserError(f"The data changed while the study ran. Delete {self.folder}, and run the study again.")
        changes = {"eval": {"episodes": self.episodes}, "device": config.device, "data": to_settings(config)["data"]}
        for split in config.benchmark.validation_splits:
            result = evaluate_run(run, split, changes=changes)[2]
            rows = score_predictions(result.data, result.episodes, result.predictions, config.metric_options)
            splits[split] = [Scored(e.scan, f"{e.scan} {e.path}", rows[e.instr_id]) for e in result.episodes]
        outcome = Outcome(splits, picture_label(config.vision), config.protocol, is_comparable(config, scale))
        if config.is_federated:
            outcome.to_target = _spent(self.folder, progress.target_round) if progress.target_round else {}
        write_json(self.folder / "outcome.json", outcome)


def _spent(folder: Path, rounds: int) -> dict[str, float]:
    rows = [row for row in read_log(folder) if row["kind"] == "round" and row["step"] <= rounds]
    return {
        "rounds": rounds,
        "seconds": sum(row["stage_seconds"]["total"] for row in rows),
        "gradient steps": sum(row["gradient_steps"] for row in rows),
        "megabytes up": sum(row["bytes_up"] for row in rows) / 1e6,
    }
