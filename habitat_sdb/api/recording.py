"""`habitat_sdb.record`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from habitat_sdb.agents.folder import is_agent_folder, predictions_in
from habitat_sdb.api.results import Video
from habitat_sdb.api.settings import DataFolders, changes_to_run
from habitat_sdb.api.sources import (
    caveats_of,
    check_alike,
    check_fits,
    is_predictions,
    run_of,
    shared_config,
    split_holding,
)
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import PathLike, read_records
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import Overrides
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Prediction
from habitat_sdb.reports.recording import DEFAULT_FPS, DEFAULT_SIZE, Clip, clip_of_model, write_video
from habitat_sdb.reports.stored_traces import read_traces
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.origin import Origin, titled
from habitat_sdb.scans.visiting import config_for_scans


def record(
    source: PathLike,
    overrides: Overrides = (),
    *,
    episodes: str | Sequence[str] = (),
    split: str | None = None,
    checkpoint: PathLike = "best",
    compare: PathLike | None = None,
    size: tuple[int, int] = DEFAULT_SIZE,
    fps: int = DEFAULT_FPS,
    pictures: str | None = None,
    out: PathLike | None = None,
    data: DataFolders = None,
) -> list[Video]:
    """Films episodes of a run or of a predictions file, by their ids, or else the first one.

    `compare` is a second run or file, which is shown alongside.
    """
    given = [Path(path).expanduser() for path in (source, compare) if path]
    sources = [predictions_in(path, split) for path in given]
    config = shared_config(sources, overrides, data, str(checkpoint))
    run = RunFolder(given[0]) if is_agent_folder(given[0]) else run_of(sources[0])
    data_folder = open_data(config.data, config.benchmark.name)
    folder = Path(out).expanduser() if out else run.videos if run else Path("videos")

    wanted = [episodes] if isinstance(episodes, str) else list(episodes)
    if is_predictions(sources[0]) and not wanted:
        wanted = [prediction.episode_id for prediction in read_records(sources[0], Prediction)[:1]]
    _, split_episodes = split_holding(wanted, config, data_folder, split)
    config = _back_in(config, split_episodes)
    changes = changes_to_run(overrides, data)
    clip_makers = [
        _clips_of_predictions(path, config, data_folder, split_episodes)
        if is_predictions(path)
        else _clips_of_run(RunFolder.to_evaluate(path, out), str(checkpoint), changes, config, data_folder)
        for path in sources
    ]
    by_id = {episode.instr_id: episode for episode in split_episodes}
    videos = []
    for episode in [by_id[instr_id] for instr_id in wanted] or split_episodes[:1]:
        clips = [make_clip(episode) for make_clip in clip_makers]
        videos.append(Video(write_video(clips, config, data_folder, folder, size, fps, pictures)))
    return videos


def _back_in(config: Config, episodes: Sequence[Episode]) -> Config:
    """Returns the config under which a run that was adapted to added houses sees these episodes' houses."""
    if config.vision.houses != "added":
        return config
    return config_for_scans(config, sorted({episode.scan for episode in episodes}))


def _clips_of_predictions(
    file: Path, config: Config, data: DataFolder, episodes: list[Episode]
) -> Callable[[Episode], Clip]:
    check_fits(file, episodes, data, config.benchmark.shuffle_instructions)
    traces = read_traces(titled(file.name, caveats_of(file)), file, episodes, data)
    # A run's file has the tags of the agent that made it between its split and its suffix.
    tags = file.name.split(".")[1:-1] if run_of(file) else []

    def make_clip(episode: Episode) -> Clip:
        if episode.instr_id not in traces:
            raise UserError(f"{file} has no prediction for episode {episode.instr_id}.")
        trace = traces[episode.instr_id]
        trajectory = trace.trajectory
        predicted_object = trace.predicted_object
        if predicted_object.object_id:
            box = data.boxes("reverie", episode.scan)[trajectory[-1]].get(predicted_object.object_id)
            if box:
                predicted_object = predicted_object._replace(direction=box.direction, size=box.size)
        trace = trace._replace(predicted_object=predicted_object)
        return Clip(trace, tags, {"predictions": str(file.resolve())}, {"walk": digest(trajectory, predicted_object)})

    return make_clip


def _clips_of_run(
    run: RunFolder, name: str, changes: Mapping[str, Any], shared: Config, data: DataFolder
) -> Callable[[Episode], Clip]:
    checkpoint, config = run.open(name, changes)
    check_alike(run.path, config, shared)
    model = checkpoint.model(config, resolve_device(config.device))
    origin = Origin.of(run, checkpoint, config, name)
    return lambda episode: clip_of_model(
        run.name, model._replace(config=_back_in(config, [episode])), origin, data, episode
    )
