"""The demo's instructions. They name rooms and furniture and never a direction, so only looking helps."""

import re
from collections.abc import Sequence

import numpy as np

from habitat_sdb.data.generated.decor import ROOMS

ROOM_NAMES = {
    "bathroom": "bathroom",
    "bedroom": "bedroom",
    "dining room": "dining room",
    "kitchen": "kitchen",
    "laundryroom": "laundry",
    "library": "library",
    "living room": "living room",
    "lounge": "lounge",
    "office": "office",
    "closet": "closet",
    "tv": "cinema",
    "rec": "playroom",
}
# These mean a different room in each house, which only a model of that house can learn.
_PET_NAMES = ("den", "snug", "nook")
_BY_ROOM = ("go through the {}", "walk into the {}", "cross the {}", "enter the {}", "head for the {}")
_BY_FURNITURE = ("walk past the {}", "go by the {}", "pass the {}")
_END_BY_ROOM = ("stop in the {}", "wait in the {}", "stay in the {}")
_END_BY_FURNITURE = ("stop by the {}", "wait near the {}", "stay beside the {}")
_LINKS = (", ", ", then ", " and ")
_PHRASES: tuple[tuple[str, ...], ...] = (_BY_ROOM, _BY_FURNITURE, _END_BY_ROOM, _END_BY_FURNITURE, _LINKS)


OBJECT_NAMES = ("vase", "clock", "mirror", "towel", "picture", "pillow", "basket", "bottle")
FIND = "Find the {}."
# Model-written. In the order of ROOM_NAMES, then the words for "then" and "stop there".
_TRANSLATIONS = {
    "hi-IN": "स्नानघर शयनकक्ष भोजनकक्ष रसोई धुलाईघर पुस्तकालय बैठक विश्रामकक्ष दफ़्तर अलमारी सिनेमाघर खेलकक्ष फिर रुकें",
    "te-IN": "స్నానాలగది పడకగది భోజనశాల వంటగది లాండ్రీ గ్రంథాలయం హాలు లాంజ్ కార్యాలయం అల్మారా సినిమాహాలు ఆటగది తరువాత ఆగండి",
}


def translated(rooms: Sequence[str], language: str) -> str:
    """Returns a bare list of the rooms to pass, which is enough to exercise a script and its tokenizer."""
    *names, then, stop = _TRANSLATIONS[language].split()
    return f", {then} ".join(names[list(ROOM_NAMES).index(room)] for room in rooms) + f", {stop}."


def object_vocabulary() -> list[str]:
    """Returns the words that the benchmarks with objects add."""
    return ["find", *OBJECT_NAMES]


def vocabulary() -> list[str]:
    """Returns every word of the demo's English directions."""
    furniture = [str(ROOMS[room].furniture) for room in ROOM_NAMES]
    texts = [*ROOM_NAMES.values(), *_PET_NAMES, *furniture, *(phrase for kind in _PHRASES for phrase in kind), "."]
    return sorted(set(re.findall(r"\w+|[,.]", " ".join(texts))))


class Speaker:
    """Writes one house's instructions, with favourite phrases, a taste for furniture and a pet name for one room."""

    def __init__(self, rooms: Sequence[str], rng: np.random.Generator) -> None:
        self._rng = rng
        self._names = ROOM_NAMES | {rng.choice(rooms): rng.choice(_PET_NAMES)}
        self._furniture_share = rng.uniform(0.1, 0.6)
        self._habits = {kind: rng.dirichlet(np.full(len(kind), 0.7)) for kind in _PHRASES}

    def describe(self, rooms: Sequence[str]) -> str:
        """Returns an instruction for a path that enters these rooms after its start."""
        text = ""
        for room in rooms[:-1]:
            text += self._clause(room, _BY_ROOM, _BY_FURNITURE) + self._choose(_LINKS)
        return (text + self._clause(rooms[-1], _END_BY_ROOM, _END_BY_FURNITURE) + ".").capitalize()

    def _clause(self, room: str, by_room: tuple[str, ...], by_furniture: tuple[str, ...]) -> str:
        if self._rng.random() < self._furniture_share:
            return self._choose(by_furniture).format(ROOMS[room].furniture)
        return self._choose(by_room).format(self._names[room])

    def _choose(self, kind: tuple[str, ...]) -> str:
        return kind[self._rng.choice(len(kind), p=self._habits[kind])]
