"""A study's arms, and the config of each at a given scale."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from habitat_sdb.common.errors import UserError, did_you_mean
from habitat_sdb.configs.datasets import WITH_OBJECTS, layout_of
from habitat_sdb.configs.idle import idle_in_training, refuse_idle
from habitat_sdb.configs.loading import STUDIES, flatten, load_config, names_in, parse_overrides, read_yaml
from habitat_sdb.configs.paths import absolute_split
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.metrics import OBJECT_SCORE_KEYS, SCORE_KEYS

# At each smaller scale, these experiments give the sizes of the central and of the federated arms.
_CENTRAL_EXPERIMENTS = {"demo": "demo", "stand_ins": "duet_sdb_r2r_small"}
_FEDERATED_EXPERIMENTS = {"demo": "demo_pfednavi", "stand_ins": "pfednavi_r2r_small"}
_VALIDATION_SAMPLE = 300


class Arm(msgspec.Struct, forbid_unknown_fields=True):
    """One of the configurations that a study compares. The first arm of each group is that group's baseline."""

    name: str
    experiment: str
    settings: list[str] = []
    vision: str | None = None  # The vision preset at the paper's scale.
    group: str = ""
    paper: dict[str, list[float | None]] = {}  # Published figures by split, in the order of the metrics.


class Study(msgspec.Struct, forbid_unknown_fields=True):
    """The contents of a study's YAML file. Its `settings` apply to every arm."""

    about: str
    metrics: list[str]
    arms: list[Arm]
    splits: list[str] = msgspec.field(default_factory=lambda: ["val_seen", "val_unseen"])
    settings: list[str] = []


def load_study(name: str) -> Study:
    """Returns the built-in study of this name, or the one in the YAML file at this path."""
    if not name.lower().endswith((".yaml", ".yml")) and name not in names_in(STUDIES):
        remedy = did_you_mean(name, names_in(STUDIES)) or "Give a .yaml file, or a name from docs/studies.md."
        raise UserError(f"No study '{name}'. {remedy}")
    path = STUDIES / f"{name}.yaml" if name in names_in(STUDIES) else Path(name)
    try:
        study = msgspec.convert(read_yaml(path), Study)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not a study: {error}.") from error
    settings = [*study.settings, *(setting for arm in study.arms for setting in arm.settings)]
    if "plugins" in parse_overrides(settings):
        raise UserError(f"{path} names plug-ins. If you trust them, give plugins=[...] on the command line instead.")
    if not (study.arms and study.metrics and study.splits):
        raise UserError(f"{path} needs at least one arm, one metric and one split.")
    if any(len(row) != len(study.metrics) for arm in study.arms for row in arm.paper.values()):
        raise UserError(f"{path}: each of an arm's `paper` rows needs a figure or null for each metric.")
    study.splits = list(map(absolute_split, study.splits))
    return study


def check_arms(study: Study, configs: Sequence[Config], given: Mapping[str, Any]) -> None:
    """Refuses a metric or split that an arm lacks, and a setting that would have no effect.

    `configs` holds each arm's config, and `given` holds what the user set for all arms.
    """
    for arm, config in zip(study.arms, configs, strict=True):
        metrics = list(SCORE_KEYS)
        if layout_of(config.benchmark.name) in WITH_OBJECTS:
            metrics += OBJECT_SCORE_KEYS
        _refuse_unknown(arm, "metric", study.metrics, metrics)
        _refuse_unknown(arm, "split", study.splits, config.benchmark.validation_splits)
        refuse_idle(idle_in_training(config), parse_overrides(arm.settings))
    # A setting for all arms may be meant for some of them, so it is refused only if it affects none.
    first, *others = map(idle_in_training, configs)
    idle = {key: switch for key, switch in first.items() if all(key in other for other in others)}
    refuse_idle(idle, {**flatten(parse_overrides(study.settings)), **given})


def check_arms_stay_apart(study: Study, scale: str, overrides: Sequence[str]) -> None:
    """Refuses overrides that would give two different arms the same config, under names that no longer fit."""
    plugins = _plugin_settings(overrides)
    arm_by_config: dict[str, Arm] = {}
    for arm in study.arms:
        config = arm_config(study, arm, scale, 0, overrides)
        twin = arm_by_config.setdefault(repr(config), arm)
        if twin is not arm and arm_config(study, twin, scale, 0, plugins) != arm_config(study, arm, scale, 0, plugins):
            raise UserError(
                f"These settings would make the arms {twin.name} and {arm.name} one and the same. "
                "Leave out the one that tells them apart, or write a study file of your own."
            )


def arm_config(study: Study, arm: Arm, scale: str, seed: int, overrides: Sequence[str]) -> Config:
    """Returns an arm's config. At a smaller scale the arm keeps its benchmark, policy and method, but not its sizes."""
    settings = [*study.settings, *arm.settings, *overrides, f"seed={seed}"]
    if scale == "paper":
        if arm.vision:
            settings.insert(0, f"vision={arm.vision}")
        return load_config(arm.experiment, settings)

    full_size = load_config(arm.experiment, overrides=_plugin_settings(overrides))
    benchmark = "r2r" if full_size.benchmark.name == "demo" else layout_of(full_size.benchmark.name)
    if scale == "demo":
        benchmark = f"demo_{benchmark}".removesuffix("_r2r")
    kept = [
        f"benchmark={benchmark}",
        f"policy={full_size.policy.name}",
        f"sdb.hypotheses={full_size.sdb.hypotheses}",
        f"federated.method={full_size.federated.method}",
        f"benchmark.languages=[{','.join(full_size.benchmark.languages)}]",
    ]
    if scale == "stand_ins":
        kept.append(f"eval.episodes={_VALIDATION_SAMPLE}")
    experiments = _FEDERATED_EXPERIMENTS if full_size.is_federated else _CENTRAL_EXPERIMENTS
    return load_config(experiments[scale], [*kept, *settings])


def is_comparable(config: Config, scale: str) -> bool:
    """Returns whether a run's data, pictures and protocol are the papers'. `vision.source` must be resolved."""
    vision = config.vision
    real_pictures = vision.houses == "matterport3d" and vision.source != "mesh" and not vision.blank
    return scale == "paper" and real_pictures and config.protocol == "paper"


def _refuse_unknown(arm: Arm, kind: str, wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            raise UserError(f"{arm.name} has no {kind} {name}. Choose the study's from {', '.join(known)}.")


def _plugin_settings(overrides: Sequence[str]) -> list[str]:
    return [setting for setting in overrides if setting.startswith("plugins=")]
