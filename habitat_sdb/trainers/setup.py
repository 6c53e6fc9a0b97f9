"""What every trainer starts from: its episodes, its world and its first weights."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import from_settings
from habitat_sdb.configs.policies import GoatConfig, NavGptConfig
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.policies.duet.pretraining import Pretraining
from habitat_sdb.policies.goat.dictionaries import read_published
from habitat_sdb.policies.goat.policy import Goat
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.policies.wrapper import Wrapper, innermost
from habitat_sdb.runs.changes import PRETRAINED_KEYS, other_pictures
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import split_digests
from habitat_sdb.runs.released import COMPANION_FILES, ReleasedCheckpoint
from habitat_sdb.trainers.evaluation import open_env
from habitat_sdb.vision.sources.factory import resolve_source

_ENCODING_KEYS = {"vision.encoder", "vision.projected", "vision.checksum"}
_OBJECT_NAMES = 45


def read_splits(
    config: Config, house: str | None = None, trains: bool = True
) -> tuple[list[list[Episode]], dict[str, list[Episode]], DataFolder]:
    """The real and any augmented training episodes, and each validation split.

    Also settles the source of pictures and fills in `config.inputs`, so that the run records them. With `house`,
    no other house's files are needed.
    """
    benchmark = config.benchmark
    data = open_data(config.data, benchmark.name)
    sources = [benchmark.train_split, *filter(None, [benchmark.augmented])] if trains else []
    splits = {name: load_split(data, benchmark, name, house) for name in (*sources, *benchmark.validation_splits)}
    for name, episodes in splits.items():
        if not has_goals(episodes):
            raise UserError(f"The split {name} has no goals, so it can neither train nor validate.")
    validation = {name: spread_sample(splits[name], config.eval.episodes) for name in benchmark.validation_splits}
    used = validation | {name: splits[name] for name in sources}
    # A home gets its weights from the server, and opens no path that the server names.
    checkpoints = {} if house else _pretrained_checkpoints(config)
    if isinstance(pretrained := checkpoints.get("train.init"), ReleasedCheckpoint):
        _follow_release(config, pretrained)
    config.vision = resolve_source(
        config.vision, data, sorted({e.scan for episodes in used.values() for e in episodes})
    )
    recorded = config.inputs
    config.inputs = {key: checkpoint.weights_digest for key, checkpoint in checkpoints.items()}
    for name, episodes in used.items():
        config.inputs |= split_digests(name, episodes, config.vision, data)
    other = [key for key, value in recorded.items() if config.inputs.get(key, value) != value]
    if other and not house and distributed.is_main():
        print(
            f"This is no repeat of the run that wrote this config: it has other {name_a_few(other)}.", file=sys.stderr
        )
    return [splits[name] for name in sources], validation, data


def _pretrained_checkpoints(config: Config) -> dict[str, Checkpoint]:
    """Those that can be opened. A run that is resumed no longer needs the one that it began from."""
    checkpoints = {}
    for key, path in zip(PRETRAINED_KEYS, (config.train.init, config.back_translation.speaker), strict=True):
        with suppress(UserError):
            if path:
                checkpoints[key] = RunFolder.to_evaluate(path).checkpoint()
    return checkpoints


def _follow_release(config: Config, pretrained: ReleasedCheckpoint) -> None:
    if config.vision.source == "auto" and not config.vision.pixels:
        # Released weights mean something only on the features that they were trained on.
        config.vision.source = pretrained.settings["vision"]["source"]
    if isinstance(config.policy, NavGptConfig):
        config.policy.candidate = pretrained.settings["policy"].get("candidate", "")
        config.policy.wrap_headings = False


def open_splits(
    config: Config, house: str | None = None, trains: bool = True
) -> tuple[list[list[Episode]], dict[str, list[Episode]], BatchedEnv]:
    """As `read_splits`, with a world that holds all their houses, and the settings that follow from it filled in."""
    training, validation, data = read_splits(config, house, trains)
    everything = [episode for episodes in (*training, *validation.values()) for episode in episodes]
    env = open_env(config, data, everything, config.train.runner)
    assets = env.assets
    first = torch.zeros(1, dtype=torch.long, device=env.graphs.device)
    config.vision = assets.vision
    config.policy.object_width = assets.objects.width if assets.objects else 0
    if isinstance(config.policy, GoatConfig):
        config.policy.object_names = _OBJECT_NAMES if assets.objects and config.vision.object_names else 0
    if config.trainer == "pretrain":
        config.pretrain.view_classes = assets.panoramas.class_logits(first).size(2)
        config.pretrain.object_classes = assets.objects.class_logits(first).size(2) if assets.objects else 0
    return training, validation, env


def open_trained(setting: str, source: str, config: Config, device: torch.device) -> Model:
    """The model in a run's folder or a checkpoint file, which must have seen the same kind of features."""
    checkpoint = RunFolder.to_evaluate(source).checkpoint()
    if Path(source).is_dir() and checkpoint.unfinished:
        raise UserError(f"{source} is {checkpoint.unfinished}. Finish it, or give {setting}={checkpoint.path}.")
    theirs = from_settings(checkpoint.settings)
    theirs.data = config.data
    if isinstance(checkpoint, ReleasedCheckpoint) and type(theirs.policy) is type(config.policy):
        # The files that go with released weights are named by the user's own settings.
        for key in (*COMPANION_FILES, "prompt", "blip", "tokenizer"):
            if getattr(config.policy, key, None):
                setattr(theirs.policy, key, getattr(config.policy, key))
    # Houses, and how their pictures are made, may differ: that is what fine-tuning is for.
    if changed := sorted(set(other_pictures(theirs.vision, config.vision)) & _ENCODING_KEYS):
        raise UserError(f"{setting}={source} was trained with another {name_a_few(changed)}. Match it.")
    return checkpoint.model(theirs, device)


def _inherit(policy: torch.nn.Module, pretrained: torch.nn.Module) -> None:
    """A fresh SDB, or a trainable encoder, may be put around a trained host, and pretraining's heads are left."""
    if isinstance(pretrained, Pretraining) and not isinstance(policy, Pretraining):
        _inherit(policy, pretrained.backbone)
    elif not isinstance(policy, Wrapper):
        policy.load_state_dict(pretrained.state_dict())
    elif type(policy) is type(pretrained) and isinstance(pretrained, Wrapper):
        _inherit(policy.backbone, pretrained.backbone)
        own = {name: tensor for name, tensor in pretrained.state_dict().items() if not name.startswith("host.")}
        policy.load_state_dict(own | policy.backbone.state_dict(prefix="host."))
    else:
        _inherit(policy.backbone, pretrained)


def starting_model(config: Config, feature_width: int, resumed: Checkpoint | None) -> Model:
    device = resolve_device(config.device)
    source = config.train.init
    if resumed:
        return resumed.model(config, device)._replace(personal=None)
    pretrained = open_trained("train.init", source, config, device) if source else None
    torch.manual_seed(config.seed)
    model = build_model(config, feature_width, pretrained.tokenizer.definition if pretrained else None)
    if pretrained:
        try:
            _inherit(model.policy, pretrained.policy)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"train.init={source} holds another policy or size: {reason}") from error
    else:
        model.policy.load_pretrained()
    if isinstance(backbone := innermost(model.policy), Goat):
        read_published(backbone, open_data(config.data, config.benchmark.name), np.random.default_rng(config.seed))
    model.policy.to(device)
    return model
