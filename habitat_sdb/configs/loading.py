"""From an experiment's name or a user's YAML file, plus `key=value` overrides, to a checked Config."""

import dataclasses
import difflib
import importlib
import io
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from habitat_sdb.common.errors import UserError, did_you_mean
from habitat_sdb.configs.datasets import REGISTERED
from habitat_sdb.configs.policies import POLICY_SCHEMAS
from habitat_sdb.configs.schema import Config

EXPERIMENTS = Path(__file__).parent / "experiments"
STUDIES = Path(__file__).parent / "studies"
DEFAULT_EXPERIMENT = "duet_sdb_r2r"
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32
_MAX_VALUES = 20_000

# Either {"train.lr": 1e-3}, with dotted or nested keys, or ["train.lr=1e-3"] as on the command line.
Overrides = Mapping[str, Any] | Sequence[str]

ConfigStore.instance().store(name="habitat_sdb_schema", node=Config)
# The built-in policies register themselves, as a plug-in does.
for _folder in ("duet", "envdrop", "goat", "navgpt"):
    importlib.import_module(f"habitat_sdb.policies.{_folder}.config")


def names_in(folder: Path) -> list[str]:
    """Returns the names of a folder's YAML files."""
    return sorted(path.stem for path in folder.glob("*.yaml"))


def options(group: str = "") -> list[str]:
    """Returns the choices in one of Hydra's groups or, with no group, the named experiments."""
    registered = {"policy": list(POLICY_SCHEMAS), "benchmark": list(REGISTERED)}.get(group, [])
    return sorted([*names_in(EXPERIMENTS / group), *registered])


def load_config(experiment: str | Path, overrides: Overrides = ()) -> Config:
    """Returns the checked, frozen config.

    `experiment` is a name, or a YAML file of settings whose `experiment` key names the one to start from.
    """
    layers = [parse_overrides([override]) for override in as_words(overrides)]
    for layer in layers:
        import_plugins(layer.get("plugins", []))
    if Path(experiment).suffix.lower() in (".yaml", ".yml"):
        layers.insert(0, read_yaml(Path(experiment)))
        # A file may come from a stranger, so only the user's own command imports anything.
        named = layers[0].get("plugins") if not any("plugins" in layer for layer in layers[1:]) else None
        unasked = [str(name) for name in named if str(name) not in sys.modules] if isinstance(named, list) else []
        if unasked:
            raise UserError(f"{experiment} names plug-ins. If you trust them, add plugins=[{','.join(unasked)}].")
        experiment = str(layers[0].pop("experiment", DEFAULT_EXPERIMENT))
    if experiment not in options():
        remedy = did_you_mean(str(experiment), options()) or "Give a .yaml file, or a name from docs/configuration.md."
        raise UserError(f"No experiment '{experiment}'. {remedy}")

    choices: dict[str, str] = {}
    for layer in layers:
        if isinstance(layer.get("policy"), dict) and "name" in layer["policy"]:
            choices["policy"] = layer["policy"].pop("name")
        for group in ("benchmark", "vision", "policy"):
            if isinstance(layer.get(group), str):
                choices[group] = layer.pop(group)
    for group, choice in choices.items():
        if choice not in options(group):
            raise UserError(f"{group} must be one of {', '.join(options(group))}, not '{choice}'.")
    words = tuple(f"{group}={choice}" for group, choice in choices.items())
    policy_schema: Any = POLICY_SCHEMAS.get(choices.get("policy", ""))
    return from_settings(_composed(str(experiment), words, policy_schema), *layers)


@cache
def _composed(experiment: str, choices: tuple[str, ...], policy_schema: type | None) -> Mapping[str, Any]:
    """Returns an experiment's settings. Hydra is slow, and a study loads the same few for every arm and seed.

    `policy_schema` is part of the cache's key, since a notebook may register a policy again.
    """
    with own_hydra(), initialize_config_dir(str(EXPERIMENTS), version_base=None):
        return cast(dict, OmegaConf.to_container(compose(experiment, list(choices))))


def from_settings(settings: Mapping[str, Any], *layers: Mapping[str, Any]) -> Config:
    """Builds a Config from a whole tree of plain values, with each of `layers` laid over it."""
    name = settings["policy"]["name"]
    if name not in POLICY_SCHEMAS:
        raise UserError(f"The policy '{name}' is not registered. Name its module with plugins=[module].")
    tree = OmegaConf.structured(Config)
    tree.policy = POLICY_SCHEMAS[name]
    try:
        for layer in (settings, *layers):
            # A stored config has both.
            if "paper" in layer and "protocol" not in layer:
                raise UserError("The switches under `paper` follow from `protocol`. Set protocol=paper instead.")
            for key, value in layer.items():
                _check_shape(tree, key, value)
            tree.merge_with(layer)
        return cast(Config, OmegaConf.to_object(tree)).with_derived_settings()
    except (ConfigKeyError, ConfigAttributeError) as error:
        known = flatten(cast(dict, OmegaConf.to_container(tree)))
        remedy = _suggestion(str(error.full_key), list(known)) or "docs/configuration.md lists the keys."
        raise UserError(f"Unknown config key {error.full_key}. {remedy}") from error
    except OmegaConfBaseException as error:
        raise UserError(f"Bad value for {error.full_key}: {str(error).splitlines()[0]}.") from error


