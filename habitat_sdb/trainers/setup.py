"""What every trainer starts from: its episodes, its environment and its resolved config."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split, load_training_split
from habitat_sdb.data.episode_table import representatives, scans_of
from habitat_sdb.data.episodes import Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.runs.changes import PRETRAINED_KEYS
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import split_digests
from habitat_sdb.runs.released import ReleasedCheckpoint
from habitat_sdb.trainers.evaluation import open_env
from habitat_sdb.trainers.mixing import config_of_set, data_of_set, naming_set, vision_of_set
from habitat_sdb.vision.sources.factory import resolve_source


class Splits(NamedTuple):
    """A run's episodes."""

    config: Config  # with its source of pictures chosen and its `inputs` filled in
    training: list[Sequence[Episode]]  # in the order of `benchmark.training_sets`
    validation: dict[str, list[Episode]]
    data: DataFolder


class Setup(NamedTuple):
    """A run's episodes, and the environment to walk them in."""

    config: Config  # with all that the data decides filled in
    training: list[Sequence[Episode]]
    validation: dict[str, list[Episode]]
    env: BatchedEnv  # holds the houses of all those episodes that have the run's own pictures


def read_splits(config: Config, house: str | None = None, trains: bool = True) -> Splits:
    """Reads a run's episodes, and works out the digests of its inputs. With `house`, no other's files are needed."""
    benchmark = config.benchmark
    data = open_data(config.data, benchmark.name)
    sets = benchmark.training_sets if trains else {}
    training = {key: read_training_set(key, config, data, house) for key in sets}
    whole = {name: load_split(data, benchmark, name, house) for name in benchmark.validation_splits}
    for name, episodes in (*((sets[key].split, training[key]) for key in sets), *whole.items()):
        if not has_goals(episodes):
            raise UserError(f"The split {name} has no goals, so it can neither train nor validate.")
    validation = {name: spread_sample(episodes, config.eval.episodes) for name, episodes in whole.items()}
    mixed = [key for key in sets if key.startswith("benchmark.mix.")]
    own = validation | {str(sets[key].split): training[key] for key in sets if key not in mixed}

    # A deployed client gets its weights from the server, and opens no path that the server names.
    pretrained = {} if house else _pretrained_checkpoints(config)
    initial = pretrained.get("train.init")
    if isinstance(initial, ReleasedCheckpoint):
        config = _following_release(config, initial)
    if initial:
        adapted_to = sorted({*config.adapted_to, *initial.settings.get("adapted_to", [])})
        config = config.with_changes({"adapted_to": adapted_to})
    scans = sorted({scan for episodes in own.values() for scan in scans_of(episodes)})
    vision = resolve_source(config.vision, data, scans)

    inputs = {key: checkpoint.weights_digest for key, checkpoint in pretrained.items()}
    for name, episodes in own.items():
        inputs |= split_digests(name, episodes, vision, data)
    for key in mixed:
        pictures = vision_of_set(key, sets[key], vision)
        with naming_set(key):
            inputs |= split_digests(key, training[key], pictures, data_of_set(sets[key], config, data))
    other = [key for key, value in config.inputs.items() if inputs.get(key, value) != value]
    if other and not house and distributed.is_main():
        print(
            f"This is no repeat of the run that wrote this config: it has other {name_a_few(other)}.", file=sys.stderr
        )
    config = config.with_changes({"vision": vision, "inputs": inputs})
    return Splits(config, list(training.values()), validation, data)


def read_training_set(key: str, config: Config, data: DataFolder, house: str | None = None) -> Sequence[Episode]:
    """Returns the episodes of one of `benchmark.training_sets`."""
    training_set = config.benchmark.training_sets[key]
    split = str(training_set.split)
    benchmark = config.benchmark.with_changes({"name": training_set.dataset or config.benchmark.name})
    data = data_of_set(training_set, config, data)
    if key.startswith("benchmark.mix."):
        try:
            data.annotations(benchmark.name, split)
        except UserError as error:
            raise UserError(f"{error} To train without that set, add {key}.split=null.") from error
    return load_training_split(data, benchmark, split, house)


def open_splits(config: Config, house: str | None = None, trains: bool = True) -> Setup:
    """Reads a run's episodes as `read_splits` does, and opens an environment with their houses."""
    config, training, validation, data = read_splits(config, house, trains)
    sets = zip(config.benchmark.training_sets.items(), training, strict=False)
    shared = [episodes for (key, own), episodes in sets if vision_of_set(key, own, config.vision) == config.vision]
    everything = [episode for episodes in (*shared, *validation.values()) for episode in representatives(episodes)]
    env = open_env(config, data, everything, config.train.runner)
    objects = env.assets.objects
    named = bool(objects and config.vision.object_names)
    policy = config.policy.with_objects(objects.width if objects else 0, named)
    return Setup(config.with_changes({"vision": env.assets.vision, "policy": policy}), training, validation, env)


def open_training_envs(config: Config, training: Sequence[Sequence[Episode]], env: BatchedEnv) -> list[BatchedEnv]:
    """Returns the environment of each training set: `env`, or one of its own for a set with other pictures."""
    envs = []
    for (key, training_set), episodes in zip(config.benchmark.training_sets.items(), training, strict=False):
        own = config_of_set(key, training_set, config)
        if own.vision == config.vision:
            envs.append(env)
            continue
        data = data_of_set(training_set, config, env.assets.data)
        with naming_set(key):
            envs.append(open_env(own, data, representatives(episodes), config.train.runner))
        width = envs[-1].assets.panoramas.width
        if width != env.assets.panoramas.width:
            raise UserError(
                f"The features of {key} are {width} wide, and the run's own are {env.assets.panoramas.width}. "
                f"Give {key}.source features from the same encoder."
            )
    return envs


def _pretrained_checkpoints(config: Config) -> dict[str, Checkpoint]:
    """Returns the checkpoints that can be opened, by setting. A resumed run no longer needs its first one."""
    checkpoints = {}
    for key, path in zip(PRETRAINED_KEYS, (config.train.init, config.back_translation.speaker), strict=True):
        with suppress(UserError):
            if path:
                checkpoints[key] = RunFolder.to_evaluate(path).checkpoint()
    return checkpoints


def _following_release(config: Config, released: ReleasedCheckpoint) -> Config:
    changes: dict[str, Any] = {"policy": config.policy.following_release(released.settings["policy"])}
    if config.vision.source == "auto":
        # Released weights mean something only on the features that they were trained on.
        changes["vision.source"] = released.settings["vision"]["source"]
    return config.with_changes(changes)
