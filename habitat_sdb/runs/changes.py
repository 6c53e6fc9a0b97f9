"""Which settings may change after training: on resuming, and for an evaluation."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.data import check_dataset
from habitat_sdb.configs.datasets import WITH_OBJECTS, is_demo, layout_of
from habitat_sdb.configs.loading import changed_keys, flatten, from_settings, import_plugins, to_settings
from habitat_sdb.configs.paths import pin_paths
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.unused import refuse_unused, unused_in_evaluation, unused_in_training
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.folder import configured_roots, open_data
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.inputs import episodes_digest
from habitat_sdb.runs.released import ReleasedCheckpoint

# Runs that training takes weights from. They count by those weights, so that they may move.
PRETRAINED_KEYS = ("train.init", "back_translation.speaker")
# Compared through VisionConfig.identity, and by the checksum once the pictures are open.
PICTURE_KEYS = tuple(f"vision.{key}" for key in (*VisionConfig().identity, "checksum"))


def machine_keys(config: Config) -> list[str]:
    """Returns the keys that decide no result."""
    return config.keys_of("machine_keys")


def resume_keys(config: Config) -> list[str]:
    """Returns the keys that may change when a run is resumed."""
    return [*machine_keys(config), *config.keys_of("resume_keys")]


def evaluation_keys(config: Config) -> list[str]:
    """Returns the keys that may change for an evaluation."""
    return [*machine_keys(config), *PICTURE_KEYS, *config.keys_of("evaluation_keys")]


def _differences(trained: VisionConfig, offered: Mapping[str, Any]) -> list[str]:
    # Runs from before there were checksums have none to compare.
    own = trained.identity | ({"checksum": trained.checksum} if trained.checksum else {})
    # An agent is meant to be taken to a house that its user has added, and back.
    if "added" in (trained.houses, offered.get("houses")):
        del own["houses"]
    return [f"vision.{key}" for key, value in own.items() if offered.get(key, value) != value]


def other_pictures(trained: VisionConfig, offered: VisionConfig) -> list[str]:
    """Returns the keys in which two sets of pictures differ."""
    return _differences(trained, offered.identity | {"checksum": offered.checksum})


def check_same_pictures(trained: VisionConfig, offered: Mapping[str, Any]) -> None:
    """Refuses pictures that differ from those that an agent was trained on."""
    changed = _differences(trained, offered)
    if changed:
        raise UserError(
            f"{name_a_few(changed)} cannot change after training, since the agent would see other pictures. "
            "Add eval.other_pictures=true if you mean that."
        )


def trained_config(checkpoint: Checkpoint) -> Config:
    """Returns a checkpoint's config, without what an earlier version stored and then never used."""
    config = from_settings(checkpoint.settings)
    unused = unused_in_training(config)
    emptied: dict[str, Any] = {"habitat": {}, "benchmark.languages": []}
    return config.with_changes({key: value for key, value in emptied.items() if key in unused})


