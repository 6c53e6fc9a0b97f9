"""Writing episodes to H.264 MP4 and GIF files."""

import re
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import imageio_ffmpeg
from PIL import Image

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path
from habitat_sdb.common.outputs import Provenance, ResultFiles, check_writable
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode, PredictedObject, has_goals
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.drawing.frames import FrameRenderer
from habitat_sdb.drawing.trace import EpisodeTrace
from habitat_sdb.envs.metrics import Scores, score_predictions
from habitat_sdb.policies.model import Model
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import split_digests
from habitat_sdb.runs.origin import Origin, titled
from habitat_sdb.trainers.evaluation import open_env
from habitat_sdb.trainers.prediction import predict
from habitat_sdb.vision.sources.factory import for_filming, open_source

DEFAULT_SIZE = (1280, 720)
DEFAULT_FPS = 24
# A palette from every fifth frame is as good as one from all, and quicker to make.
_GIF_FILTER = (
    "fps=10,scale='min(720,iw)':-1:flags=area,split[a][b];[a]framestep=5,palettegen=128[p];[b][p]paletteuse=dither=none"
)


class Clip(NamedTuple):
    """One agent's trace of an episode, and what made it."""

    trace: EpisodeTrace
    tags: list[str]  # for the file's name
    request: dict[str, Any]
    source: dict[str, Any]


def trace_of_model(title: str, model: Model, data: DataFolder, episode: Episode) -> EpisodeTrace:
    """Runs a model on one episode, and returns what it decided."""
    env = open_env(model.config, data, [episode], model.config.runner)
    predicted = predict(model, env, [episode], think=getattr(model.policy, "thinks", False))
    return EpisodeTrace(
        title,
        episode,
        predicted.traces[episode.instr_id],
        predicted.predicted_objects.get(episode.instr_id, PredictedObject()),
    )


def clip_of_model(name: str, model: Model, origin: Origin, data: DataFolder, episode: Episode) -> Clip:
    """Runs a model on one episode, and returns its trace with what made it."""
    trace = trace_of_model(titled(name, origin.caveats), model, data, episode)
    return Clip(trace, origin.tags, origin.request, origin.source | {"title": trace.title})


def write_video(
    clips: Sequence[Clip],
    config: Config,
    data: DataFolder,
    folder: Path,
    size: tuple[int, int] = DEFAULT_SIZE,
    fps: int = DEFAULT_FPS,
    pictures: str | None = None,
) -> Path:
    """Films one clip, or two of one episode side by side. Returns the MP4's path; the GIF lies beside it."""
    _check_format(size, fps, pictures)
    check_writable("--out", [folder])
    traces = [clip.trace for clip in clips]
    episode = traces[0].episode
    vision = for_filming(config.vision, data, episode.scan, pictures)
    device = resolve_device(config.device)
    request = {"takes": [clip.request for clip in clips], "size": list(size), "fps": fps, "pictures": vision.source}
    request |= {"protocol": config.protocol, "inputs": split_digests(episode.instr_id, [episode], vision, data)}
    provenance = Provenance(request=request, source={"takes": [clip.source for clip in clips]})
    output = _result_files(folder, clips).for_request(provenance)
    source = open_source(vision, data, device, finest=True)
    scores = [_scores(trace, config, data) for trace in traces]
    other = (traces[1], scores[1]) if len(traces) > 1 else None
    house = data.house(episode.scan)
    renderer = FrameRenderer(traces[0], house, source, scores[0], picture_label(vision), size, device, other=other)
    output.clear_for(provenance)
    _write_mp4(output.path, renderer.frames(fps), size, fps)
    with atomic_path(output.files[1].absolute()) as scratch:
        command = [
            imageio_ffmpeg.get_ffmpeg_exe(),
            "-v",
            "error",
            "-i",
            output.path.absolute(),
            "-vf",
            _GIF_FILTER,
            scratch,
        ]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    output.record(provenance)
    return output.path


def record_model(model: Model, origin: Origin, data: DataFolder, episode: Episode, run: RunFolder) -> Path:
    return write_video([clip_of_model(run.name, model, origin, data, episode)], model.config, data, run.videos)


def _check_format(size: tuple[int, int], fps: int, pictures: str | None) -> None:
    if len(size) != 2 or not all(isinstance(side, int) and side % 2 == 0 and 160 <= side <= 7680 for side in size):
        raise UserError(f"A video's size must be (width, height), both even and 160 to 7680, not {size!r}.")
    if not (isinstance(fps, int) and 1 <= fps <= 120):
        raise UserError(f"A video's fps must be a whole number from 1 to 120, not {fps}.")
    if pictures not in (None, "mesh", "skybox"):
        raise UserError(f"A video's pictures must be mesh or skybox, not {pictures!r}.")


def _result_files(folder: Path, clips: Sequence[Clip]) -> ResultFiles:
    stem = re.sub(r"[^\w-]", "_", clips[0].trace.episode.instr_id)[:100]
    if len(clips) > 1:
        stem += "_compared"
    name = ".".join([stem, *dict.fromkeys(tag for clip in clips for tag in clip.tags)])
    return ResultFiles(name, lambda name: [folder / f"{name}.{kind}" for kind in ("mp4", "gif", "provenance.json")])


def _scores(trace: EpisodeTrace, config: Config, data: DataFolder) -> Scores:
    """Returns a trace's scores, which are empty if its episode has no goal."""
    episode = trace.episode
    if not has_goals([episode]):
        return {}
    predictions = Predictions({episode.instr_id: trace.trajectory}, {episode.instr_id: trace.predicted_object})
    return score_predictions(data, [episode], predictions, config.metric_options)[episode.instr_id]


def _write_mp4(path: Path, frames: Iterable[Image.Image], size: tuple[int, int], fps: int) -> None:
    options = ["-crf", "19", "-preset", "veryfast", "-movflags", "+faststart"]
    with preemption.deferred(), atomic_path(path.absolute()) as scratch:
        writer = imageio_ffmpeg.write_frames(
            str(scratch),
            size,
            fps=fps,
            quality=None,
            codec="libx264",
            macro_block_size=2,
            ffmpeg_log_level="error",
            output_params=options,
        )
        with closing(writer):
            writer.send(None)
            for frame in frames:
                if preemption.requested():
                    raise preemption.Preempted(f"Stopped on request, before {path.name} was finished.")
                writer.send(frame.tobytes())
