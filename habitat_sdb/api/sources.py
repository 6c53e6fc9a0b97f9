"""What `video` and `report` are given: runs, and predictions files from any codebase."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from habitat_sdb.agents.folder import settings_of
from habitat_sdb.api.settings import DataFolders, changes_to_run, config_of
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import read_records
from habitat_sdb.common.outputs import Provenance
from habitat_sdb.configs.datasets import is_demo
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT, Overrides, from_settings, parse_overrides
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Prediction
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import episodes_digest

_SPLITS = ("val_unseen", "val_unseen_house", "val_seen", "val_unseen_instrs", "test", "train")


def is_predictions(path: Path) -> bool:
    return path.is_file() and not {".json", ".jsonl"}.isdisjoint(map(str.lower, path.suffixes))


def run_of(source: Path) -> RunFolder | None:
    """Returns the run that a source is or, for a predictions file, the run that holds it."""
    if not is_predictions(source):
        return RunFolder.to_evaluate(source)
    folder = source.resolve().parent.parent
    return RunFolder.to_evaluate(folder) if (folder / "checkpoints").is_dir() else None


def shared_config(sources: Sequence[Path], overrides: Overrides, data: DataFolders, checkpoint: str = "best") -> Config:
    """Returns the first run's or agent's config or, for bare files, the one that the overrides give."""
    run = next(filter(None, map(run_of, sources)), None)
    if run:
        return run.open(checkpoint, changes_to_run(overrides, data))[1]
    settings = next(filter(None, map(settings_of, filter(is_predictions, sources))), None)
    if settings:
        return from_settings(settings, changes_to_run(overrides, data))
    in_demo = is_demo(str(parse_overrides(overrides).get("benchmark")))
    config = config_of("demo" if in_demo else DEFAULT_EXPERIMENT, overrides, data)
    if not is_demo(config.benchmark.name):
        for file in sources:
            _check_not_the_demos(file, config)
    return config


def _check_not_the_demos(file: Path, config: Config) -> None:
    """Refuses predictions in one of the demo's houses if the data lacks that house, since no --data would help."""
    viewpoints = (viewpoint for prediction in read_records(file, Prediction) for viewpoint in prediction.viewpoints())
    house = re.fullmatch(r"(demo\d+)_\d+", next(viewpoints, ""))
    if not house:
        return
    try:
        open_data(config.data, config.benchmark.name).house(house[1])
    except UserError as error:
        raise UserError(
            f"{file} holds predictions in the demo's houses. Add benchmark=demo, or another demo benchmark."
        ) from error


def check_alike(source: Path, own: Config, config: Config) -> None:
    """Refuses a run that was trained on another benchmark, or in other houses, than the first."""
    houses = {own.vision.houses, config.vision.houses} - {"added"}
    if own.benchmark.name != config.benchmark.name or len(houses) > 1:
        raise UserError(f"{source} was trained on another benchmark or in other houses, so it cannot be compared.")


def check_fits(file: Path, episodes: Sequence[Episode], data: DataFolder, shuffles: bool = False) -> None:
    """Checks that predictions which we made are used only with the episodes that they were made from."""
    provenance = _provenance(file)
    if not provenance:
        return
    ids = {prediction.episode_id for prediction in read_records(file, Prediction)}
    shown = episodes_digest([episode for episode in episodes if episode.instr_id in ids], data)
    same_texts = provenance.notes["config"]["benchmark"]["shuffle_instructions"] == shuffles
    if same_texts and shown not in provenance.request["inputs"].values():
        raise UserError(
            f"{file} was made from other episodes than these, in {provenance.notes['annotations']}. Check --data."
        )


def caveats_of(file: Path) -> list[str]:
    """Returns what a reader must know so as not to take these predictions for their run's own."""
    provenance = _provenance(file)
    if not provenance:
        return []
    # A trainer's predictions cannot know whether their run will be finished.
    run = run_of(file) if provenance.interim else None
    unfinished = run and run.checkpoint().unfinished
    return [*provenance.notes["caveats"], unfinished] if unfinished else provenance.notes["caveats"]


def is_changed(file: Path) -> bool:
    """Returns whether these predictions were made with other settings than their run's."""
    provenance = _provenance(file)
    return bool(provenance and provenance.request.get("changes"))


def _provenance(file: Path) -> Provenance | None:
    output = RunFolder.result_of(file)
    return output.provenance() if output else None


def split_holding(wanted: list[str], config: Config, data: DataFolder, named: str | None) -> tuple[str, list[Episode]]:
    """Returns the name and the episodes of the first split that holds all the wanted ids."""
    searched = []
    for name, episodes in _splits(config, data, named):
        searched.append(name)
        if set(wanted) <= {episode.instr_id for episode in episodes}:
            return name, episodes
    raise UserError(
        f"None of {', '.join(searched)} holds the episodes {name_a_few(wanted)}. Check --episode and --split."
    )


def split_of_files(
    held: Mapping[Path, Sequence[str]], config: Config, data: DataFolder, named: str | None
) -> tuple[str, list[Episode]]:
    """Returns the name and the episodes of the split that all the files are of. `held` gives each file's ids."""
    wanted = {instr_id for own in held.values() for instr_id in own}
    ids = {}
    for name, episodes in _splits(config, data, named):
        ids[name] = {episode.instr_id for episode in episodes}
        if wanted <= ids[name]:
            return name, episodes
    if named:
        with suppress(UserError):
            for name, episodes in _splits(config, data, None):
                ids[name] = {episode.instr_id for episode in episodes}
    found = []
    for file, own in held.items():
        nearest = max(ids, key=lambda name: len(ids[name].intersection(own)))
        strangers = [instr_id for instr_id in own if instr_id not in ids[nearest]]
        if len(strangers) == len(own) > 0:
            raise UserError(
                f"None of {', '.join(ids)} holds the episodes {name_a_few(own)} of {file}. Check --split and --data."
            )
        if strangers:
            raise UserError(f"{file} is of {nearest}, but for {name_a_few(strangers)}. Keep one split in a file.")
        found.append(f"{file} is of {nearest}")
    remedy = f"Give only files of {named}, or change --split." if named else "Write a report for each split."
    raise UserError(f"{'; '.join(found)}. {remedy}")


def _splits(config: Config, data: DataFolder, named: str | None) -> Iterator[tuple[str, list[Episode]]]:
    """Yields the named split or else each usual one that the data has, and refuses data that has none."""
    own = config.benchmark.validation_splits if config.vision.houses == "added" else []
    names = [named] if named else [*own, *_SPLITS]
    problems = []
    for name in names:
        try:
            data.annotations(config.benchmark.name, name)
        except UserError as error:
            problems.append(error)
            continue
        yield name, load_split(data, config.benchmark, name)
    if len(problems) == len(names):
        raise problems[0]
