"""The language model's input at one step."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple, cast

from habitat_sdb.common.errors import UserError
from habitat_sdb.policies.navgpt.config import NavGptConfig, read_template
from habitat_sdb.policies.tokenizer import InstructionTokenizer

# These stand in place of token ids. The reference's added tokens share one embedding, so one marker serves for all.
MARKER = -1
IMAGE = -2


class Prompt(NamedTuple):
    """A tokenized prompt."""

    ids: tuple[int, ...]
    start: int  # the instruction's span
    end: int


def direction_word(heading_deg: float) -> str:
    """Returns the word by which the prompt describes a heading."""
    if abs(heading_deg) > 135:
        return "rear"
    if abs(heading_deg) <= 45:
        return "front"
    return "right" if heading_deg > 0 else "left"


class Prompter:
    """Fills the prompt's template with an instruction and a step's candidates, and tokenizes it."""

    def __init__(self, config: NavGptConfig, tokenizer: InstructionTokenizer, queries: int) -> None:
        self._parts = re.split(
            r"(?:\[INST\])?(\{instruction\})(?:\[/INST\])?|(\{candidate\})", read_template(config.prompt)
        )
        if any(self._parts.count(field) != 1 for field in ("{instruction}", "{candidate}")):
            raise UserError("policy.prompt must hold {instruction} and {candidate} once each.")
        self._key = config.candidate
        self._picture = [MARKER, *[IMAGE] * queries, MARKER]
        self._ids = lru_cache(1 << 16)(lambda text: tokenizer.pieces(text).ids)
        self.end_id = tokenizer.encode("").ids[-1]

    def __call__(self, instruction: str, headings_deg: Sequence[float]) -> Prompt:
        """Returns a step's prompt. The instruction is tokenized apart, so nothing in it can pass for a marker."""
        items: list[str | list[int]] = []
        own = [MARKER, *self._ids(instruction), MARKER]
        for part in filter(None, self._parts):
            items += {"{instruction}": [own], "{candidate}": self._listed(headings_deg)}.get(part, [part])
        ids = list[int]()
        start = 0
        for is_text, run in groupby(items, lambda item: isinstance(item, str)):
            for piece in [self._ids("".join(map(str, run)))] if is_text else run:
                start = len(ids) + 1 if piece is own else start
                ids += cast(list, piece)
        # An empty instruction is stood for by its closing marker.
        return Prompt((*ids, self.end_id), start, start + max(len(own) - 2, 1))

    def _listed(self, headings_deg: Sequence[float]) -> list:
        """Returns the candidates as Python prints a dict, in pieces of text and of token ids."""
        items: list[str | list[int]] = ["{"]
        for number, heading in enumerate(headings_deg):
            key = self._key.replace("{number}", str(number)).replace("{heading}", f"{heading:.2f}")
            key = key.replace("{direction}", direction_word(heading))
            separator = ", " if number else ""
            items += [f"{separator}'{key}': '", self._picture, "'"]
        return [*items, "}"]
