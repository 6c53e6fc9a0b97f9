"""A run's folder: its config, checkpoints, logs, predictions and videos."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import Damaged, UserError
from habitat_sdb.common.files import PathLike, atomic_path, can_write, write_bytes
from habitat_sdb.common.hub import download_run, is_hub_name
from habitat_sdb.common.outputs import ResultFiles, check_writable
from habitat_sdb.configs.habitat import habitat_yaml
from habitat_sdb.configs.loading import import_plugins, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.changes import evaluation_config, resumed_config
from habitat_sdb.runs.checkpoint import NAMES, Checkpoint, all_finite, save_checkpoint
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.released import open_checkpoint
from habitat_sdb.runs.tensor_files import verify

# What training would replace, or would leave to be taken for its own.
_CONTENTS = (
    "agent.json",
    "config.yaml",
    "habitat.yaml",
    "metrics.jsonl",
    "checkpoints/*.*",
    "predictions/*",
    "videos/*",
)
# Marks a run that has never saved, and so may be begun again.
_UNSAVED = ".unsaved"
# Marks a folder that is meant to be shared. It gets no results, since their records name local paths.
EXPORTED = ".exported"


def check_weights(weights: Mapping[str, Tensor], step: int) -> None:
    """Refuses weights that are not finite, before they can replace a checkpoint."""
    if not all_finite(weights):
        raise UserError(f"The weights were not finite after step {step:,}. Lower the rate; checkpoints are intact.")


class RunFolder:
    """A run's files, and the lock that lets only one trainer write them."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(os.path.expanduser(path))
        self.name = self.path.resolve().name
        # Where predictions and videos go.
        self.results = self.path
        self._lone_checkpoint: Path | None = None

    @classmethod
    def to_evaluate(cls, path: PathLike, out: PathLike | None = None) -> "RunFolder":
        """Opens a run, a lone checkpoint file or a Hugging Face name.

        The results of anything but a writable run that is no export go under runs/, unless `out` is given.
        """
        from_hub = is_hub_name(path)
        folder = cls(download_run(path) if from_hub else path)
        if folder.path.is_file():
            folder._lone_checkpoint = folder.path
        if from_hub:
            folder.name = Path(path).name
            folder.results = Path("runs", f"{folder.name}-{digest(Path(path).parts)[:6]}")
        elif folder.path.exists() and (not can_write(folder.path) or (folder.path / EXPORTED).exists()):
            folder.results = Path("runs", f"{folder.name}-{digest(str(folder.path.resolve()))[:6]}")
        if out:
            folder.results = Path(out).expanduser()
        return folder

    @property
    def videos(self) -> Path:
        return self.results / "videos"

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    def predictions(self, name: str) -> ResultFiles:
        """Returns the files of a result: the predictions, each step's decisions, and the provenance."""
        folders = ("predictions", "traces", "provenance")
        return ResultFiles(name, lambda name: [self.results / folder / f"{name}.json" for folder in folders])

    @classmethod
    def result_of(cls, predictions: Path) -> ResultFiles | None:
        """Returns the result that a predictions file belongs to, if it lies in a run's predictions/."""
        output = cls(predictions.resolve().parent.parent).predictions(predictions.resolve().stem)
        return output if output.path == predictions.resolve() else None

    def checkpoint(self, name: str = "best") -> Checkpoint:
        """Opens a checkpoint by one of NAMES, or by its path."""
        if self._lone_checkpoint:
            if name != "best":
                raise UserError(f"{self.path} is a checkpoint itself, so --checkpoint {name} has no effect.")
            return open_checkpoint(self._lone_checkpoint)
        if not self.path.is_dir():
            raise UserError(f"There is no run at {self.path}. Give a folder that `habitat-sdb train` wrote.")
        paths = [self.checkpoint_path(name) if name in NAMES else Path(name).expanduser()]
        if name == "best":
            # A federation keeps only its last round, so that nothing is picked on the reported split.
            paths += map(self.checkpoint_path, NAMES[1:])
        path = next(filter(Path.is_file, paths), None)
        if path:
            return open_checkpoint(path)
        if (self.path / _UNSAVED).exists():
            raise UserError(f"{self.path} is unfinished, and has no checkpoint yet. Train it further first.")
        if name not in NAMES:
            raise UserError(f"There is no checkpoint at {paths[0]}. Give one of {', '.join(NAMES)}, or a file.")
        raise UserError(f"There is no checkpoint at {paths[0]}. Give a folder that `habitat-sdb train` wrote.")

    def default_weights(self) -> str | None:
        """Returns the digest of the weights that `eval` takes by default, if they can be read."""
        with suppress(UserError):
            return self.checkpoint().weights_digest
        return None

    def open(self, checkpoint: str = "best", changes: Mapping[str, Any] = {}) -> tuple[Checkpoint, Config]:
        """Returns a checkpoint and its config, with settings for evaluation laid over that."""
        # A plug-in's policy may be the one that can open a released file.
        import_plugins(changes.get("plugins", []))
        opened = self.checkpoint(checkpoint)
        return opened, evaluation_config(opened, changes)

    @contextmanager
    def training(self, config: Config) -> Iterator[tuple[Config, Checkpoint | None]]:
        """Holds the folder for one trainer, and gives its config and any checkpoint to resume from."""
        with ExitStack() as held:
            inherited, resumed = distributed.on_main(lambda: self._claim(config, held))
            try:
                with preemption.deferred():
                    yield config.with_changes(inherited), resumed
            except OSError as error:
                kept = (
                    "The last checkpoint is intact"
                    if self.checkpoint_path("latest").exists()
                    else "Nothing was saved yet"
                )
                raise UserError(
                    f"Training in {self.path} stopped: {error}. {kept}; mend that and run again."
                ) from error

    def save(self, name: str, model: Model, progress: Progress, tensors: Mapping[str, Tensor] = {}) -> None:
        """Writes a checkpoint. Once a new `latest` is whole, the old one becomes `previous`."""

        def write() -> None:
            check_weights(model.policy.state_dict(), progress.step)
            new = self.checkpoint_path(".partial-new")
            save_checkpoint(new, model, progress, tensors)
            if name == "latest" and self.checkpoint_path(name).exists():
                self.checkpoint_path(name).replace(self.checkpoint_path("previous"))
            new.replace(self.checkpoint_path(name))
            (self.path / _UNSAVED).unlink(missing_ok=True)

        distributed.on_main(write)

    def write_configs(self, config: Config) -> None:
        """Writes config.yaml, and the same task for stock Habitat as habitat.yaml."""
        if not distributed.is_main():
            return
        write_bytes(self.path / "habitat.yaml", habitat_yaml(config).encode())
        write_bytes(self.path / "config.yaml", yaml.safe_dump(to_settings(config), sort_keys=False).encode())

    def _claim(self, config: Config, held: ExitStack) -> tuple[dict[str, Any], Checkpoint | None]:
        """Locks the folder. Returns the settings that a resumed run inherits, and its checkpoint."""
        check_writable("--out", [self.path])
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout as error:
            raise UserError(f"Another process is training in {self.path}. Choose another --out.") from error
        checkpoint = self._last_whole()
        if checkpoint:
            config = resumed_config(self.path, checkpoint, config)
            checkpoint = self._tidied(checkpoint)
            (self.path / _UNSAVED).unlink(missing_ok=True)
        elif not (self.path / _UNSAVED).exists():
            found = next((path for pattern in _CONTENTS for path in self.path.glob(pattern)), None)
            if found:
                raise UserError(
                    f"{self.path} holds {found.relative_to(self.path)}, but no latest checkpoint to resume from. "
                    "Choose another --out."
                )
            (self.path / _UNSAVED).touch()
        for scratch in self.checkpoint_path("latest").parent.rglob(".*"):
            if scratch.name.startswith((".partial-", ".tmp")):
                scratch.unlink()
        return {"train.init": config.train.init, "inputs": config.inputs}, checkpoint

    def _last_whole(self) -> Checkpoint | None:
        faults = []
        for path in filter(Path.exists, map(self.checkpoint_path, ("latest", "previous"))):
            try:
                checkpoint = Checkpoint.open(path)
                for file in (path, *checkpoint.client_files):
                    verify(file)
            except Damaged as fault:
                faults.append(fault)
                continue
            if faults:
                print(
                    f"{faults[0]} Resuming from the one before, at step {checkpoint.progress.step:,}.",
                    file=sys.stderr,
                )
            return checkpoint
        if faults:
            raise Damaged(f"{faults[0]} No earlier one is whole. Restore it, or choose another --out.")
        return None

    def _tidied(self, checkpoint: Checkpoint) -> Checkpoint:
        """Finishes whatever a kill between two renames left undone."""
        latest = self.checkpoint_path("latest")
        best = self.checkpoint_path("best")
        if checkpoint.path != latest:
            if latest.exists():
                latest.replace(self.checkpoint_path("damaged"))
            checkpoint.path.replace(latest)
        if checkpoint.progress.chosen_by and not best.exists():
            with atomic_path(best) as scratch:
                shutil.copyfile(latest, scratch)
        return Checkpoint.open(latest)
