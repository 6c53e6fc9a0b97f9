"""A study's arms, and the config of each at a given scale."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from habitat_sdb.common.errors import UserError, did_you_mean
from habitat_sdb.configs.datasets import WITH_OBJECTS, layout_of
from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.configs.loading import (
    STUDIES,
    flatten,
    is_under,
    load_config,
    names_in,
    options,
    parse_overrides,
    read_yaml,
)
from habitat_sdb.configs.paths import absolute_split
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.unused import refuse_unused, unused_in_training
from habitat_sdb.envs.metrics import OBJECT_SCORE_KEYS, SCORE_KEYS

# At each smaller scale, these experiments give the sizes of the central and of the federated arms.
_CENTRAL_EXPERIMENTS = {"demo": "demo", "stand_ins": "duet_sdb_r2r_small"}
_FEDERATED_EXPERIMENTS = {"demo": "demo_pfednavi", "stand_ins": "pfednavi_r2r_small"}
# These give the sizes of a backbone, and of a central arm that starts from one.
_BACKBONE_EXPERIMENTS = {"demo": "demo", "stand_ins": "duet_r2r_small"}
_FINE_TUNING_EXPERIMENTS = {"demo": "demo", "stand_ins": "duet_sdb_finetune_r2r_small"}
_VALIDATION_SAMPLE = 300
_load_named = cache(load_config)
# A setting with this prefix is for the backbone alone.
_BACKBONE = "backbone."
# These choose the method under study, so they never reach the backbone.
_METHOD_KEYS = ("sdb", "federated", "privacy", "trainer")


class Arm(msgspec.Struct, forbid_unknown_fields=True):
    """One of the configurations that a study compares. The first arm of each group is that group's baseline."""

    name: str
    experiment: str
    settings: list[str] = []
    vision: str | None = None  # The vision preset at the paper's scale.
    group: str = ""
    paper: dict[str, list[float | None]] = {}  # Published figures by split, in the order of the metrics.
    backbone: str | None = None  # It replaces the study's.
    iterations_factor: Annotated[float, msgspec.Meta(gt=0, le=1000)] = 1.0  # It multiplies `train.iterations`.


class Study(msgspec.Struct, forbid_unknown_fields=True):
    """The contents of a study's YAML file. Its `settings` apply to every arm."""

    about: str
    metrics: list[str]
    arms: list[Arm]
    splits: list[str] = msgspec.field(default_factory=lambda: ["val_seen", "val_unseen"])
    settings: list[str] = []
    at_scale: dict[Literal["paper", "stand_ins", "demo"], list[str]] = {}  # Further settings for every arm.
    backbone: str | None = None  # The experiment that is trained first, once for each seed, for the arms to start from.


def load_study(name: str) -> Study:
    """Returns the built-in study of this name, or the one in the YAML file at this path."""
    if not name.lower().endswith((".yaml", ".yml")) and name not in names_in(STUDIES):
        remedy = did_you_mean(name, names_in(STUDIES)) or "Give a .yaml file, or a name from docs/studies.md."
        raise UserError(f"No study '{name}'. {remedy}")
    path = STUDIES / f"{name}.yaml" if name in names_in(STUDIES) else Path(name)
    try:
        study = msgspec.convert(read_yaml(path), Study)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not a study: {error}. docs/studies.md lists its keys.") from error
    settings = [*study.settings, *(setting for arm in study.arms for setting in arm.settings)]
    settings += [setting for of_scale in study.at_scale.values() for setting in of_scale]
    if "plugins" in parse_overrides([setting.removeprefix(_BACKBONE) for setting in settings]):
        raise UserError(f"{path} names plug-ins. If you trust them, give plugins=[...] on the command line instead.")
    if _for_backbone(settings) and not (study.backbone or any(arm.backbone for arm in study.arms)):
        raise UserError(f"{path} has settings for a backbone, but names none. Add `backbone: EXPERIMENT`.")
    if not (study.arms and study.metrics and study.splits):
        raise UserError(f"{path} needs at least one arm, one metric and one split.")
    if any(len(row) != len(study.metrics) for arm in study.arms for row in arm.paper.values()):
        raise UserError(f"{path}: each of an arm's `paper` rows needs a figure or null for each metric.")
    study.splits = list(map(absolute_split, study.splits))
    return study


