"""Describes a path in English from its turns, its stairs and whatever rooms are named. Shapes: H hops."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from habitat_sdb.data.angles import direction_of, wrap
from habitat_sdb.data.houses import House

_TURN_RAD = math.radians(40)
_TURN_AROUND_RAD = math.radians(135)
_STAIR_RISE_M = 0.35
_SHORT_M = 3.0
_LONG_M = 6.5
_ROOMS_ALONE_SHARE = 0.25
_PHRASES = {
    "turn": ("turn {}", "go {}", "take a {}", "make a {}"),
    "around": ("turn around",),
    "stairs": ("go {} the stairs", "walk {} the stairs", "head {} the steps"),
    "leave": ("exit the {}", "leave the {}", "walk out of the {}"),
    "enter": ("walk into the {}", "enter the {}", "go into the {}", "go through the {}"),
    "short": ("walk a few steps", "take a few steps forward", "go forward a little"),
    "on": ("walk straight", "go straight", "walk forward", "continue straight"),
    "long": ("walk all the way across", "keep going straight", "walk straight to the far end"),
    "stop in": ("stop in the {}", "wait in the {}"),
    "stop on": ("stop at the {} of the stairs", "wait at the {} of the stairs"),
    "stop": ("stop", "wait there", "stop there"),
}
_LINKS = (", ", ", then ", " and ", ". ")

Clause = tuple[str, str]  # a key of _PHRASES, and the word that fills it in


def describe_path(
    house: House, path: Sequence[int], heading: float, rooms: Mapping[str, str], rng: np.random.Generator
) -> str:
    """`rooms` names the room of any viewpoint whose room is known."""
    clauses = _clauses(house.position_N3[list(path)], heading, [rooms.get(house.viewpoints[index]) for index in path])
    # People often name the rooms and leave the turns to be seen.
    if (
        clauses[-1][0] == "stop in"
        and any(kind == "enter" for kind, _ in clauses)
        and rng.random() < _ROOMS_ALONE_SHARE
    ):
        clauses = [clause for clause in clauses if clause[0] in ("leave", "enter", "stairs", "stop in")]
    text = ""
    for kind, word in clauses:
        link = _choose(_LINKS, rng) if text else ""
        phrase = _choose(_PHRASES[kind], rng).format(word)
        text += link + (phrase if link not in ("", ". ") else phrase[0].upper() + phrase[1:])
    return f"{text}."


def _choose(options: Sequence[str], rng: np.random.Generator) -> str:
    return options[rng.integers(len(options))]


def _clauses(position_3: np.ndarray, heading: float, rooms: Sequence[str | None]) -> list[Clause]:
    hop_H3 = np.diff(position_3, axis=0)
    heading_H = direction_of(hop_H3)[0]
    turn_H = wrap(np.diff(heading_H, prepend=heading))
    clauses: list[Clause] = []
    walked_m = 0.0
    for hop, (turn, hop_3) in enumerate(zip(turn_H, hop_H3, strict=True)):
        if abs(turn) > _TURN_RAD:
            clauses += _straight(walked_m)
            walked_m = 0
            clauses.append(
                ("around", "") if abs(turn) > _TURN_AROUND_RAD else ("turn", "right" if turn > 0 else "left")
            )
        landmark = _landmark(hop_3[2], rooms[hop], rooms[hop + 1], is_first=rooms[hop] == rooms[0])
        if not landmark:
            walked_m += float(np.linalg.norm(hop_3))
        elif walked_m or landmark not in clauses[-1:]:
            clauses += [*_straight(walked_m if walked_m > _SHORT_M else 0), landmark]
            walked_m = 0
    clauses += _straight(walked_m)
    if clauses[-1][0] == "stairs":
        return [*clauses, ("stop on", "top" if clauses[-1][1] == "up" else "bottom")]
    return [*clauses, ("stop in", rooms[-1]) if rooms[-1] else ("stop", "")]


def _straight(metres: float) -> list[Clause]:
    if not metres:
        return []
    return [("short" if metres < _SHORT_M else "on" if metres < _LONG_M else "long", "")]


def _landmark(rise_m: float, room: str | None, next_room: str | None, is_first: bool) -> Clause | None:
    if abs(rise_m) > _STAIR_RISE_M:
        return "stairs", "up" if rise_m > 0 else "down"
    if room == next_room:
        return None
    if next_room:
        return "enter", next_room
    return ("leave", room) if room and is_first else None
