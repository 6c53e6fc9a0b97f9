"""What every trainer starts from: its episodes, its environment and its resolved config."""

import sys
from contextlib import suppress
from typing import Any, NamedTuple

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.runs.changes import PRETRAINED_KEYS
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import split_digests
from habitat_sdb.runs.released import ReleasedCheckpoint
from habitat_sdb.trainers.evaluation import open_env
from habitat_sdb.vision.sources.factory import resolve_source


class Splits(NamedTuple):
    config: Config  # with its source of pictures chosen and its `inputs` filled in
    training: list[list[Episode]]  # the real episodes, and any augmented ones
    validation: dict[str, list[Episode]]
    data: DataFolder


class Setup(NamedTuple):
    config: Config  # with all that the data decides filled in
    training: list[list[Episode]]
    validation: dict[str, list[Episode]]
    env: BatchedEnv  # holds the houses of all those episodes


def read_splits(config: Config, house: str | None = None, trains: bool = True) -> Splits:
    """Reads a run's episodes, and works out the digests of its inputs. With `house`, no other's files are needed."""
    benchmark = config.benchmark
    data = open_data(config.data, benchmark.name)
    sources = [benchmark.train_split, *filter(None, [benchmark.augmented])] if trains else []
    splits = {name: load_split(data, benchmark, name, house) for name in (*sources, *benchmark.validation_splits)}
    for name, episodes in splits.items():
        if not has_goals(episodes):
            raise UserError(f"The split {name} has no goals, so it can neither train nor validate.")
    validation = {name: spread_sample(splits[name], config.eval.episodes) for name in benchmark.validation_splits}
    used = validation | {name: splits[name] for name in sources}

    # A deployed client gets its weights from the server, and opens no path that the server names.
    pretrained = {} if house else _pretrained_checkpoints(config)
    initial = pretrained.get("train.init")
    if isinstance(initial, ReleasedCheckpoint):
        config = _following_release(config, initial)
    scans = sorted({episode.scan for episodes in used.values() for episode in episodes})
    vision = resolve_source(config.vision, data, scans)

    inputs = {key: checkpoint.weights_digest for key, checkpoint in pretrained.items()}
    for name, episodes in used.items():
        inputs |= split_digests(name, episodes, vision, data)
    other = [key for key, value in config.inputs.items() if inputs.get(key, value) != value]
    if other and not house and distributed.is_main():
        print(
            f"This is no repeat of the run that wrote this config: it has other {name_a_few(other)}.", file=sys.stderr
        )
    config = config.with_changes({"vision": vision, "inputs": inputs})
    return Splits(config, [splits[name] for name in sources], validation, data)


def open_splits(config: Config, house: str | None = None, trains: bool = True) -> Setup:
    """Reads a run's episodes as `read_splits` does, and opens an environment with their houses."""
    config, training, validation, data = read_splits(config, house, trains)
    everything = [episode for episodes in (*training, *validation.values()) for episode in episodes]
    env = open_env(config, data, everything, config.train.runner)
    objects = env.assets.objects
    named = bool(objects and config.vision.object_names)
    policy = config.policy.with_objects(objects.width if objects else 0, named)
    return Setup(config.with_changes({"vision": env.assets.vision, "policy": policy}), training, validation, env)


def _pretrained_checkpoints(config: Config) -> dict[str, Checkpoint]:
    """Returns those that can be opened, by setting. A resumed run no longer needs the one that it began from."""
    checkpoints = {}
    for key, path in zip(PRETRAINED_KEYS, (config.train.init, config.back_translation.speaker), strict=True):
        with suppress(UserError):
            if path:
                checkpoints[key] = RunFolder.to_evaluate(path).checkpoint()
    return checkpoints


def _following_release(config: Config, released: ReleasedCheckpoint) -> Config:
    changes: dict[str, Any] = {"policy": config.policy.following_release(released.settings["policy"])}
    if config.vision.source == "auto" and not config.vision.pixels:
        # Released weights mean something only on the features that they were trained on.
        changes["vision.source"] = released.settings["vision"]["source"]
    return config.with_changes(changes)
