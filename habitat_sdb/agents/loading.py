"""Finding a user's agent, and telling it from other agents."""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import msgspec

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError, did_you_mean
from habitat_sdb.configs.loading import flatten

_SECRET = re.compile(r"(key|token|secret|password|authorization)$", re.IGNORECASE)
_PLAIN = (str, int, float, bool, type(None), Path)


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


def identify(agent: Agent, source: Any) -> dict[str, Any]:
    """Returns what tells an agent from others: its class, its code, its arguments and its own `settings`."""
    kind = type(agent)
    makers: list[Any] = [
        base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "habitat")
    ]
    factory = source.func if isinstance(source, partial) else source
    if inspect.isfunction(factory):
        makers.append(factory)
    identity = {"class": kind.__qualname__, "code": digest(*sorted({_code_digest(maker) for maker in makers}))}
    names = inspect.signature(kind.__init__).parameters
    arguments = {name: getattr(agent, name, getattr(agent, f"_{name}", ...)) for name in names}
    if isinstance(source, partial):
        arguments |= {str(place): value for place, value in enumerate(source.args, 1)} | source.keywords
    # Only digests are kept of the arguments, since any of them may be private.
    for name, value in arguments.items():
        if isinstance(value, _PLAIN) and not _SECRET.search(name):
            identity[f"argument {name}"] = digest(value)
    settings = getattr(agent, "settings", None)
    if isinstance(settings, dict):
        public = {key: value for key, value in flatten(settings).items() if not _SECRET.search(key)}
        identity["settings"] = msgspec.json.decode(msgspec.json.encode(public, enc_hook=str))
    return identity


def _code_digest(maker: Any) -> str:
    """Returns a digest of the file that defines a class or function. In a notebook there is only bytecode."""
    file = getattr(sys.modules.get(maker.__module__), "__file__", None)
    if file and Path(file).is_file():
        return digest(Path(file).read_bytes())
    members = vars(maker).values() if inspect.isclass(maker) else [maker]
    parts = [list(_bytecode(member.__code__)) for member in members if inspect.isfunction(member)]
    return digest(parts, [member for member in members if isinstance(member, str | int | float)])


def _bytecode(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bytecode(constant)
        else:
            # The order of a set of strings changes from one process to the next.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def describe_error(error: BaseException) -> str:
    """Returns an exception's type and message on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def _located(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    return describe_error(error) + (f" ({frames[0].filename}, line {frames[0].lineno})" if frames else "")
