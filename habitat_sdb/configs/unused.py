"""Settings that do nothing unless another one switches them on."""

from collections.abc import Mapping
from typing import Any

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.datasets import layout_of
from habitat_sdb.configs.loading import flatten, is_under, to_settings
from habitat_sdb.configs.schema import Config

_AUGMENTATION = ("vision.jitter_m", "vision.jitter_deg", "vision.lighting", "vision.colour")
_PRIVACY = ("privacy.clip", "privacy.noise", "privacy.delta", "privacy.max_epsilon")
_BACK_TRANSLATION = ("back_translation.dropout", "back_translation.teacher_weight")
_OF_SENT_WEIGHTS = ("privacy.mode", "federated.server_lr", "federated.aggregator")
_ACTOR_CRITIC = ("train.discount", "train.entropy_weight")


def unused_in_training(config: Config) -> dict[str, str]:
    """Returns the keys and sections that this run would not read, each with the setting that it needs."""
    switches = (
        (_PRIVACY, config.privacy.mode != "none", "privacy.mode=central or local"),
        (("habitat",), config.train.runner == "habitat", "train.runner=habitat"),
        (_AUGMENTATION, config.vision.augment, "vision.augment=true"),
        (("vision.tune_lr",), config.vision.tune, "vision.tune"),
        (_BACK_TRANSLATION, config.back_translation.speaker, "back_translation.speaker"),
        _own_section(config, "reasoning"),
    )
    return _unused_anywhere(config) | {key: switch for keys, on, switch in switches if not on for key in keys}


def unused_overrides(config: Config) -> dict[str, str]:
    """Returns further keys that this run would not read.

    Experiments share these among methods, so they are refused only among a user's overrides.
    """
    federated = config.is_federated
    method = config.federated.method
    sdb_keys = [f"sdb.{key}" for key in vars(config.sdb) if key != "hypotheses"]
    switches = (
        (("sdb.noise_std",), config.sdb.expansion == "noise", "sdb.expansion=noise"),
        (sdb_keys, config.sdb.hypotheses, "sdb.hypotheses above 0"),
        (_ACTOR_CRITIC, config.train.objective == "actor_critic", "train.objective=actor_critic"),
        (("train.expert",), config.train.objective == "dagger", "train.objective=dagger"),
        _own_section(config, "speaker"),
        _own_section(config, "pretrain"),
        (_OF_SENT_WEIGHTS, not federated or method != "alone", "a federated.method that sends weights"),
    )
    unread = {key: switch for keys, on, switch in switches if not on for key in keys}
    return unread | config.sdb.unread_settings() | config.federated.unread_settings()


def _own_section(config: Config, trainer: str) -> tuple[tuple[str], bool, str]:
    """Returns the switch of a section that only the trainer of that name reads."""
    return (trainer,), config.trainer == trainer, f"trainer={trainer}"


def unused_in_evaluation(config: Config) -> dict[str, str]:
    """Returns the keys and sections that an evaluation would not read, each with what it needs."""
    of_sdb = config.sdb.unread_settings() if config.sdb.hypotheses else {"sdb": "a run that was trained with SDB"}
    return _unused_anywhere(config) | of_sdb


def _unused_anywhere(config: Config) -> dict[str, str]:
    benchmark = config.benchmark
    datasets = [training_set.dataset or benchmark.name for training_set in benchmark.training_sets.values()]
    return {} if "rxr" in map(layout_of, datasets) else {"benchmark.languages": "an RxR benchmark"}


def refuse_unused(unused: dict[str, str], asked: Mapping[str, Any]) -> None:
    """Refuses any setting in `asked` that is unused. One that is null or empty asks for nothing."""
    for key in (key for key, value in flatten(asked).items() if value not in (None, [])):
        for section, switch in unused.items():
            if is_under(key, [section]):
                raise UserError(f"{key} has no effect without {switch}. Leave {key} out, or change that.")


def non_default_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that do not have the schema's default."""
    defaults = flatten(to_settings(Config(policy=type(config.policy)())))
    return {key: value for key, value in flatten(to_settings(config)).items() if value != defaults.get(key)}
