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


def idle_in_training(config: Config) -> dict[str, str]:
    """Keys and sections that this run would not read, each with what would make it."""
    switches = (
        (_PRIVACY, config.privacy.mode != "none", "privacy.mode=central or local"),
        (("habitat",), config.train.runner == "habitat", "train.runner=habitat"),
        (_AUGMENTATION, config.vision.augment, "vision.augment=true"),
        (("vision.tune_lr",), config.vision.tune, "vision.tune"),
        (_BACK_TRANSLATION, config.back_translation.speaker, "back_translation.speaker"),
        (("reasoning",), config.trainer == "reasoning", "trainer=reasoning"),
    )
    return _idle_anywhere(config) | {key: switch for keys, on, switch in switches if not on for key in keys}


def idle_in_evaluation(config: Config) -> dict[str, str]:
    return _idle_anywhere(config) | ({} if config.sdb.hypotheses else {"sdb": "a run that was trained with SDB"})


def _idle_anywhere(config: Config) -> dict[str, str]:
    return {} if layout_of(config.benchmark.name) == "rxr" else {"benchmark.languages": "an RxR benchmark"}


def refuse_idle(idle: dict[str, str], asked: Mapping[str, Any]) -> None:
    """`asked` holds settings. One that is null or empty asks for nothing."""
    for key in (key for key, value in flatten(asked).items() if value not in (None, [])):
        for unread, switch in idle.items():
            if is_under(key, [unread]):
                raise UserError(f"{key} has no effect without {switch}. Use that too, or leave {key} out.")


def asked_for(config: Config) -> dict[str, Any]:
    """The settings that do not have the schema's default."""
    defaults = flatten(to_settings(Config(policy=type(config.policy)())))
    return {key: value for key, value in flatten(to_settings(config)).items() if value != defaults.get(key)}
