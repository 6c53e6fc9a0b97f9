"""Objects' names as numbered categories, by Matterport3D's category_mapping.tsv."""

import re
from pathlib import Path

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_text


class Categories:
    """Numbers categories in order of first mention, with one more for all other names, as GOAT's weights expect."""

    def __init__(self, path: Path) -> None:
        rows = [line.split("\t") for line in read_text(path).splitlines()[1:] if line.strip()]
        if not rows or min(map(len, rows)) < 3:
            raise UserError(f"{path} needs tab-separated columns: a name in the second and its category in the last.")
        numbers = {category: number for number, category in enumerate(dict.fromkeys(row[-1] for row in rows))}
        self._numbers = {row[1]: numbers[row[-1]] for row in rows}
        self._other = len(numbers)

    def __call__(self, name: str) -> int:
        """Returns the number of the category that an object's name belongs to."""
        words = re.sub(r"\d", "", re.sub(r"[^\w\s]", " ", name.lower().strip()))
        singulars = [] if " " in words else [re.sub("(?<!s)s$", "", words), words.removesuffix("es")]
        forms = [*singulars, words, words.partition(" ")[0]]
        return next((self._numbers[form] for form in forms if form in self._numbers), self._other)
