"""Finding a user's agent and making it."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from habitat_sdb.common.errors import UserError, did_you_mean


class Agent(Protocol):
    """This is habitat.Agent's interface."""

    def reset(self) -> None: ...

    def act(self, observations: Any) -> Any: ...


AgentSource = Agent | Callable[[], Agent] | str


def is_agent(value: object) -> bool:
    """Returns whether a value is an agent itself, and not a class or function that makes one."""
    return not inspect.isclass(value) and all(callable(getattr(value, name, None)) for name in ("reset", "act"))


def import_named(name: str) -> Any:
    """Returns what MODULE:NAME or FILE.py:NAME stands for."""
    module_name, _, attribute = name.rpartition(":")
    if not (module_name and attribute):
        raise UserError(f"Name the agent as MODULE:CLASS or FILE.py:CLASS, not '{name}'.")
    file = Path(module_name).expanduser() if module_name.endswith(".py") else None
    if file:
        if not file.is_file():
            raise UserError(f"There is no file {file}. Check the agent's name.")
        # As when Python runs a script, the file can import those beside it.
        sys.path.insert(0, str(file.resolve().parent))
        module_name = file.stem
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(f"Cannot import the agent's module {module_name}: {_located(error)}") from error
    if file and Path(module.__file__ or "").resolve() != file.resolve():
        raise UserError(f"Another module is already called {module_name}. Rename {file}.")
    if not hasattr(module, attribute):
        raise UserError(f"{module_name} has no {attribute}. {did_you_mean(attribute, vars(module))}".strip())
    return getattr(module, attribute)


def build_agent(source: Any) -> Agent:
    """Returns the agent that a class or function makes, or the source itself if it is an agent."""
    if is_agent(source):
        return source
    name = getattr(source, "__name__", repr(source))
    try:
        agent = source()
    except Exception as error:
        raise UserError(f"Cannot make the agent with {name}(): {_located(error)}") from error
    if not is_agent(agent):
        raise UserError(f"{name}() gave no agent. A habitat.Agent has the methods reset() and act(observations).")
    return agent


def describe_error(error: BaseException) -> str:
    """Returns an exception's type and message on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def _located(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    return describe_error(error) + (f" ({frames[0].filename}, line {frames[0].lineno})" if frames else "")
