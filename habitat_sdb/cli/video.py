"""`habitat-sdb video`."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from habitat_sdb.cli.options import evaluation_changes
from habitat_sdb.cli.sources import (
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
from habitat_sdb.common.files import read_records
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Prediction, read_predictions
from habitat_sdb.drawing.trace import trace_of_trajectory
from habitat_sdb.reports.recording import Clip, clip_of_model, record
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.origin import Origin, titled


def run(arguments: Namespace) -> None:
    sources = [Path(source) for source in (arguments.source, arguments.compare) if source]
    config = shared_config(sources, arguments)
    home = run_of(sources[0])
    data = open_data(config.data, config.benchmark.name)
    out = arguments.out or (home.videos if home else Path("videos"))

    wanted = arguments.episode or []
    if is_predictions(sources[0]) and not wanted:
        wanted = [prediction.episode_id for prediction in read_records(sources[0], Prediction)[:1]]
    _, split = split_holding(wanted, config, data, arguments.split)
    tellers = [_teller(path, arguments, config, data, split) for path in sources]
    by_id = {episode.instr_id: episode for episode in split}
    for episode in [by_id[instr_id] for instr_id in wanted] or split[:1]:
        clips = [tell(episode) for tell in tellers]
        print(f"Wrote {record(clips, config, data, out, arguments.size, arguments.fps, arguments.pictures)} (and .gif)")


def _teller(
    source: Path, arguments: Namespace, config: Config, data: DataFolder, split: list[Episode]
) -> Callable[[Episode], Clip]:
    if is_predictions(source):
        trajectories, predicted_objects = read_predictions(source, split, data, partial=True)
        check_fits(source, split, data, config.benchmark.shuffle_instructions)
        title = titled(source.name, caveats_of(source))
        # A run's file has the tags of the agent that made it between its split and its suffix.
        tags = source.name.split(".")[1:-1] if run_of(source) else []

        def retell(episode: Episode) -> Clip:
            if episode.instr_id not in trajectories:
                raise UserError(f"{source} has no prediction for episode {episode.instr_id}.")
            trajectory = trajectories[episode.instr_id]
            predicted_object = predicted_objects[episode.instr_id]
            if predicted_object.object_id and (
                box := data.boxes("reverie", episode.scan)[trajectory[-1]].get(predicted_object.object_id)
            ):
                predicted_object = predicted_object._replace(direction=box.direction, size=box.size)
            trace = trace_of_trajectory(title, episode, trajectory, predicted_object)
            return Clip(
                trace, tags, {"predictions": str(source.resolve())}, {"walk": digest(trajectory, predicted_object)}
            )

        return retell
    run = RunFolder.to_evaluate(source, arguments.out)
    checkpoint, own = run.open(arguments.checkpoint, evaluation_changes(arguments))
    check_alike(source, own, config)
    model = checkpoint.model(own, resolve_device(own.device))
    origin = Origin.of(run, checkpoint, own, arguments.checkpoint)
    return lambda episode: clip_of_model(source.resolve().name, model, origin, data, episode)
