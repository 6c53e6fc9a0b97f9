"""What `video` and `report` are given: runs, and predictions files from any codebase."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from habitat_sdb.cli.options import evaluation_changes, experiment_config
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_records
from habitat_sdb.common.outputs import Provenance
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Prediction
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import episodes_digest

_SPLITS = ("val_unseen", "val_unseen_house", "val_seen", "val_unseen_instrs", "test", "train")


def is_predictions(path: Path) -> bool:
    return path.is_file() and not {".json", ".jsonl"}.isdisjoint(map(str.lower, path.suffixes))


def run_of(source: Path) -> RunFolder | None:
    """A predictions file inside a run belongs to that run."""
    if not is_predictions(source):
        return RunFolder.to_evaluate(source)
    home = source.resolve().parent.parent
    return RunFolder.to_evaluate(home) if (home / "checkpoints").is_dir() else None


def shared_config(sources: Sequence[Path], arguments: Namespace) -> Config:
    """The first run's or, with only bare files, the settings given."""
    if run := next(filter(None, map(run_of, sources)), None):
        return run.open(getattr(arguments, "checkpoint", "best"), evaluation_changes(arguments))[1]
    if any(setting.startswith("benchmark=demo") for setting in arguments.overrides):
        return experiment_config("demo", arguments)
    return experiment_config(DEFAULT_EXPERIMENT, arguments)


def check_alike(source: Path, own: Config, config: Config) -> None:
    if (own.benchmark.name, own.vision.houses) != (config.benchmark.name, config.vision.houses):
        raise UserError(f"{source} was trained on another benchmark or in other houses, so it cannot be compared.")


def check_fits(file: Path, episodes: Sequence[Episode], data: DataFolder, shuffles: bool = False) -> None:
    """Predictions that we made are used only with the episodes that they were made from."""
    if not (made := _provenance(file)):
        return
    ids = {prediction.episode_id for prediction in read_records(file, Prediction)}
    shown = episodes_digest([episode for episode in episodes if episode.instr_id in ids], data)
    same_texts = made.notes["config"]["benchmark"]["shuffle_instructions"] == shuffles
    if same_texts and shown not in made.request["inputs"].values():
        raise UserError(
            f"{file} was made from other episodes than these, in {made.notes['annotations']}. Check --data."
        )


def caveats_of(file: Path) -> list[str]:
    """What a reader must know so as not to take these predictions for their run's own."""
    if not (made := _provenance(file)):
        return []
    # A trainer's predictions cannot know whether their run will be finished.
    run = run_of(file) if made.interim else None
    return made.notes["caveats"] + ([unfinished] if run and (unfinished := run.checkpoint().unfinished) else [])


def _provenance(file: Path) -> Provenance | None:
    return slot.provenance() if (slot := RunFolder.slot_of(file)) else None


def split_holding(wanted: list[str], config: Config, data: DataFolder, named: str | None) -> tuple[str, list[Episode]]:
    names = [named] if named else _SPLITS
    problems = []
    searched = []
    for name in names:
        try:
            data.annotations(config.benchmark.name, name)
        except UserError as error:
            problems.append(error)
            continue
        searched.append(name)
        episodes = load_split(data, config.benchmark, name)
        if set(wanted) <= {episode.instr_id for episode in episodes}:
            return name, episodes
    if not searched:
        raise problems[0]
    raise UserError(
        f"None of {', '.join(searched)} holds the episodes {name_a_few(wanted)}. Check --episode and --split."
    )
