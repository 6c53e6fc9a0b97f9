"""TensorBoard and Weights & Biases, behind one interface."""

import io
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import yaml
from PIL import Image

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import write_bytes
from habitat_sdb.configs.loading import flatten, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.sharing import without_local_paths


class Dashboard(Protocol):
    def add_scalars(self, values: Mapping[str, float], step: int) -> None: ...

    def add_gif(self, name: str, gif: bytes, step: int) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, config: Config, resumed_at: int) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_at + 1)
        settings = to_settings(without_local_paths(config))
        # The text tab reads Markdown, which shows indented lines as they are.
        lines = yaml.safe_dump(settings, sort_keys=False).splitlines()
        self._writer.add_text("settings", "\n".join(f"    {line}" for line in lines), resumed_at + 1)
        hyperparameters = {
            key: value if isinstance(value, int | float) else str(value) for key, value in flatten(settings).items()
        }
        scores = [f"{split}/{config.train.best_by}" for split in config.benchmark.validation_splits]
        # `add_hparams` would log a made-up value of each score, in a run of its own.
        for summary in hparams(hyperparameters, dict.fromkeys(scores, 0)):
            self._add_summary(summary, resumed_at + 1)

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def add_gif(self, name: str, gif: bytes, step: int) -> None:
        """Writes a GIF as an image summary, as `add_video` does, but with no need of moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        width, height = Image.open(io.BytesIO(gif)).size
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=gif)
        self._add_summary(Summary(value=[Summary.Value(tag=name, image=image)]), step)

    def close(self) -> None:
        self._writer.close()

    def _add_summary(self, summary: object, step: int) -> None:
        assert self._writer.file_writer
        self._writer.file_writer.add_summary(summary, step)


class WeightsAndBiases:
    """A resumed run carries on the same W&B run. W&B's own variables, such as WANDB_MODE, apply."""

    def __init__(self, folder: Path, config: Config, resumed_at: int) -> None:
        if not find_spec("wandb"):
            raise UserError('train.wandb needs Weights & Biases. Install it with pip install "habitat-sdb[wandb]".')
        import wandb

        id_file = folder / "wandb" / "id.txt"
        if not (resumed_at and id_file.exists()):
            write_bytes(id_file, uuid.uuid4().hex[:12].encode())
        try:
            self._run = wandb.init(
                project=config.train.wandb,
                name=folder.resolve().name,
                id=id_file.read_text(),
                resume="allow",
                reinit="create_new",
                dir=folder,
                # The console names the data folders.
                settings=wandb.Settings(console="off"),
                config=to_settings(without_local_paths(config)),
            )
        except wandb.Error as error:
            raise UserError(
                f"train.wandb: {str(error).splitlines()[0]} docs/sharing.md lists W&B's variables."
            ) from error
        # W&B drops a row whose own step goes back, as ours does when a run resumes.
        self._run.define_metric("*", step_metric="step")

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def add_gif(self, name: str, gif: bytes, step: int) -> None:
        import wandb

        self._run.log({name: wandb.Video(io.BytesIO(gif), format="gif"), "step": step})

    def close(self) -> None:
        self._run.finish()
