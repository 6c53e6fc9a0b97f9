"""What every trainer starts from: its episodes, its world and its first weights."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from habitat_sdb.common import ranks
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import from_settings
from habitat_sdb.configs.policies import GoatConfig, NavGptConfig
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.envs.world import World
from habitat_sdb.policies.duet.pretraining import Pretraining
from habitat_sdb.policies.goat.dictionaries import read_published
from habitat_sdb.policies.goat.policy import Goat
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.policies.wrapper import Wrapper, innermost
from habitat_sdb.runs.changes import DONOR_KEYS, other_pictures
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import split_digests
from habitat_sdb.runs.released import COMPANION_FILES, ReleasedCheckpoint
from habitat_sdb.trainers.evaluation import open_world
from habitat_sdb.vision.sources.choice import settled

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
    donors = {} if house else _donors(config)
    if isinstance(donor := donors.get("train.init"), ReleasedCheckpoint):
        _follow_release(config, donor)
    config.vision = settled(config.vision, data, sorted({e.scan for episodes in used.values() for e in episodes}))
    recorded = config.inputs
    config.inputs = {key: checkpoint.weights_digest for key, checkpoint in donors.items()}
    for name, episodes in used.items():
        config.inputs |= split_digests(name, episodes, config.vision, data)
    other = [key for key, value in recorded.items() if config.inputs.get(key, value) != value]
    if other and not house and ranks.leads():
        print(
            f"This is no repeat of the run that wrote this config: it has other {name_a_few(other)}.", file=sys.stderr
        )
    return [splits[name] for name in sources], validation, data


def _donors(config: Config) -> dict[str, Checkpoint]:
    """Those that can be opened. A run that is resumed no longer needs the one that it began from."""
    donors = {}
    for key, path in zip(DONOR_KEYS, (config.train.init, config.back_translation.speaker), strict=True):
        with suppress(UserError):
            if path:
                donors[key] = RunFolder.to_evaluate(path).checkpoint()
    return donors


def _follow_release(config: Config, donor: ReleasedCheckpoint) -> None:
    if config.vision.source == "auto" and not config.vision.pixels:
        # Released weights mean something only on the features that they were trained on.
        config.vision.source = donor.settings["vision"]["source"]
    if isinstance(config.policy, NavGptConfig):
        config.policy.candidate = donor.settings["policy"].get("candidate", "")
        config.policy.wrap_headings = False


def open_splits(
    config: Config, house: str | None = None, trains: bool = True
) -> tuple[list[list[Episode]], dict[str, list[Episode]], World]:
    """As `read_splits`, with a world that holds all their houses, and the settings that follow from it filled in."""
    training, validation, data = read_splits(config, house, trains)
    everything = [episode for episodes in (*training, *validation.values()) for episode in episodes]
    world = open_world(config, data, everything, config.train.runner)
    stage = world.stage
    first = torch.zeros(1, dtype=torch.long, device=world.atlas.device)
    config.vision = stage.vision
    config.policy.object_width = stage.objects.width if stage.objects else 0
    if isinstance(config.policy, GoatConfig):
        config.policy.object_names = _OBJECT_NAMES if stage.objects and config.vision.object_names else 0
    if config.trainer == "pretrain":
        config.pretrain.view_classes = stage.panoramas.class_logits(first).size(2)
        config.pretrain.object_classes = stage.objects.class_logits(first).size(2) if stage.objects else 0
    return training, validation, world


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


def _inherit(policy: torch.nn.Module, donor: torch.nn.Module) -> None:
    """A fresh SDB, or a trainable encoder, may be put around a trained host, and pretraining's heads are left."""
    if isinstance(donor, Pretraining) and not isinstance(policy, Pretraining):
        _inherit(policy, donor.host)
    elif not isinstance(policy, Wrapper):
        policy.load_state_dict(donor.state_dict())
    elif type(policy) is type(donor) and isinstance(donor, Wrapper):
        _inherit(policy.host, donor.host)
        own = {name: tensor for name, tensor in donor.state_dict().items() if not name.startswith("host.")}
        policy.load_state_dict(own | policy.host.state_dict(prefix="host."))
    else:
        _inherit(policy.host, donor)


def starting_model(config: Config, feature_width: int, resumed: Checkpoint | None) -> Model:
    device = resolve_device(config.device)
    source = config.train.init
    if resumed:
        return resumed.model(config, device)._replace(personal=None)
    donor = open_trained("train.init", source, config, device) if source else None
    torch.manual_seed(config.seed)
    model = build_model(config, feature_width, donor.reader.definition if donor else None)
    if donor:
        try:
            _inherit(model.policy, donor.policy)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(f"train.init={source} holds another policy or size: {reason}") from error
    else:
        model.policy.load_pretrained()
    if isinstance(host := innermost(model.policy), Goat):
        read_published(host, open_data(config.data, config.benchmark.name), np.random.default_rng(config.seed))
    model.policy.to(device)
    return model
