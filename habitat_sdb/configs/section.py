"""A frozen group of settings that checks its own values."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from typing import Any, ClassVar

from typing_extensions import Self

from habitat_sdb.common.errors import UserError


def one_of(default: str, *others: str) -> Any:
    """Declares a setting that takes one of these words."""
    return field(default=default, metadata={"choices": (default, *others)})


def within(default: float | None, low: float, high: float = math.inf, multiple_of: int | None = None) -> Any:
    """Declares a numeric setting with an inclusive range."""
    return field(default=default, metadata={"range": (low, high), "multiple_of": multiple_of})


@dataclass
class Section:
    """Refuses values outside what `one_of` and `within` allow, and any change once it is built."""

    prefix: ClassVar[str] = ""
    # These keys decide no result, so they may change at any time.
    machine_keys: ClassVar[tuple[str, ...]] = ()
    # These may also change when a run is resumed, and these when it is evaluated.
    resume_keys: ClassVar[tuple[str, ...]] = ()
    evaluation_keys: ClassVar[tuple[str, ...]] = ()
    # Where one of these names a local file, or a local folder, a run stores its absolute path.
    file_keys: ClassVar[tuple[str, ...]] = ()
    folder_keys: ClassVar[tuple[str, ...]] = ()

    # With frozen=True, Python would refuse a plug-in's subclass that is a plain @dataclass.
    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise FrozenInstanceError(f"{self.prefix}{name} is frozen. Use with_changes(), which returns a copy.")
        super().__setattr__(name, value)

    def with_changes(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy with other values for these dotted keys."""
        values = {}
        nested = defaultdict[str, dict[str, Any]](dict)
        for key, value in changes.items():
            name, _, rest = key.partition(".")
            if name not in vars(self):
                raise UserError(f"Unknown config key {self.prefix}{name}.")
            if rest:
                nested[name][rest] = value
            else:
                values[name] = value
        for name, inner in nested.items():
            values[name] = values.get(name, getattr(self, name)).with_changes(inner)
        return replace(self, **values)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            choices = setting.metadata.get("choices")
            if choices and value not in choices:
                self.refuse(setting.name, f"one of {', '.join(choices)}")
            limits = setting.metadata.get("range")
            if limits and value is not None:
                low, high = limits
                if not (low <= value <= high and math.isfinite(value)):
                    self.refuse(setting.name, f"at least {low}" if high == math.inf else f"{low} to {high}")
            factor = setting.metadata.get("multiple_of")
            if factor and value % factor:
                self.refuse(setting.name, f"a multiple of {factor}")

    def refuse(self, name: str, allowed: str) -> None:
        raise UserError(f"{self.prefix}{name} must be {allowed}, not {getattr(self, name)!r}.")
