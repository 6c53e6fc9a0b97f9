"""The hook by which a policy opens its reference implementation's checkpoints, and tools for renaming weights."""

import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.schema import Config

_LISTED = 20

Weights = Mapping[str, Tensor]
# Pairs of a regular expression and its replacement, which are applied in turn to one of our weights' names.
Rules = Sequence[tuple[str, str]]


class Release(NamedTuple):
    """The settings under which a released checkpoint runs."""

    experiment: str
    settings: Mapping[str, Any]  # by dotted key, such as the sizes that the weights show
    feature_width: int
    groups: Sequence[str] = ()  # choices to load the experiment with, such as "policy=mine"


class CheckpointAdapter(ABC):
    """Opens the checkpoints that another code base saves for a policy. `PolicyConfig.checkpoint_adapter` names it."""

    family: ClassVar[str]  # what error messages call these checkpoints
    # The policy's settings that name files which go with the weights. Under `train.init`, the new run's values apply.
    companion_keys: ClassVar[tuple[str, ...]] = ("tokenizer",)

    @abstractmethod
    def own_weights(self, saved: Weights) -> Weights | None:
        """Returns the network's weights among a file's tensors, or None if the file is of another family.

        Where a file has a `state_dict` for each of several networks, each name begins with its network's.
        """

    @abstractmethod
    def describe(self, weights: Weights, path: Path) -> Release:
        """Returns the settings that these weights need. A KeyError is reported as a missing weight."""

    def validate(self, config: Config, path: Path) -> None:  # noqa: B027
        """Raises UserError if the settings lack something that the weights need. It runs before the policy is built."""

    def tokenizer(self, config: Config) -> str | None:
        """Returns the content of a tokenizer.json, if the weights need another than `policy.tokenizer`."""
        return None

    @abstractmethod
    def load(self, policy: Any, weights: Weights, config: Config, path: Path) -> None:
        """Loads the weights, and any files that go with them, into a freshly built policy."""


def below(prefix: str, weights: Weights) -> dict[str, Tensor]:
    """Returns the weights whose names begin with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def renamed(rules: Rules, name: str) -> list[str]:
    """Returns their names for one of our weights. `{key,value}` in a rule's result gives two, which we keep as one."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return list(dict.fromkeys(name.replace("{key,value}", part) for part in ("key", "value")))


def read_pickled(path: Path) -> Mapping[str, Any]:
    """Returns what `torch.save` wrote. It allows only tensors and plain values, so that the file cannot run code."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and could run code. It was not loaded."
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{path} is truncated or is not a PyTorch file. Copy it again.") from error
    if not (isinstance(saved, Mapping) and all(isinstance(key, str) for key in saved)):
        raise UserError(f"{path} does not hold named weights.")
    return saved


def load_renamed(
    module: nn.Module,
    weights: Weights,
    their_names: Callable[[str], Sequence[str]],
    source: str,
    may_be_unused: Callable[[str], object],
) -> None:
    """Loads another code base's weights, and raises UserError for any that is missing, misshapen or unexpected.

    `their_names` gives the tensors that, end to end, make one of ours. If it gives none, ours stays as it is.
    """
    state = module.state_dict()
    used: set[str] = set()
    missing = []
    for ours, own in state.items():
        parts = their_names(ours)
        used.update(parts)
        absent = [part for part in parts if part not in weights]
        if absent:
            missing += absent
        elif parts:
            state[ours] = torch.cat([weights[part] for part in parts])
            if state[ours].shape != own.shape:
                shapes = f"{tuple(state[ours].shape)}, where this policy needs {tuple(own.shape)}"
                raise UserError(f"{source} has {parts[0]} of shape {shapes}. Match the sizes and the vocabulary.")
    unexpected = [name for name in weights if name not in used and not may_be_unused(name)]
    problems = [
        f"{kind} {name_a_few(names, _LISTED)}"
        for kind, names in (("lacks", missing), ("has the unexpected", unexpected))
        if names
    ]
    if problems:
        raise UserError(f"{source} {'; and it '.join(problems)}.")
    module.load_state_dict(state)