def with_fine_tuning(study: Study, scale: str, overrides: Sequence[str]) -> Study:
    """Returns the study with FedVLN and fine-tuning as a last arm of each federated group that lacks it.

    That is the control which a personalised method must beat. It takes the settings of the group's first FedVLN arm,
    or else of its first federated one.
    """
    if "federated.method" in flatten(parse_overrides(overrides)):
        return study
    configs = [arm_config(study, arm, scale, 0, overrides) for arm in study.arms]
    controls = []
    for group in dict.fromkeys(arm.group for arm in study.arms):
        first_by_method: dict[str, Arm] = {}
        for arm, config in zip(study.arms, configs, strict=True):
            if arm.group == group and config.is_federated:
                first_by_method.setdefault(config.federated.method, arm)
        if first_by_method and "fedvln_finetune" not in first_by_method:
            model = first_by_method.get("fedvln") or next(iter(first_by_method.values()))
            unread = FederatedConfig(method="fedvln_finetune").unread_settings()
            settings = [setting for setting in model.settings if _key(setting) not in unread]
            settings.append("federated.method=fedvln_finetune")
            controls.append(msgspec.structs.replace(model, name="FedVLN + fine-tuning", settings=settings, paper={}))
    return msgspec.structs.replace(study, arms=[*study.arms, *controls])


def idle_settings(config: Config) -> dict[str, str]:
    """Returns the keys and sections that an arm does not read, each with the setting that it needs."""
    return unused_in_training(config) | config.sdb.unread_settings() | config.federated.unread_settings()


def check_backbone_settings(study: Study, scale: str, overrides: Sequence[str]) -> None:
    """Refuses an override for the backbone if the study trains none."""
    if not any(_trains_backbone(study, arm, _settings(study, arm, scale, overrides)) for arm in study.arms):
        refuse_unused({"backbone": "a study that trains a backbone, and no train.init"}, parse_overrides(overrides))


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
        refuse_unused(idle_settings(config), parse_overrides(arm.settings))
    # A setting for all arms may be meant for some of them, so it is refused only if it affects none.
    first, *others = map(idle_settings, configs)
    unused = {key: switch for key, switch in first.items() if all(key in other for other in others)}
    refuse_unused(unused, {**flatten(parse_overrides(study.settings)), **given})


def check_arms_stay_apart(study: Study, scale: str, overrides: Sequence[str]) -> None:
    """Refuses overrides that would give two different arms the same config, under names that no longer fit."""
    plugins = _plugin_settings(overrides)
    arm_by_config: dict[tuple[str, str | None], Arm] = {}
    for arm in study.arms:
        config = arm_config(study, arm, scale, 0, overrides)
        twin = arm_by_config.setdefault((repr(config), arm.backbone), arm)
        if twin is not arm and arm_config(study, twin, scale, 0, plugins) != arm_config(study, arm, scale, 0, plugins):
            raise UserError(
                f"These settings would make the arms {twin.name} and {arm.name} one and the same. "
                "Leave out the one that tells them apart, or write a study file of your own."
            )


