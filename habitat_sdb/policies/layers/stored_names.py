"""Attributes whose keys in a checkpoint differ from their names in the code."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])


def stored_as(**keys: str) -> Callable[[ModuleClass], ModuleClass]:
    """Returns a class decorator that registers each named submodule or parameter under the given key.

    Weights, optimiser state and clients' state are all saved by these keys, so a key never changes.
    """

    def decorate(module_class: Any) -> Any:
        inherited = module_class.__setattr__

        def set_attribute(module: nn.Module, name: str, value: Any) -> None:
            inherited(module, keys.get(name, name), value)

        module_class.__setattr__ = set_attribute
        for name, key in keys.items():
            setattr(module_class, name, _reading(key))
        return module_class

    return decorate


def _reading(key: str) -> property:
    return property(lambda module: getattr(module, key))
