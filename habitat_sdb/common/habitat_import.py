"""Lets habitat-lab be imported without habitat-sim, and registers our parts once it has been.

habitat-lab imports habitat-sim and OpenCV at the top of modules that we never call. While Habitat is being
imported, and only then, placeholders stand in for those that are absent; a real one is always preferred.
One finder stays in `sys.meta_path`, since Habitat may be imported later. It answers only for Habitat's own modules.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_SIMULATOR = ("habitat_sim", "magnum", "corrade")
# Habitat calls this module at every step if it can import it, and copes if it cannot.
_LEFT_OUT = "profiling_utils"
_COLOUR_TABLE_MODULE = "habitat.utils.visualizations.maps"


class _Placeholder(type):
    """Stands in for any absent name. It is a class, so that Habitat can subclass it and name it in annotations."""

    def __getattr__(cls, name: str) -> Any:
        return _placeholder(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _placeholder(cls.__name__, "result")

    def __getitem__(cls, key: Any) -> int:
        # Habitat fills a colour table from a slice of cv2.applyColorMap's result.
        return 0


def _placeholder(owner: str, name: str) -> Any:
    if name.startswith("__") or name == _LEFT_OUT:
        raise AttributeError(name)
    if not _placeholders.absent:
        needed = "OpenCV (which needs libGL)" if owner.startswith("cv2") else "habitat-sim"
        raise ImportError(f"{owner} needs {needed}, which is not installed. habitat-sdb's own task runs without it.")
    return _Placeholder(f"{owner}.{name}", (), {})


class _Placeholders:
    """Finds and loads placeholder modules."""

    absent: tuple[str, ...] = ()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        wanted = name.partition(".")[0] in self.absent and not name.endswith(_LEFT_OUT)
        return ModuleSpec(name, loader, is_package=True) if wanted else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _placeholder(module.__name__, name)

    @contextmanager
    def supplied(self) -> Iterator[None]:
        if self in sys.meta_path:
            yield
            return
        self.absent = () if find_spec("habitat_sim") else tuple(name for name in _SIMULATOR if not find_spec(name))
        try:
            importlib.import_module("cv2")
        except ImportError:
            self.absent += ("cv2",)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in [name for name in sys.modules if name.partition(".")[0] in self.absent]:
                del sys.modules[name]
            self.absent = ()


_placeholders = _Placeholders()


@contextmanager
def _opencv_4_colour_maps() -> Iterator[None]:
    """Makes `applyColorMap` take a vector as a column. Habitat's colour table needs that, and OpenCV 5 ended it."""
    cv2: Any = importlib.import_module("cv2")
    original = cv2.applyColorMap
    cv2.applyColorMap = lambda levels, colours: original(levels.reshape(len(levels), -1), colours)
    try:
        yield
    finally:
        cv2.applyColorMap = original


def load_libraries_privately() -> None:
    """Undoes habitat-sim's making every later library's symbols global, by which Triton's LLVM would replace Mesa's."""
    if "habitat_sim" in sys.modules:
        sys.setdlopenflags(sys.getdlopenflags() & ~os.RTLD_GLOBAL)


class _HabitatFinder:
    """Gives Habitat's modules our loader."""

    def __init__(self, registrations: Mapping[str, str]) -> None:
        self._registrations = registrations

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._registrations:
            return None
        # Editable installs of Habitat bring finders of their own.
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _HabitatLoader(name, spec.loader.path, self._registrations.get(name))
        return spec


class _HabitatLoader(SourceFileLoader):
    """Runs a module of Habitat's among the placeholders, and then imports our registration for it."""

    def __init__(self, name: str, path: str, registration: str | None) -> None:
        super().__init__(name, path)
        self._registration = registration

    def exec_module(self, module: ModuleType) -> None:
        makes_colour_table = self.name == _COLOUR_TABLE_MODULE
        with _placeholders.supplied(), _opencv_4_colour_maps() if makes_colour_table else nullcontext():
            super().exec_module(module)
        load_libraries_privately()
        if self._registration:
            importlib.import_module(self._registration)


def install(registrations: Mapping[str, str]) -> None:
    """Has each of Habitat's packages import our module for it, which `registrations` names, now or once it loads."""
    sys.meta_path.insert(0, _HabitatFinder(registrations))
    for package, registration in registrations.items():
        if package in sys.modules:
            importlib.import_module(registration)