def arm_config(study: Study, arm: Arm, scale: str, seed: int, overrides: Sequence[str]) -> Config:
    """Returns an arm's config. If the study trains its backbone, the trial fills in `train.init`."""
    settings = _settings(study, arm, scale, overrides)
    own = [setting for setting in settings if not setting.startswith(_BACKBONE)]
    own.append(f"seed={seed}")
    trains_backbone = _trains_backbone(study, arm, settings)
    if trains_backbone:
        own.append("train.init=null")
    was_given_weights = flatten(parse_overrides(own)).get("train.init")
    fine_tunes = trains_backbone or ((arm.backbone or study.backbone) and was_given_weights)
    sizes = _FINE_TUNING_EXPERIMENTS if fine_tunes else _CENTRAL_EXPERIMENTS
    try:
        config = _at_scale(arm.experiment, arm.vision, scale, sizes, own)
    except UserError as error:
        raise UserError(f"In the arm {arm.name}: {error}") from error
    if arm.iterations_factor == 1:
        return config
    if config.is_federated:
        raise UserError(f"{arm.name} is federated, so iterations_factor has no effect. Set its federated.rounds.")
    return config.with_changes({"train.iterations": math.ceil(arm.iterations_factor * config.train.iterations)})


def backbone_config(study: Study, arm: Arm, scale: str, seed: int, overrides: Sequence[str]) -> Config | None:
    """Returns the config of the run that an arm starts from, or None if the study trains none for it.

    The user's overrides reach it, so that it has the arm's data and sizes. The study's own settings need the prefix.
    """
    settings = _settings(study, arm, scale, overrides)
    if not _trains_backbone(study, arm, settings):
        return None
    in_file = settings[: len(settings) - len(overrides)]
    shared = [setting for setting in overrides if not is_under(_key(setting), [*_METHOD_KEYS, "backbone"])]
    own = [*_for_backbone(in_file), *shared, *_for_backbone(overrides), f"seed={seed}"]
    return _at_scale(str(arm.backbone or study.backbone), arm.vision, scale, _BACKBONE_EXPERIMENTS, own)


def _settings(study: Study, arm: Arm, scale: str, overrides: Sequence[str]) -> list[str]:
    """Returns all the settings for an arm and its backbone. Later ones win."""
    at_scale = [setting for name, settings in study.at_scale.items() if name == scale for setting in settings]
    return [*study.settings, *at_scale, *arm.settings, *overrides]


def _trains_backbone(study: Study, arm: Arm, settings: Sequence[str]) -> bool:
    """Returns whether the arm names a backbone, and no `train.init`, not even null, takes its place."""
    return bool(arm.backbone or study.backbone) and "train.init" not in flatten(parse_overrides(settings))


def _for_backbone(settings: Sequence[str]) -> list[str]:
    return [setting.removeprefix(_BACKBONE) for setting in settings if setting.startswith(_BACKBONE)]


def _key(setting: str) -> str:
    return setting.lstrip("+").partition("=")[0]


def _at_scale(
    experiment: str, vision: str | None, scale: str, central_sizes: Mapping[str, str], settings: Sequence[str]
) -> Config:
    """Returns an experiment's config. A smaller scale keeps its benchmark, policy and method, but not its sizes."""
    if scale == "paper":
        return load_config(experiment, [f"vision={vision}", *settings] if vision else settings)

    # A file may change, but a named experiment need be composed only once for all arms and seeds.
    load = _load_named if experiment in options() else load_config
    full_size = load(experiment, _plugin_settings(settings))
    benchmark = "r2r" if full_size.benchmark.name == "demo" else layout_of(full_size.benchmark.name)
    if scale == "demo":
        benchmark = f"demo_{benchmark}".removesuffix("_r2r")
    kept = [
        f"benchmark={benchmark}",
        f"policy={full_size.policy.name}",
        f"sdb.hypotheses={full_size.sdb.hypotheses}",
        f"sdb.form={full_size.sdb.form}",
        f"federated.method={full_size.federated.method}",
        f"benchmark.languages=[{','.join(full_size.benchmark.languages)}]",
    ]
    if scale == "stand_ins":
        kept.append(f"eval.episodes={_VALIDATION_SAMPLE}")
    experiments = _FEDERATED_EXPERIMENTS if full_size.is_federated else central_sizes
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


def _plugin_settings(overrides: Sequence[str]) -> tuple[str, ...]:
    return tuple(setting for setting in overrides if setting.startswith("plugins="))
