"""Adapting a trained agent to houses: the settings and episodes of a short central run, and its before and after."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError, did_you_mean
from habitat_sdb.common.files import read_records, write_json
from habitat_sdb.common.outputs import check_writable
from habitat_sdb.configs.data import TrainingSet
from habitat_sdb.configs.datasets import is_demo
from habitat_sdb.configs.federated import FederatedConfig, PrivacyConfig
from habitat_sdb.configs.loading import flatten, from_settings, import_plugins, is_under, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.training import BackTranslationConfig
from habitat_sdb.configs.unused import refuse_unused, unused_in_training, unused_overrides
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, has_goals
from habitat_sdb.data.folder import default_roots, open_data
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.policies.speaker.training import describe
from habitat_sdb.runs.changes import trained_config
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.locating import locate
from habitat_sdb.scans.episodes import HouseEpisodes, ends_of, labelled_rooms, sample_episodes
from habitat_sdb.scans.visiting import EARLIER_SET, config_for_scans
from habitat_sdb.trainers.evaluation import evaluate, open_env
from habitat_sdb.trainers.pretrained import open_trained, starting_model
from habitat_sdb.trainers.setup import read_splits

_ITERATIONS = 100
_MAX_BATCH_SIZE = 8
_WARMUP = 10
_MAX_LR = 2e-4
_SET_BY_ADAPT = ("trainer", "train.init", "train.validate_every", "benchmark", "adapted_to", "federated", "privacy")


class Adaptation:
    """What comes before and after the training, which the central trainer does."""

    def __init__(self, source: str, scans: Sequence[str], changes: Mapping[str, Any], roots: Sequence[str]) -> None:
        """`changes` are the user's settings. `roots` are searched before the data folders that the run names."""
        import_plugins(changes.get("plugins", []))
        self._scans = scans
        self._trained = trained_config(RunFolder.to_evaluate(source).checkpoint())
        if not self._trained.trainer_entry.navigates:
            raise UserError(f"{source} holds a {self._trained.trainer}, which does not navigate. Give an agent's run.")
        self._config = config_for_scans(_short_run(self._trained, source, changes, roots), scans)
        self._data = open_data(self._config.data, self._config.benchmark.name)
        for scan in scans:
            try:
                self._data.house(scan)
            except UserError as error:
                known = did_you_mean(scan, self._data.scans()) or "Add your own with `habitat-sdb data add-scan`."
                raise UserError(f"{error} {known}") from error
        self.notes: list[str] = []
        self.held_out: dict[str, list[Episode]] = {}

    def prepare(self, run: RunFolder, speaker: str | None, mix: bool) -> Config:
        """Writes the episodes into the new run's folder, and returns its config."""
        check_writable("--out", [run.path])
        annotated = self._annotated()
        episodes = self._generated([episode for split in annotated.values() for episode in split])
        if speaker:
            episodes = HouseEpisodes(*(self._described(records, speaker) for records in episodes))
        files = [run.path.absolute() / "episodes" / f"{name}.paths.json" for name in ("train", "held_out")]
        distributed.on_main(lambda: _write_once(run, dict(zip(files, episodes, strict=True))))

        kinds = {"generated": [r for r in episodes.held_out if r.generated]}
        kinds["typed"] = [record for record in episodes.held_out if not record.generated]
        self.held_out = {kind: self._episodes(records) for kind, records in kinds.items() if records} | annotated
        config = self._config.with_changes(
            {
                "benchmark.train_split": str(files[0]),
                "benchmark.validation_splits": [str(files[1])],
                "adapted_to": sorted({*self._trained.adapted_to, *self._scans}),
            }
        )
        return self._with_earlier_data(config, mix)

    def compare(self, config: Config, run: RunFolder) -> tuple[dict[str, Scores], dict[str, Scores]]:
        """Returns the scores on each held-out set, of the weights that the run began from and of its last."""
        env = open_env(config, self._data, [episode for split in self.held_out.values() for episode in split])

        def scores(checkpoint: Checkpoint | None) -> dict[str, Scores]:
            model = starting_model(config, env.assets.panoramas.width, checkpoint)
            return {name: evaluate(model, env, episodes).scores for name, episodes in self.held_out.items()}

        return scores(None), scores(run.checkpoint("latest"))

    @property
    def longest_route_m(self) -> float:
        episodes = [episode for split in self.held_out.values() for episode in split]
        return max(self._data.house(e.scan).distance_NN[e.path[0], e.path[-1]] for e in episodes)

    def _annotated(self) -> dict[str, list[Episode]]:
        """Returns the benchmark's own validation episodes in these houses, where there are any."""
        splits: dict[str, list[Episode]] = {}
        benchmark = self._trained.benchmark
        named = [split for split in benchmark.validation_splits if not split.endswith(".paths.json")]
        for split in named or ["val_seen", "val_unseen"]:
            for scan in (scan for scan in self._scans if not self._data.added(scan)):
                with suppress(UserError):
                    if has_goals(episodes := load_split(self._data, benchmark, split, scan)):
                        splits.setdefault(split, []).extend(episodes)
        return splits

    def _generated(self, annotated: Sequence[Episode]) -> HouseEpisodes:
        """Returns an added house's own episodes, and samples another's from routes that validation does not use."""
        episodes = HouseEpisodes([], [])
        for scan in self._scans:
            house = self._data.house(scan)
            if self._data.added(scan):
                files = (self._data.annotations("r2r", f"{scan}_{split}") for split in ("train", "val"))
                own = HouseEpisodes(*(read_records(file, PathRecord) for file in files))
            else:
                paths = ([house.viewpoints[index] for index in e.path] for e in annotated if e.scan == scan)
                rooms = labelled_rooms(self._data, scan)
                own = sample_episodes(house, rooms, self._config.seed, avoid=set(map(ends_of, paths)))
            if not (own.train and own.held_out):
                raise UserError(f"{scan} has too few routes to train on some and hold out others. Add viewpoints.")
            episodes.train.extend(own.train)
            episodes.held_out.extend(own.held_out)
        return episodes

    def _described(self, records: list[PathRecord], source: str) -> list[PathRecord]:
        """Returns the records with a speaker's instructions in place of the templates'."""
        generated = [record for record in records if record.generated]
        episodes = self._episodes(generated)
        env = open_env(self._config, self._data, episodes)
        speaker = open_trained("--speaker", source, self._config, env.graphs.device)
        if speaker.config.trainer != "speaker":
            raise UserError(f"--speaker {source} must be a run that was trained with trainer=speaker.")
        size = self._config.eval.batch_size
        batches = (episodes[start : start + size] for start in range(0, len(episodes), size))
        texts = [text for batch in batches for text in describe(speaker, env, batch)]
        return [record for record in records if not record.generated] + [
            msgspec.structs.replace(record, instructions=[text], generated="speaker")
            for record, text in zip(generated, texts, strict=True)
        ]

    def _episodes(self, records: Sequence[PathRecord]) -> list[Episode]:
        return [episode for record in records for episode in record.episodes(self._data)]

    def _with_earlier_data(self, config: Config, mix: bool) -> Config:
        """Returns the config with every other iteration on the agent's earlier training split, if that is to hand."""
        trained = self._trained
        earlier = trained.benchmark.mix.get(EARLIER_SET) or TrainingSet(
            trained.benchmark.train_split, 1, houses=trained.vision.houses, source=trained.vision.source
        )
        # A set with no split is left out, but still says which pictures the benchmark's own houses had.
        unmixed = config.with_changes({"benchmark.mix": {EARLIER_SET: earlier.with_changes({"split": None})}})
        if not (mix and earlier.split):
            return unmixed
        mixed = config.with_changes({"benchmark.mix": {EARLIER_SET: earlier}})
        try:
            read_splits(mixed)
        except UserError as error:
            self.notes.append(f"No earlier training data was mixed in, so the agent may forget more. {error}")
            return unmixed
        self.notes.append(f"Every other iteration was on its earlier training data, {earlier.split}.")
        return mixed


