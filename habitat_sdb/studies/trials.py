"""A trial, which is one arm of a study with one seed, and its stored outcome."""

import json
import sys
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock, Timeout

from habitat_sdb.common import preemption
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.loading import flatten, is_under, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.metrics import Scores, score_predictions
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.changes import machine_keys
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.studies.controls import CLIENTS_SPLIT, evaluate_controls
from habitat_sdb.studies.design import idle_settings, is_comparable
from habitat_sdb.trainers.evaluation import Evaluation
from habitat_sdb.trainers.results import evaluate_run
from habitat_sdb.trainers.setup import read_splits
from habitat_sdb.trainers.startup import Trained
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
    # The scores in the clients' houses under each of `controls.evaluate_controls`, if there are personal models.
    controls: dict[str, list[EpisodeScores]] = {}
    # What central training spent, apart from making pictures and validating.
    training_cost: dict[str, float] = {}
    # A federation's `federated.clients`, which is empty if every training house is one.
    clients: list[str] = []

    def in_houses(self, houses: Container[str]) -> "Outcome":
        """Returns the outcome with only these houses' episodes."""

        def kept(episodes_by_name: dict[str, list[EpisodeScores]]) -> dict[str, list[EpisodeScores]]:
            return {name: [e for e in episodes if e.house in houses] for name, episodes in episodes_by_name.items()}

        return msgspec.structs.replace(self, splits=kept(self.splits), controls=kept(self.controls))


class Trial(NamedTuple):
    """One training run of a study."""

    config: Config
    folder: Path
    episodes: int | None  # How many episodes of each split are scored, if not all.
    backbone: "Trial | None" = None  # The run that this one starts from, which is trained but not scored.

    @classmethod
    def within(cls, out: Path, config: Config, episodes: int | None = None, backbone: "Trial | None" = None) -> "Trial":
        """Returns the trial under `out`. Its folder is named after its settings and data, so equal trials share it."""
        config = read_splits(config).config
        # A pretrained checkpoint counts by the digest of its weights, and not by its path.
        ignored = (*machine_keys(config), "paper", "train.log_every", *config.inputs, *idle_settings(config))
        settings = {key: value for key, value in flatten(to_settings(config)).items() if not is_under(key, ignored)}
        if backbone:
            # A backbone may have no weights yet, so it counts by its own settings and data.
            settings["train.init"] = backbone.folder.name
            config = config.with_changes({"train.init": str(backbone.folder.absolute())})
        key = digest(json.dumps([settings, episodes], sort_keys=True))
        name = f"{config.policy.name}-{config.benchmark.name}-{key[:8]}"
        return cls(config, out / "runs" / f"{name}-seed{config.seed}", episodes, backbone)

    def outcome(self) -> Outcome | None:
        """Returns the stored outcome, or None if the trial has not finished."""
        path = self.folder / "outcome.json"
        return read_json(path, Outcome) if path.exists() else None

    def run(self, scale: str) -> None:
        """Trains or resumes the backbone and the run, scores each validation split, and stores the outcome."""
        if self.backbone:
            self.backbone._train_once()
        config, progress = self._train()
        outcome = Outcome({}, picture_label(config.vision), config.protocol, is_comparable(config, scale))
        changes = {"eval": {"episodes": self.episodes}, "device": config.device, "data": to_settings(config)["data"]}
        for split in config.benchmark.validation_splits:
            checkpoint, model, result = evaluate_run(RunFolder(self.folder), split, changes=changes)
            outcome.splits[split] = _episode_scores(result, config)
            if split == CLIENTS_SPLIT:
                for name, control in evaluate_controls(checkpoint, model.config, result):
                    outcome.controls[name] = _episode_scores(control, config)
        if config.is_federated:
            outcome.clients = list(config.federated.clients)
            outcome.to_target = _costs(self.folder, progress.target_round) if progress.target_round else {}
        else:
            outcome.training_cost = {"iterations": progress.step, "seconds": _training_seconds(self.folder)}
        write_json(self.folder / "outcome.json", outcome)

    def _train(self) -> Trained:
        trained = train(self.config, RunFolder(self.folder))
        if not self.config.inputs.items() <= trained.config.inputs.items():
            raise UserError(f"The data changed while the study ran. Delete {self.folder}, and run the study again.")
        return trained

    def _train_once(self) -> None:
        """Trains the run unless it has finished. If another job is training it, this waits for that job."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".backbone.lock", timeout=1)
        while not lock.is_locked:
            if preemption.requested():
                raise preemption.Preempted
            with suppress(Timeout):
                lock.acquire()
        try:
            if not self._is_trained():
                print(f"Its backbone comes first: {self.folder}", file=sys.stderr)
                self._train()
        finally:
            lock.release()

    def _is_trained(self) -> bool:
        with suppress(UserError):
            return not RunFolder(self.folder).checkpoint().unfinished
        return False


def _episode_scores(result: Evaluation, config: Config) -> list[EpisodeScores]:
    rows = score_predictions(result.data, result.episodes, result.predictions, config.metric_options)
    return [EpisodeScores(e.scan, f"{e.scan} {e.path}", rows[e.instr_id]) for e in result.episodes]


def _training_seconds(folder: Path) -> float:
    """Returns a central run's time in the policy and the environment. Pictures are left out, as runs share them."""
    rows = [row for row in read_log(folder) if row["kind"] == "train"]
    return sum(row["seconds"]["policy"] + row["seconds"]["world"] for row in rows)


def _costs(folder: Path, rounds: int) -> dict[str, float]:
    """Returns what the first `rounds` rounds of a federated run cost, from its log."""
    rows = [row for row in read_log(folder) if row["kind"] == "round" and row["step"] <= rounds]
    return {
        "rounds": rounds,
        "seconds": sum(row["stage_seconds"]["total"] for row in rows),
        "gradient steps": sum(row["gradient_steps"] for row in rows),
        "megabytes up": sum(row["bytes_up"] for row in rows) / 1e6,
    }