def evaluation_config(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> Config:
    """Returns a checkpoint's config with the user's changes, after refusing any that training has fixed."""
    # A stored run may name plug-ins, but only the user's own command imports any.
    import_plugins(changes.get("plugins", []))
    for group in ("vision", "policy"):
        if isinstance(changes.get(group), str):
            raise UserError(f"{group}={changes[group]} chooses a run's {group}, which cannot change after training.")
    trained = trained_config(checkpoint)
    released = isinstance(checkpoint, ReleasedCheckpoint)
    # The run's own data comes first, and then this machine's, in case the run has moved.
    roots = [*trained.data.roots, *([] if trained.vision.houses == "demo" else [*configured_roots(), "data"])]
    here = {
        "device": "auto",
        "compile": None,
        "data": {"roots": list(dict.fromkeys(roots))},
        "eval": {"other_pictures": False},
    }
    if isinstance(changes.get("benchmark"), str):
        changes = {**changes, "benchmark": {"name": changes["benchmark"]}}
    name = flatten(changes).get("benchmark.name", trained.benchmark.name)
    # A released file's benchmark is only a guess.
    elsewhere = {} if released or name == trained.benchmark.name else _on_other_benchmark(trained, str(name), changes)
    config = from_settings(to_settings(trained), here, elsewhere, changes)
    # A released file does not say which benchmark it is for, nor how many heads it has.
    unrecorded = ("benchmark", "policy", "vision.object_names") if released else ()
    allowed = (*evaluation_keys(config), *unrecorded, *flatten(elsewhere), *(["benchmark.mix"] if elsewhere else []))
    refused = changed_keys(to_settings(trained), to_settings(config), allowed)
    if refused:
        raise UserError(f"{name_a_few(refused)} cannot change after training. Train a new run instead.")
    before = flatten(to_settings(trained))
    refuse_unused(
        unused_in_evaluation(config),
        {key: value for key, value in flatten(changes).items() if value != before.get(key)},
    )
    if not config.eval.other_pictures:
        check_same_pictures(trained.vision, config.vision.identity | {"checksum": config.vision.checksum})
    elif not config.vision.tune:
        config = config.with_changes({"vision.checksum": None})
    return config


def _on_other_benchmark(trained: Config, name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that take a run to another benchmark, by putting aside those that suit only its own."""
    check_dataset("benchmark", name)
    layout = layout_of(name)
    if layout in WITH_OBJECTS and layout != layout_of(trained.benchmark.name):
        raise UserError(
            f"benchmark={name} needs an agent that was trained to find its objects, and this one was trained on "
            f"{trained.benchmark.name}. Evaluate it on a benchmark without objects, or train one on {name}."
        )
    houses = flatten(changes).get("vision.houses", trained.vision.houses)
    if houses != "added" and is_demo(name) != (houses == "demo"):
        raise UserError(
            f"benchmark={name} is not set in {houses} houses, and those cannot change after training. "
            "If you mean that, name its houses as vision.houses and add eval.other_pictures=true."
        )
    mix = {key: {"dataset": None} for key in trained.benchmark.mix}
    settings: dict[str, Any] = {"benchmark": {"languages": [], "mix": mix}, "eval": {"episodes": None}}
    if trained.train.best_by.startswith("rgs"):
        settings["train"] = {"best_by": "spl"}
    return settings


def _other_episodes(trained: Config, config: Config) -> list[str]:
    """Returns the splits that differ from those at the old data path of a run from before there were digests."""
    benchmark = config.benchmark
    other = []
    for split in filter(None, (benchmark.train_split, benchmark.augmented, *benchmark.validation_splits)):
        with suppress(UserError):
            folders = [open_data(own.data, benchmark.name) for own in (trained, config)]
            if len({episodes_digest(load_split(data, benchmark, split), data) for data in folders}) > 1:
                other.append(f"episodes of {split}")
    return other


def resumed_config(run: Path, checkpoint: Checkpoint, config: Config) -> Config:
    """Checks that `config` can resume the run, and adds what only the checkpoint knows of its first weights."""
    trained = pin_paths(from_settings(checkpoint.settings))
    if config.train.init and Path(config.train.init).resolve() == run.resolve():
        inputs = {key: value for key, value in config.inputs.items() if key != "train.init"}
        config = config.with_changes({"train.init": trained.train.init, "inputs": inputs})
    config = config.with_changes({"adapted_to": sorted({*trained.adapted_to, *config.adapted_to})})
    before = flatten(to_settings(trained))
    now = flatten(to_settings(config))
    unused = unused_in_training(trained).keys() & unused_in_training(config).keys()
    ignored = (*resume_keys(config), *PICTURE_KEYS, *PRETRAINED_KEYS, *unused, "inputs")
    changed = changed_keys(before, now, ignored) + other_pictures(trained.vision, config.vision)
    # Runs from before there were digests have only the path to go by.
    moved = [key for key in PRETRAINED_KEYS if key in trained.inputs and key in config.inputs]
    changed += [key for key in PRETRAINED_KEYS if before[key] != now[key] and key not in moved]
    if changed:
        settings = name_a_few(f"{key}={'null' if before.get(key) is None else before[key]}" for key in changed)
        raise UserError(f"{run} was trained with {settings}. Restore that to resume, or choose another --out.")
    config = config.with_changes({"inputs": trained.inputs | config.inputs})
    other = [key for key, value in trained.inputs.items() if config.inputs[key] != value]
    if not trained.inputs and trained.data != config.data:
        other = _other_episodes(trained, config)
    data = [key for key in other if key not in PRETRAINED_KEYS]
    if data:
        raise UserError(
            f"{run} was trained with other {name_a_few(data)}. Restore that data to resume, or choose another --out."
        )
    if other:
        own = f", or resume with train.init={run}" if other == ["train.init"] else ""
        raise UserError(
            f"{run} began from other weights than {other[0]}={now[other[0]]} has. Choose another --out{own}."
        )
    return config