def _suggestion(key: str, known: list[str]) -> str:
    """Returns a sentence that offers the closest key.

    Sections are left out of the comparison, since a shared one makes any two keys look alike.
    """
    section, dot, name = key.rpartition(".")
    initials = "".join(word[:1] for word in name.split("_"))
    if section + dot + initials in known:
        return f"Did you mean {section}{dot}{initials}?"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    close = difflib.get_close_matches(name, siblings, n=1)
    if close:
        return f"Did you mean {section}{dot}{close[0]}?"
    return did_you_mean(key, [other for other in known if other.endswith(f".{name}")])


def _check_shape(tree: DictConfig, key: str, value: Any, prefix: str = "") -> None:
    """Refuses a single value for a list or a section, since OmegaConf's own error does not name the key."""
    if key not in tree or key == "habitat":
        return
    if OmegaConf.is_list(tree[key]) and not isinstance(value, list):
        raise UserError(f"{prefix}{key} must be a list, such as [{value}].")
    if OmegaConf.is_dict(tree[key]):
        if not isinstance(value, Mapping):
            raise UserError(f"{key} is a section. Set a key in it: {', '.join(map(str, tree[key]))}.")
        for inner_key, inner_value in value.items():
            _check_shape(tree[key], inner_key, inner_value, f"{key}.")


def to_settings(config: Config) -> dict[str, Any]:
    return dataclasses.asdict(config)


def as_words(overrides: Overrides) -> list[str]:
    """Returns the overrides as `key=value` words."""
    if isinstance(overrides, str):
        raise UserError(
            f"Give overrides as a dict or a list, not as '{overrides}'. Other arguments go by name, as in split=..."
        )
    if not isinstance(overrides, Mapping):
        return list(overrides)
    words = []
    for key, value in flatten(overrides).items():
        try:
            words.append(f"{key}={json.dumps(value, ensure_ascii=False, default=_plain_value)}")
        except (TypeError, AttributeError) as error:
            raise UserError(f"{key} must be a number, text, path or list, not a {type(value).__name__}.") from error
    return words


def _plain_value(value: Any) -> Any:
    """Converts a path, or one of NumPy's numbers or arrays."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Returns the overrides as a tree of settings."""
    overrides = as_words(overrides)
    for override in overrides:
        if "=" not in override:
            raise UserError(f"'{override}' is not a setting. Write settings as key=value.")
    try:
        tree = OmegaConf.from_dotlist([override.lstrip("+") for override in overrides])
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the value in {' '.join(overrides)}. Check its quotes.") from error
    return _with_values(cast(dict, OmegaConf.to_container(tree)))


def _with_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Refuses ???, which OmegaConf takes for a missing value and would ignore."""
    for key, value in flatten(settings).items():
        if value == "???":
            raise UserError(f"{key} needs a value in place of ???.")
    return settings


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a user's file of settings, within the limits on size and with no interpolation."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        _check_size(path, content)
        settings = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    refuse_interpolation(repr(settings), path)
    if not (settings and isinstance(settings, dict)):
        raise UserError(f"{path} holds no `key: value` settings.")
    return _with_values(cast(dict, settings))


def _check_size(path: Path, content: bytes) -> None:
    """Refuses YAML that is too large before building it, since aliases can make a small file expand."""
    if len(content) > _MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 MiB for a config.")
    values = 0.0
    opened = []
    sizes = dict[str | None, float]()
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = math.inf  # until it closes: an alias inside it would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > _MAX_DEPTH or values > _MAX_VALUES:
            raise UserError(f"{path} is past the limit of {_MAX_VALUES:,} values or {_MAX_DEPTH} levels for a config.")


def refuse_interpolation(text: str, source: object) -> None:
    """Refuses ${...}, by which a file could send an environment variable to the hub as a model's name."""
    if "${" in text:
        raise UserError(f"{source} holds an interpolation, ${{...}}. Give that value on the command line.")


def import_plugins(modules: Any) -> None:
    """Imports the modules of the `plugins` setting, which register what they add."""
    if not isinstance(modules, list):
        raise UserError(f"plugins must be a list, such as [{modules}].")
    for module in map(str, modules):
        if not module or module.startswith(".") or module.endswith(".py") or "/" in module:
            raise UserError(
                f"The plug-in {module!r} must be a module's name: leave out .py, and put its folder on PYTHONPATH "
                "if it is not the current one."
            )
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import the plug-in {module}: {error}. Is it on PYTHONPATH?") from error


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any], ignoring: Sequence[str] = ()) -> list[str]:
    """Returns the dotted keys whose values differ, apart from those at or under `ignoring`."""
    old = flatten(before)
    new = flatten(after)
    return [key for key in old | new if old.get(key) != new.get(key) and not is_under(key, ignoring)]


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of these, or lies within one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


@contextmanager
def own_hydra() -> Iterator[None]:
    """Lets us compose configs inside a program that is itself a Hydra application."""
    state = GlobalHydra.instance()
    outer = state.hydra
    state.clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = outer
