"""A run's folder: its config, checkpoints, logs, predictions and videos."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from habitat_sdb.common import preemption, ranks
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import Damaged, UserError, name_a_few
from habitat_sdb.common.files import atomic_path, write_bytes
from habitat_sdb.configs.habitat import habitat_yaml
from habitat_sdb.configs.loading import changed_keys, flatten, from_settings, import_plugins, to_settings
from habitat_sdb.configs.schema import Config, VisionConfig
from habitat_sdb.data.folder import configured_roots
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.checkpoint import Checkpoint, save_checkpoint
from habitat_sdb.runs.released import ReleasedCheckpoint, open_checkpoint
from habitat_sdb.runs.tensor_files import verify

MACHINE_KEYS = ("data", "device", "compile", "plugins", "vision.scene_memory_gb", "vision.compile", "eval.batch_size")
# Compared through VisionConfig.identity, and by the checksum once the pictures are open.
_PICTURE_KEYS = tuple(f"vision.{key}" for key in (*VisionConfig().identity, "checksum"))
_RESUME_KEYS = (
    *MACHINE_KEYS,
    *_PICTURE_KEYS,
    *(f"train.{key}" for key in ("iterations", "runner", "precision", "init", "log_every", "validate_every")),
    *(
        f"federated.{key}"
        for key in ("rounds", "validate_every", "checkpoint_every", "memory_gb", "wait_s", "timeout_s")
    ),
    *("policy.cache_gb", "policy.qformer", "privacy.max_epsilon"),
)
_EVALUATION_KEYS = (
    *MACHINE_KEYS,
    *_PICTURE_KEYS,
    *("seed", "protocol", "eval", "habitat", "benchmark.shuffle_instructions", "benchmark.languages", "vision.blank"),
    *("train.precision", "policy.max_steps", "policy.mask_visited", "sdb.rho", "sdb.execution", "sdb.confident"),
    *(f"policy.{key}" for key in ("cache_gb", "thought_source", "beams", "max_thought_tokens", "repetition_penalty")),
)


def _differences(trained: VisionConfig, offered: Mapping[str, Any]) -> list[str]:
    """Runs from before there were checksums have none to compare."""
    own = trained.identity | ({"checksum": trained.checksum} if trained.checksum else {})
    return [f"vision.{key}" for key, value in own.items() if offered.get(key, value) != value]


def other_pictures(trained: VisionConfig, offered: VisionConfig) -> list[str]:
    """The keys in which two sets of pictures differ."""
    return _differences(trained, offered.identity | {"checksum": offered.checksum})


def check_same_pictures(trained: VisionConfig, offered: Mapping[str, Any]) -> None:
    if changed := _differences(trained, offered):
        raise UserError(
            f"{name_a_few(changed)} cannot change after training, since the agent would see other pictures. "
            "Add eval.other_pictures=true if you mean that."
        )


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.videos = self.path / "videos"
        self._lone_checkpoint: Path | None = None

    @classmethod
    def to_evaluate(cls, path: Path | str) -> "RunFolder":
        """A run, or a lone checkpoint file, whose predictions and videos then go under runs/."""
        if not Path(path).is_file():
            return cls(path)
        folder = cls(Path("runs", f"{Path(path).name}-{digest(str(Path(path).resolve()))[:6]}"))
        folder._lone_checkpoint = Path(path)
        return folder

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    def predictions_path(self, config: Config, split: str) -> Path:
        """Controls and samples get names of their own, so that they never replace a submission file."""
        tags = {
            "shuffled": config.benchmark.shuffle_instructions,
            "blank": config.vision.blank,
            "_".join(config.benchmark.languages): config.benchmark.languages,
            f"confident{config.sdb.confident}": config.sdb.confident is not None,
            "other_pictures": config.eval.other_pictures,
            f"sample{config.eval.episodes}": config.eval.episodes,
        }
        return (
            self.path / "predictions" / ".".join([Path(split).name, *(tag for tag, on in tags.items() if on), "json"])
        )

    def traces_path(self, predictions: Path) -> Path:
        """What the policy weighed at each step of those predictions."""
        return self.path / "traces" / predictions.name

    def open(self, checkpoint: str = "best", changes: Mapping[str, Any] = {}) -> tuple[Checkpoint, Config]:
        """A checkpoint (best, latest or a path) and its config, with settings for evaluation laid over it."""
        path = self.checkpoint_path(checkpoint) if checkpoint in ("best", "latest", "previous") else Path(checkpoint)
        path = self._lone_checkpoint or path
        if checkpoint == "best" and not path.exists():
            # A federation keeps only its last round, so that nothing is picked on the reported split.
            path = self.checkpoint_path("latest" if self.checkpoint_path("latest").exists() else "previous")
        if not path.is_file():
            raise UserError(f"There is no checkpoint at {path}. Give a folder that `habitat-sdb train` wrote.")
        opened = open_checkpoint(path)
        # A stored run may name plug-ins, but only the user's own command imports any.
        import_plugins(changes.get("plugins", []))
        # The device and the data folders belong to this machine, not to the one that trained.
        roots = [*configured_roots(), *opened.settings["data"]["roots"], "data"]
        config = from_settings(
            opened.settings, {"device": "auto", "data": {"roots": list(dict.fromkeys(roots))}}, changes
        )
        trained = from_settings(opened.settings)
        # A released file does not say which benchmark it is for, nor how many heads it has.
        unrecorded = ("benchmark", "policy", "vision.object_names") if isinstance(opened, ReleasedCheckpoint) else ()
        if refused := changed_keys(to_settings(trained), to_settings(config), (*_EVALUATION_KEYS, *unrecorded)):
            raise UserError(f"{name_a_few(refused)} cannot change after training. Train a new run instead.")
        if not config.eval.other_pictures:
            check_same_pictures(trained.vision, config.vision.identity | {"checksum": config.vision.checksum})
        elif not config.vision.tune:
            config.vision.checksum = None
        return opened, config

    @contextmanager
    def training(self, config: Config) -> Iterator[Checkpoint | None]:
        """Holds the folder for one trainer, and gives the checkpoint to resume from, if there is one."""
        with ExitStack() as held:
            resumed = ranks.on_leader(lambda: self._claim(config, held))
            try:
                with preemption.deferred():
                    yield resumed
            except OSError as error:
                kept = (
                    "The last checkpoint is intact"
                    if self.checkpoint_path("latest").exists()
                    else "Nothing was saved yet"
                )
                raise UserError(
                    f"Training in {self.path} stopped: {error}. {kept}; mend that and run again."
                ) from error

    def save(self, name: str, model: Model, progress: Mapping[str, Any], tensors: Mapping[str, Tensor] = {}) -> None:
        """A new `latest` makes the old one `previous`, once it is whole."""

        def write() -> None:
            save_checkpoint(new := self.checkpoint_path(".partial-new"), model, progress, tensors)
            if name == "latest" and self.checkpoint_path(name).exists():
                self.checkpoint_path(name).replace(self.checkpoint_path("previous"))
            new.replace(self.checkpoint_path(name))

        ranks.on_leader(write)

    def write_configs(self, config: Config) -> None:
        if not ranks.leads():
            return
        write_bytes(self.path / "habitat.yaml", habitat_yaml(config).encode())
        write_bytes(self.path / "config.yaml", yaml.safe_dump(to_settings(config), sort_keys=False).encode())

    def _claim(self, config: Config, held: ExitStack) -> Checkpoint | None:
        occupied = any((self.path / name).exists() for name in ("config.yaml", "metrics.jsonl"))
        if self.path.is_file() or (occupied and not (self.path / "habitat.yaml").exists()):
            raise UserError(f"{self.path} holds something other than a run. Choose another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout as error:
            raise UserError(f"Another process is training in {self.path}. Choose another --out.") from error
        if checkpoint := self._last_whole():
            self._check_unchanged(checkpoint, config)
            checkpoint = self._tidied(checkpoint)
        elif (best := self.checkpoint_path("best")).exists():
            raise UserError(f"{self.path} has no latest checkpoint. Move {best} away, or choose another --out.")
        for scratch in self.checkpoint_path("latest").parent.rglob(".*"):
            if scratch.name.startswith((".partial-", ".tmp")):
                scratch.unlink()
        return checkpoint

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
                    f"{faults[0]} Resuming from the one before, at step {checkpoint.progress['step']:,}.",
                    file=sys.stderr,
                )
            return checkpoint
        if faults:
            raise Damaged(f"{faults[0]} No earlier one is whole. Restore it, or choose another --out.")
        return None

    def _tidied(self, checkpoint: Checkpoint) -> Checkpoint:
        """Finishes whatever a kill between two renames left undone."""
        latest, best, chosen = (
            self.checkpoint_path("latest"),
            self.checkpoint_path("best"),
            checkpoint.progress.get("best"),
        )
        if checkpoint.path != latest:
            if latest.exists():
                latest.replace(self.checkpoint_path("damaged"))
            checkpoint.path.replace(latest)
        if chosen and chosen["step"] == checkpoint.progress["step"] and not best.exists():
            with atomic_path(best) as scratch:
                shutil.copyfile(latest, scratch)
        return Checkpoint.open(latest)

    def _check_unchanged(self, checkpoint: Checkpoint, config: Config) -> None:
        trained = from_settings(checkpoint.settings)
        before = to_settings(trained)
        if changed := changed_keys(before, to_settings(config), _RESUME_KEYS) + other_pictures(
            trained.vision, config.vision
        ):
            old = flatten(before)
            settings = name_a_few(f"{key}={old.get(key)}" for key in changed)
            raise UserError(
                f"{self.path} was trained with {settings}. Restore that to resume, or choose another --out."
            )
