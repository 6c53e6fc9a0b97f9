"""Reading other projects' weight files, and loading them under our names."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError, name_a_few

_LISTED = 20


def read_pickled(path: Path) -> Mapping[str, Any]:
    """Tensors and plain values only, so that the file cannot run code."""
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
    weights: Mapping[str, Tensor],
    their_names: Callable[[str], Sequence[str]],
    source: str,
    may_be_unused: Callable[[str], object],
) -> None:
    """`their_names` gives the tensors that, end to end, make one of ours; none leaves ours as it is."""
    state = module.state_dict()
    used = set()
    missing = []
    for ours, own in state.items():
        used |= set(parts := their_names(ours))
        if absent := [part for part in parts if part not in weights]:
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
