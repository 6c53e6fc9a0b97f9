"""One arm with one seed: training it, and what came out."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.loading import flatten, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.metrics import Scores, score_predictions
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.folder import MACHINE_KEYS, RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.studies.design import is_comparable
from habitat_sdb.trainers.choice import TRAINERS
from habitat_sdb.trainers.results import evaluate_run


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

    @classmethod
    def within(cls, out: Path, config: Config) -> "Trial":
        """Named after its settings, so that arms and studies that need the same run share it."""
        ignored = tuple(f"{key}." for key in MACHINE_KEYS)
        settings = {
            key: value for key, value in flatten(to_settings(config)).items() if not f"{key}.".startswith(ignored)
        }
        name = f"{config.policy.name}-{config.benchmark.name}-{digest(json.dumps(settings, sort_keys=True))[:8]}"
        return cls(config, out / "runs" / f"{name}-seed{config.seed}")

    def outcome(self) -> Outcome | None:
        return read_json(path, Outcome) if (path := self.folder / "outcome.json").exists() else None

    def run(self, scale: str, episodes: int | None) -> None:
        """Trains or resumes, and scores `episodes` of each validation split, or all."""
        config, run, splits = self.config, RunFolder(self.folder), {}
        progress = TRAINERS[config.trainer](config, run).train()
        changes = {"eval": {"episodes": episodes}, "device": config.device, "data": to_settings(config)["data"]}
        for split in config.benchmark.validation_splits:
            result = evaluate_run(run, split, changes=changes)[2]
            rows = score_predictions(result.data, result.episodes, result.predictions, config.rules)
            splits[split] = [Scored(e.scan, f"{e.scan} {e.path}", rows[e.instr_id]) for e in result.episodes]
        outcome = Outcome(splits, picture_label(config.vision), config.protocol, is_comparable(config, scale))
        if config.trainer == "federated":
            outcome.to_target = _spent(self.folder, progress["target_round"]) if progress["target_round"] else {}
        write_json(self.folder / "outcome.json", outcome)


def _spent(folder: Path, rounds: int) -> dict[str, float]:
    rows = [row for row in read_log(folder) if row["kind"] == "round" and row["step"] <= rounds]
    return {
        "rounds": rounds,
        "seconds": sum(row["stage_seconds"]["total"] for row in rows),
        "gradient steps": sum(row["gradient_steps"] for row in rows),
        "megabytes up": sum(row["bytes_up"] for row in rows) / 1e6,
    }
