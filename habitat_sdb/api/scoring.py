"""`habitat_sdb.score`."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from habitat_sdb.api.results import Result, episode_rows
from habitat_sdb.api.settings import DataFolders, data_roots
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import PathLike, write_bytes
from habitat_sdb.common.outputs import check_writable
from habitat_sdb.configs.data import DataConfig, check_dataset
from habitat_sdb.configs.datasets import WITH_OBJECTS, layout_of
from habitat_sdb.data.benchmarks.splits import box_misfit, read_episodes, split_caveats
from habitat_sdb.data.episodes import Episode, PredictedObject, has_goals
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Predictions, read_predictions, write_predictions
from habitat_sdb.data.submissions import LEADERBOARDS, check_object_keys, form_problems, how_to_submit, split_problems


def score(
    predictions: PathLike,
    dataset: str,
    split: PathLike,
    *,
    data: DataFolders = None,
    partial: bool = False,
    languages: Sequence[str] = (),
    submission: PathLike | None = None,
) -> Result:
    """Scores a predictions file from any codebase, and checks it against the leaderboard's form.

    With `submission`, it also writes the predictions to that file in the leaderboard's form.
    """
    file = Path(predictions)
    split = os.fspath(split)
    languages = [languages] if isinstance(languages, str) else languages
    check_dataset("--dataset", dataset)
    layout = layout_of(dataset)
    if languages and layout != "rxr":
        raise UserError("--language has no effect without an RxR dataset. Leave it out.")
    folder = open_data(DataConfig(roots=data_roots(data)), dataset)
    episodes = read_episodes(folder, dataset, split, languages)
    read = read_predictions(file, episodes, folder, partial)
    if layout in WITH_OBJECTS:
        check_object_keys(file, layout, converting=bool(submission))
    if (file.resolve().parent.parent / "provenance").is_dir():
        from habitat_sdb.api.sources import check_fits

        check_fits(file, episodes, folder)

    episode_scores = {}
    scores = {}
    if has_goals(episodes):
        from habitat_sdb.envs.metrics import mean_scores, score_predictions

        episode_scores = score_predictions(folder, episodes, read)
        scores = mean_scores(list(episode_scores.values()))
    if submission:
        _write_submission(Path(submission), dataset, read, episodes, folder)

    caveats = split_caveats(folder, dataset, split)
    caveats += filter(None, [box_misfit(folder, dataset, split, episodes)])
    annotations = folder.annotations(dataset, split)
    notes = [f"{len(read.trajectories):,} of {len(episodes):,} episodes of {annotations}"]
    notes += [f"{caveat}." for caveat in caveats]
    wrong_form = form_problems(file, layout) if dataset in LEADERBOARDS else []
    unfit = []
    if dataset in LEADERBOARDS and (submission or not scores):
        unfit = split_problems(dataset, annotations, episodes)
        if languages or len(read.trajectories) < len(episodes):
            unfit.append("it covers only part of the split")
    if wrong_form:
        remedy = "" if submission else " Add --submission FILE to convert it."
        notes.append(f"The leaderboard will not read this form as we do: {'; '.join(wrong_form)}.{remedy}")
    if submission:
        notes.append(f"Wrote {submission} in the leaderboard's form.")
    if layout in WITH_OBJECTS and set(read.predicted_objects.values()) == {PredictedObject()}:
        notes.append("No prediction names an object, so none can be grounded.")
    if unfit:
        notes.append(f"This is not for a leaderboard: {'; '.join(unfit)}.")
    if not scores:
        ready = "" if unfit or wrong_form else f" The predictions are valid. {how_to_submit(dataset)}".rstrip()
        notes.append(f"{split} has no public goals, so there are no scores.{ready}")
    details: dict[str, Any] = {"split": split, "episodes": len(read.trajectories), "annotations": str(annotations)}
    if caveats:
        details["caveats"] = caveats
    if wrong_form or unfit:
        details["leaderboard_problems"] = wrong_form + unfit
    rows = episode_rows(episodes, read, episode_scores, folder)
    return Result(split, scores, Path(submission or file), rows, notes=notes, details=details)


def _write_submission(
    file: Path, dataset: str, predictions: Predictions, episodes: Sequence[Episode], data: DataFolder
) -> None:
    """Writes the converted predictions. Only a file that already holds exactly those may be in their place."""
    if file.suffix.lower() == ".gz":
        raise UserError(f"--submission {file} would be compressed, which no leaderboard reads. Leave out the .gz.")
    predicted = [episode for episode in episodes if episode.instr_id in predictions.trajectories]
    with TemporaryDirectory() as scratch:
        converted = Path(scratch, "submission.json")
        write_predictions(converted, dataset, predictions, predicted, data)
        content = converted.read_bytes()
    check_writable("--submission", [file.parent])
    # An earlier conversion cannot be told from a user's own predictions, so it is kept too.
    if file.exists() and file.stat().st_size and not (file.is_file() and file.read_bytes() == content):
        raise UserError(f"--submission would overwrite {file}, which has other content. Delete it, or name another.")
    write_bytes(file, content)