def _short_run(trained: Config, source: str, changes: Mapping[str, Any], roots: Sequence[str]) -> Config:
    """Returns the recipe's settings, with the user's over them."""
    given = flatten(changes)
    if fixed := [key for key in given if is_under(key, _SET_BY_ADAPT) or key in ("vision", "policy")]:
        raise UserError(f"{fixed[0]} is set by `adapt`. Leave it out, or use `habitat-sdb train` with train.init.")
    # The run may have come from another machine. The demo's files would be hidden by a benchmark's of the same name.
    here = [] if is_demo(trained.benchmark.name) else default_roots()
    recipe: dict[str, Any] = {
        "trainer": "central",
        "device": "auto",
        "compile": None,
        "inputs": {},
        "data.roots": list(dict.fromkeys([*roots, *trained.data.roots, *here])),
        "benchmark.augmented": None,
        "benchmark.mix": {},
        "benchmark.shuffle_instructions": False,
        "back_translation": BackTranslationConfig(),
        "federated": FederatedConfig(),
        "privacy": PrivacyConfig(),
        "eval.episodes": None,
        "train.init": source,
        "train.iterations": _ITERATIONS,
        "train.batch_size": min(trained.train.batch_size, _MAX_BATCH_SIZE),
        "train.teacher_weight": 1.0,
        "train.sample_weight": 0.0,
        "train.warmup": _WARMUP,
        "train.lr": min(trained.train.lr, _MAX_LR),
        "train.schedule": "linear",
        "train.best_by": "spl",
        "train.log_every": 10,
    }
    config = from_settings(to_settings(trained.with_changes(recipe)), changes)
    refuse_unused(unused_in_training(config) | unused_overrides(config), given)
    # With one validation, at the end, no checkpoint is chosen on the episodes that are reported.
    return locate(config.with_changes({"train.validate_every": config.train.iterations}))


def _write_once(run: RunFolder, files: Mapping[Path, list[PathRecord]]) -> None:
    """Refuses a folder that holds another run, or other episodes under these names."""
    is_run = any(run.checkpoint_path("latest").parent.glob("*.*")) or (run.path / "config.yaml").exists()
    for path, records in files.items():
        is_taken = read_records(path, PathRecord) != records if path.exists() else is_run
        if is_taken:
            raise UserError(f"{run.path} holds another run, or other episodes. Choose another --out.")
    for path, records in files.items():
        write_json(path, records)
