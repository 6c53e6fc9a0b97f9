"""A short video of one validation episode, for the dashboards."""

import io
from collections.abc import Mapping

from PIL import Image

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import PredictedObject
from habitat_sdb.drawing.frames import FrameRenderer
from habitat_sdb.drawing.trace import EpisodeTrace
from habitat_sdb.runs.log import RunLog
from habitat_sdb.trainers.evaluation import Evaluation
from habitat_sdb.vision.sources.factory import for_filming, open_source

_SIZE = (640, 360)
_FRAME_MS = 1000


def log_video(log: RunLog, config: Config, results: Mapping[str, Evaluation], step: int) -> None:
    """Logs the last validation split's first episode, so that each validation shows the same one."""
    if not (config.train.video and results and distributed.is_main()):
        return
    split = list(results)[-1]
    try:
        first, *others = _frames(config, results[split], step)
    except UserError as error:
        # Stored features come with no pictures.
        log.say(f"No validation video: {error}", shown=False)
        return
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=others, duration=_FRAME_MS, loop=0)
    log.write_gif(step, f"{split}/video", gif.getvalue())


def _frames(config: Config, result: Evaluation, step: int) -> list[Image.Image]:
    episode = result.episodes[0]
    predicted_object = result.predictions.predicted_objects.get(episode.instr_id, PredictedObject())
    trace = EpisodeTrace(f"step {step:,}", episode, result.traces[episode.instr_id], predicted_object)
    vision = for_filming(config.vision, result.data, episode.scan).with_changes({"renderer": "builtin"})
    device = resolve_device(config.device)
    renderer = FrameRenderer(
        trace,
        result.data.house(episode.scan),
        open_source(vision, result.data, device),
        result.episode_scores[episode.instr_id],
        f"{vision.houses} pictures from {vision.source}",
        _SIZE,
        device,
        oversample=False,
    )
    return [frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in renderer.stills()]
