"""Checkpoints: weights, config, tokenizer and progress in one file."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import Damaged, UserError
from habitat_sdb.configs.loading import refuse_interpolation, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.policies.runtime.personal import PersonalModels
from habitat_sdb.runs.clients import clients_folder, read_client
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.tensor_files import prefixed, read_metadata, read_tensors, stored_digest, write_tensors

FORMAT_VERSION = 2
POLICY = "policy/"
OPTIMISER = "optimiser/"
NAMES = ("best", "latest", "previous")


def all_finite(weights: Mapping[str, Tensor]) -> bool:
    return bool(torch.stack([tensor.sum() for tensor in weights.values()]).isfinite().all())


def save_checkpoint(path: Path, model: Model, progress: Progress, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Writes a checkpoint. `tensors` is whatever the trainer needs to resume, beside the weights."""
    metadata = {
        "habitat_sdb_format": str(FORMAT_VERSION),
        "config": json.dumps(to_settings(model.config)),
        "tokenizer": model.tokenizer.definition,
        "feature_width": str(model.feature_width),
        "progress": progress.to_json(),
    }
    write_tensors(path, prefixed(POLICY, model.policy.state_dict()) | dict(tensors or {}), metadata)


def with_personal_models(global_digest: str, checkpoint: Path, progress: Progress) -> str:
    """Returns a digest of all the weights that act in a checkpoint: the global and the personal ones."""
    files = [clients_folder(checkpoint) / Path(progress.clients[scan]).name for scan in progress.personal]
    return digest(global_digest, [stored_digest(file, "weights/") for file in files])


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file's header. Its tensors are read only on demand."""

    path: Path
    settings: dict[str, Any]
    tokenizer: str
    feature_width: int
    progress: Progress

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Reads a checkpoint's header, and refuses one of a newer format."""
        metadata = read_metadata(path)
        try:
            version = int(metadata["habitat_sdb_format"])
            if version > FORMAT_VERSION:
                raise UserError(f"{path} has format {version}, newer than {FORMAT_VERSION}. Upgrade habitat-sdb.")
            settings = json.loads(metadata["config"])
            progress = Progress.from_json(metadata["progress"])
            refuse_interpolation(repr(settings), path)
            return cls(path, settings, metadata["tokenizer"], int(metadata["feature_width"]), progress)
        except (KeyError, TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise Damaged(f"{path} is damaged or is not a habitat-sdb checkpoint ({error}).") from error

    @property
    def client_files(self) -> list[Path]:
        return [clients_folder(self.path) / Path(name).name for name in self.progress.clients.values()]

    @property
    def weights_digest(self) -> str:
        return with_personal_models(stored_digest(self.path, POLICY), self.path, self.progress)

    @property
    def unfinished(self) -> str | None:
        """How far its run has come, if that is short of the end. Only a run's last checkpoint can tell."""
        if self.path.stem in NAMES:
            for name in ("latest", "previous"):
                with suppress(Damaged):
                    return Checkpoint.open(self.path.with_stem(name))._shortfall()
        return None if self.progress.chosen_by else self._shortfall()

    def _shortfall(self) -> str | None:
        progress = self.progress
        # One house's model has no length of its own, and a released one has none on record.
        if progress.kind in ("exported", "released"):
            return progress.unfinished
        length = (
            self.settings["federated"]["rounds"] if progress.is_federation else self.settings["train"]["iterations"]
        )
        if progress.step >= length and not progress.unvalidated:
            return None
        return f"unfinished, at {progress.unit} {progress.step:,} of {length:,}"

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return read_tensors(self.path, prefix)

    def model(self, config: Config, device: torch.device) -> Model:
        """Builds the model that `config` describes, with these weights, in evaluation mode."""
        model = build_model(config, self.feature_width, self.tokenizer)
        weights = self.tensors(POLICY)
        if not all_finite(weights):
            raise UserError(
                f"{self.path} holds weights that are not finite. Use an earlier checkpoint, or train again."
            )
        try:
            model.policy.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"{self.path} does not fit its policy: {' '.join(str(error).split())[:300]}") from error
        model.policy.to(device).eval()
        if not self.progress.personal:
            return model

        def weights_of(scan: str) -> dict[str, Tensor]:
            return read_client(clients_folder(self.path), self.progress.clients[scan], ("weights",)).weights

        return model._replace(personal=PersonalModels(model.policy, weights, set(self.progress.personal), weights_of))


def optimiser_tensors(optimiser: torch.optim.Optimizer, policy: torch.nn.Module) -> dict[str, Tensor]:
    """Returns an optimiser's state by parameter name, so that the groups' order is no part of the format."""
    return {
        f"{name}/{kind}": value
        for name, parameter in policy.named_parameters()
        for kind, value in optimiser.state.get(parameter, {}).items()
    }


def load_optimiser(optimiser: torch.optim.Optimizer, policy: torch.nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Gives an optimiser the state that `optimiser_tensors` returned."""
    ordered = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    place = {parameter: index for index, parameter in enumerate(ordered)}
    parameters = dict(policy.named_parameters())
    state: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        name, _, kind = key.rpartition("/")
        state[place[parameters[name]]][kind] = value.clone()
    optimiser.load_state_dict({"state": dict(state), "param_groups": optimiser.state_dict()["param_groups"]})
