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

# The experiments that stand for a central and a federated one.
_BASES = {"demo": ("demo", "demo_pfednavi"), "stand_ins": ("duet_sdb_r2r_small", "pfednavi_r2r_small")}
_VALIDATION_SAMPLE = 300


class Arm(msgspec.Struct, forbid_unknown_fields=True):
    """The first arm of each group is its baseline."""

    name: str
    experiment: str
    settings: list[str] = []
    vision: str | None = None  # at the paper's scale
    group: str = ""
    paper: dict[str, list[float | None]] = {}  # by split, in the order of the study's metrics


class Study(msgspec.Struct, forbid_unknown_fields=True):
    about: str
    metrics: list[str]
    arms: list[Arm]
    splits: list[str] = msgspec.field(default_factory=lambda: ["val_seen", "val_unseen"])
    settings: list[str] = []


def load_study(name: str) -> Study:
    """By name, or a user's own YAML file."""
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
    """Before anything is trained. `configs` has one for each arm, and `given` what the user set for all."""
    for arm, config in zip(study.arms, configs, strict=True):
        scores = (*SCORE_KEYS, *(OBJECT_SCORE_KEYS if layout_of(config.benchmark.name) in WITH_OBJECTS else ()))
        for kind, wanted, known in (
            ("metric", study.metrics, scores),
            ("split", study.splits, config.benchmark.validation_splits),
        ):
            if unknown := [name for name in wanted if name not in known]:
                raise UserError(f"{arm.name} has no {kind} {unknown[0]}. Choose the study's from {', '.join(known)}.")
        refuse_idle(idle_in_training(config), parse_overrides(arm.settings))
    # A setting for all arms may be meant for some of them.
    first, *others = map(idle_in_training, configs)
    idle = {key: switch for key, switch in first.items() if all(key in other for other in others)}
    refuse_idle(idle, {**flatten(parse_overrides(study.settings)), **given})


def check_arms_stay_apart(study: Study, scale: str, overrides: Sequence[str]) -> None:
    """A setting for all arms must not replace the one that tells two of them apart, or their names would lie."""
    plugins = [setting for setting in overrides if setting.startswith("plugins=")]
    first_with: dict[str, Arm] = {}
    for arm in study.arms:
        twin = first_with.setdefault(repr(arm_config(study, arm, scale, 0, overrides)), arm)
        if twin is not arm and arm_config(study, twin, scale, 0, plugins) != arm_config(study, arm, scale, 0, plugins):
            raise UserError(
                f"These settings would make the arms {twin.name} and {arm.name} one and the same. "
                "Leave out the one that tells them apart, or write a study file of your own."
            )


def arm_config(study: Study, arm: Arm, scale: str, seed: int, overrides: Sequence[str]) -> Config:
    """At a smaller scale, an arm keeps its benchmark, policy and method, and takes that scale's sizes."""
    own = [*study.settings, *arm.settings, *overrides, f"seed={seed}"]
    if scale == "paper":
        return load_config(arm.experiment, [*([f"vision={arm.vision}"] if arm.vision else []), *own])
    paper = load_config(arm.experiment, overrides=[setting for setting in overrides if setting.startswith("plugins=")])
    name = "r2r" if paper.benchmark.name == "demo" else layout_of(paper.benchmark.name)
    kept = [
        f"benchmark={name if scale == 'stand_ins' else f'demo_{name}'.removesuffix('_r2r')}",
        f"policy={paper.policy.name}",
    ]
    kept += [f"sdb.hypotheses={paper.sdb.hypotheses}", f"federated.method={paper.federated.method}"]
    kept += [f"benchmark.languages=[{','.join(paper.benchmark.languages)}]"]
    if scale == "stand_ins":
        kept += [f"eval.episodes={_VALIDATION_SAMPLE}"]
    return load_config(_BASES[scale][paper.is_federated], [*kept, *own])


def is_comparable(config: Config, scale: str) -> bool:
    """Whether data, pictures and protocol are the papers'. The source must be settled."""
    real = config.vision.houses == "matterport3d" and config.vision.source != "mesh" and not config.vision.blank
    return scale == "paper" and real and config.protocol == "paper"
