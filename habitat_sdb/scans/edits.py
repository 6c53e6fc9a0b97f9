"""The small file in which a user names rooms, mends the graph and types instructions."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_text, write_bytes

_MAX_BYTES = 1 << 20
_MAX_DEPTH = 8
_TEMPLATE = """\
# Change this file, then run the same `habitat-sdb data add-scan` again. Viewpoints are named as on the plans.
layout: ""  # the plans that these names refer to

rooms:
  # kitchen: [0, 1, 2]

add_viewpoints:
  # sink: [2.5, -1.0, 1]  # x and y as on the plan, then the floor's number
remove_viewpoints:
  # - 7

add_edges:
  # - [3, 9]
remove_edges:
  # - [3, 4]

instructions:
  # - start: 0
  #   goal: 5
  #   text: "Leave the kitchen and wait by door #2."  # in quotes, or a # or a colon would cut it short
"""
_FORMS = {
    "rooms": "kitchen: [0, 1, 2]",
    "add_viewpoints": "sink: [2.5, -1.0, 1]",
    "remove_viewpoints": "- 7",
    "add_edges": "- [3, 9]",
    "remove_edges": "- [3, 4]",
    "instructions": '- {start: 0, goal: 5, text: "Go to the sofa."}',
}

Text = Annotated[str, msgspec.Meta(pattern=r"\S", max_length=4000)]
Coordinate = Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]


class TypedInstruction(msgspec.Struct, forbid_unknown_fields=True):
    start: str
    goal: str
    text: Text
    facing: str | None = None  # a viewpoint; by default the first one on the way


class Edits(msgspec.Struct, forbid_unknown_fields=True):
    layout: str = ""
    rooms: dict[Text, list[str]] = {}
    add_viewpoints: dict[str, Annotated[list[Coordinate], msgspec.Meta(min_length=2, max_length=3)]] = {}
    remove_viewpoints: list[str] = []
    add_edges: list[tuple[str, str]] = []
    remove_edges: list[tuple[str, str]] = []
    instructions: list[TypedInstruction] = []

    @property
    def is_empty(self) -> bool:
        return self == Edits(self.layout)


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so that a viewpoint called 010 or no keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Gives a repeated room all its viewpoints, and refuses any other repeated key, which YAML would drop."""
        pairs = self.construct_pairs(node, deep=True)
        mapping: dict[Any, Any] = {}
        for key, value in pairs:
            if key in mapping and not (isinstance(value, list) and isinstance(mapping[key], list)):
                raise yaml.YAMLError(f"{key} is given twice")
            if value != "":
                mapping[key] = mapping[key] + value if key in mapping else value
        return mapping


def start_edits(path: Path, layout: str) -> None:
    """Writes the file with no edits in it. One that is there keeps its comments, and only its `layout` changes."""
    text = read_text(path) if path.exists() else _TEMPLATE
    write_bytes(path, re.sub(r"(?m)^layout: *\S+", f'layout: "{layout}"', text).encode())


def read_edits(path: Path) -> Edits:
    """Returns no edits if there is no file."""
    if not path.exists():
        return Edits()
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 MiB.")
    text = read_text(path)
    try:
        _check_plain(text)
        edits = msgspec.convert(yaml.load(text, _Loader) or {}, Edits, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, TypeError) as error:
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        key = re.search(r"`\$\.(\w+)", problem)
        if key and key[1] in _FORMS:
            raise UserError(
                f"Cannot read {key[1]} in {path}. Write each entry on a line of its own, as `{_FORMS[key[1]]}`."
            ) from error
        raise UserError(f"Cannot read {where}: {problem}. docs/own_house.md shows its layout.") from error
    repeats = Counter(name for names in edits.rooms.values() for name in set(names))
    if repeats and max(repeats.values()) > 1:
        raise UserError(f"{path} puts viewpoint {repeats.most_common(1)[0][0]} in two rooms. Keep it in one.")
    return edits


def _check_plain(text: str) -> None:
    """Refuses what could make a small file expand or nest without end."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise yaml.YAMLError("it has an alias or deep nesting; write each value out")
