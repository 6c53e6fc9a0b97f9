"""What tells one agent from another, so that a folder never mixes the results of two."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import msgspec
import numpy as np

from habitat_sdb.agents.loading import Agent
from habitat_sdb.common.disk_cache import digest
from habitat_sdb.configs.loading import flatten

# A credential is not compared, since it may be renewed, and not recorded.
_CREDENTIAL = re.compile(
    r"(secret|password|authorization|(^|\.|api|access|auth|bearer|hf)[_-]?(key|token))$", re.IGNORECASE
)
# What might be one is compared, but only its digest is recorded.
_PRIVATE_NAME = re.compile(r"(key|token)$", re.IGNORECASE)
_PRIVATE_URL = re.compile(r"://\S*[@?]")
_SCALARS = (str, int, float, type(None), Path)


def identify(agent: Agent, source: Any) -> dict[str, Any]:
    """Returns an agent's class, and a record of its code, its arguments and its own `settings`."""
    kind = type(agent)
    makers: list[Any] = [
        base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("builtins", "habitat")
    ]
    factory = source.func if isinstance(source, partial) else source
    if inspect.isfunction(factory):
        makers.append(factory)
    identity: dict[str, Any] = {"class": kind.__qualname__, "code": digest(*sorted(set(map(_code_digest, makers))))}
    # Only digests are kept of the arguments, since any of them may be private.
    for name, value in _arguments(agent, source).items():
        if _is_plain(value) and not _CREDENTIAL.search(name):
            identity[f"argument {name}"] = digest(_as_json(value))
    settings = getattr(agent, "settings", None)
    if isinstance(settings, dict):
        identity["settings"] = {
            key: _recorded(key, _as_json(value))
            for key, value in flatten(settings).items()
            if not _CREDENTIAL.search(key)
        }
    return identity


def _arguments(agent: Agent, source: Any) -> dict[str, Any]:
    """Returns the constructor's arguments, as far as the agent's attributes show them."""
    constructor = type(agent).__init__
    parameters = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else {}
    arguments = {name: getattr(agent, name, getattr(agent, f"_{name}", ...)) for name in parameters}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments |= getattr(agent, "__dict__", {})
        arguments.pop("settings", None)
    if isinstance(source, partial):
        arguments |= {str(place): value for place, value in enumerate(source.args, 1)} | source.keywords
    return arguments


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (*_SCALARS, np.ndarray, np.generic))


def _as_json(value: Any) -> Any:
    """Returns a value as JSON would hold it. An array counts by its whole content, which its `str` would cut short."""

    def convert(other: Any) -> Any:
        return digest(other.tolist()) if hasattr(other, "tolist") else str(other)

    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=convert))


def _recorded(key: str, value: Any) -> Any:
    return digest(value) if _PRIVATE_NAME.search(key) or _PRIVATE_URL.search(str(value)) else value


def _code_digest(maker: Any) -> str:
    """Returns a digest of a class or function as it is loaded, and of its file or its notebook's constants."""
    members = list(vars(maker).values()) if inspect.isclass(maker) else [maker]
    functions = [member for member in members if inspect.isfunction(member)]
    # The file may have been edited since it was imported.
    loaded = [list(_bytecode(function.__code__)) for function in functions]
    file = getattr(sys.modules.get(maker.__module__), "__file__", None)
    if file and Path(file).is_file():
        return digest(loaded, Path(file).read_bytes())
    constants = [member for member in members if isinstance(member, str | int | float)]
    return digest(loaded, constants, _global_constants(functions))


def _global_constants(functions: list[FunctionType]) -> list[tuple[str, Any]]:
    """Returns the strings and numbers that the functions read from their module, and do not assign to."""
    read = {}
    assigned = set()
    for function in functions:
        for code in _nested(function.__code__):
            for instruction in dis.get_instructions(code):
                if instruction.opname == "LOAD_GLOBAL":
                    read[instruction.argval] = function.__globals__.get(instruction.argval)
                elif instruction.opname == "STORE_GLOBAL":
                    assigned.add(instruction.argval)
    names = sorted(name for name in read.keys() - assigned if not _CREDENTIAL.search(name))
    return [(name, read[name]) for name in names if isinstance(read[name], _SCALARS)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _bytecode(outermost: CodeType) -> Iterator[Any]:
    for code in _nested(outermost):
        yield code.co_code, code.co_names
        for constant in code.co_consts:
            if isinstance(constant, frozenset):
                # The order of a set of strings changes from one process to the next.
                yield sorted(map(repr, constant))
            elif not isinstance(constant, CodeType):
                yield constant
