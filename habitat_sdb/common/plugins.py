"""What users' plug-ins may add, apart from policies and Habitat's own parts."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from habitat_sdb.common.errors import UserError

F = TypeVar("F", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Any]]):
    """Users' functions of one kind, by name."""

    def __init__(self, *built_in: str) -> None:
        self.built_in = built_in

    def register(self, function: F) -> F:
        """Adds a function under its own name, and returns it, so that this serves as a decorator."""
        if function.__name__ in self.built_in:
            raise UserError(f"'{function.__name__}' is built in. Give the plug-in's function another name.")
        self[function.__name__] = function
        return function

    def call(self, name: str, shape: tuple[int, ...], *arguments: Any) -> Any:
        """Calls a function, and refuses a result of another shape, which would broadcast into a wrong answer."""
        result = self[name](*arguments)
        found = tuple(result.shape) if hasattr(result, "shape") else type(result).__name__
        if found != shape:
            raise UserError(f"The plug-in {name} must return a tensor of shape {shape}, not {found}.")
        return result

    def check(self, setting: str, names: Iterable[str]) -> None:
        """Refuses any name that is neither built in nor registered."""
        known = [*self.built_in, *self]
        for name in names:
            if name not in known:
                choices = f"Choose from {', '.join(known)}, or name" if known else "Name"
                raise UserError(f"{setting}: '{name}' is not registered. {choices} its module with plugins=[module].")


CUES = Registry("alignment", "confidence", "stability")
LOSS_TERMS = Registry()
AGGREGATORS = Registry("mean")
register_cue = CUES.register
register_loss_term = LOSS_TERMS.register
register_aggregator = AGGREGATORS.register
