"""Opening a checkpoint that another code base saved as one of ours, through its policy's `CheckpointAdapter`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import load_config, to_settings
from habitat_sdb.configs.policies import POLICY_SCHEMAS
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.trainers import resolve
from habitat_sdb.policies.checkpoint_adapter import CheckpointAdapter, Weights, read_pickled
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.policies.wrapper import innermost
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.tensor_files import tensors_digest
from habitat_sdb.vision.sources.factory import PUBLISHED_FEATURES, PUBLISHED_OBJECTS


@dataclass(frozen=True)
class ReleasedCheckpoint(Checkpoint):
    """A checkpoint whose settings are read off its weights, and whose pictures are the published feature files."""

    weights: Weights
    adapter: CheckpointAdapter

    @property
    def weights_digest(self) -> str:
        """A digest of the network's weights in the file."""
        return tensors_digest(self.weights)

    def model(self, config: Config, device: torch.device) -> Model:
        """Builds the configured policy, and lets the adapter load the weights into it."""
        self.adapter.validate(config, self.path)
        # A pretraining file leaves some weights fresh, and those must be the same every time.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            model = build_model(config, self.feature_width, self.adapter.tokenizer(config))
        self.adapter.load(innermost(model.policy), self.weights, config, self.path)
        model.policy.to(device).eval()
        return model


def open_checkpoint(path: Path) -> Checkpoint:
    """Opens one of our checkpoints, or a released one."""
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{" or path.suffix == ".safetensors":
        return Checkpoint.open(path)
    # PyTorch's files are zip archives or, from before 1.6, bare pickles.
    if not start.startswith((b"PK", b"\x80")):
        raise UserError(
            f"{path} is not a checkpoint. Give a run's folder, a .safetensors file or a released checkpoint."
        )
    tensors, step = _tensors_and_step(read_pickled(path))
    adapters = _adapters()
    for adapter in adapters:
        weights = adapter.own_weights(tensors)
        if weights is not None:
            return _released(path, adapter, weights, step)
    families = ", ".join(sorted(adapter.family for adapter in adapters))
    raise UserError(f"{path} is not a checkpoint of any of {families}. For a plug-in's policy, add its plugins=[...].")


def _adapters() -> list[CheckpointAdapter]:
    """Returns every policy's adapter. The latest comes first, so that a plug-in may claim a variant of ours."""
    references = dict.fromkeys(schema.checkpoint_adapter for schema in POLICY_SCHEMAS.values())
    return [resolve(reference)() for reference in reversed(references) if reference]


def _tensors_and_step(saved: Mapping[str, Any]) -> tuple[dict[str, Tensor], int]:
    """Returns a file's tensors by name, and its iteration. The file is one state dict, or has one for each network."""
    networks = {name: part for name, part in saved.items() if isinstance(part, Mapping) and "state_dict" in part}
    flat = {f"{name}.{key}": value for name, part in networks.items() for key, value in part["state_dict"].items()}
    tensors = {key.replace("module.", ""): value for key, value in (flat or saved).items() if isinstance(value, Tensor)}
    step = max((int(part.get("epoch", 1)) - 1 for part in networks.values()), default=0)
    return tensors, step


def _released(path: Path, adapter: CheckpointAdapter, weights: Weights, step: int) -> ReleasedCheckpoint:
    try:
        release = adapter.describe(weights, path)
    except KeyError as error:
        raise UserError(f"{path} is no whole {adapter.family} checkpoint: it lacks {error.args[0]}.") from error
    config = load_config(release.experiment, list(release.groups))
    published = {
        "vision.source": PUBLISHED_FEATURES.get(config.vision.encoder, "skybox"),
        "vision.objects": PUBLISHED_OBJECTS.get(config.benchmark.name),
    }
    settings = to_settings(config.with_changes({**published, **release.settings}))
    return ReleasedCheckpoint(path, settings, "", release.feature_width, Progress("released", step), weights, adapter)
