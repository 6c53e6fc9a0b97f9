"""Text that stays text in a spreadsheet, in Markdown and in LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """Returns a CSV file with a byte-order mark, by which Excel knows UTF-8.

    A quote goes before any text that a spreadsheet would take for a formula.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell for cell in row)
    return text.getvalue().encode("utf-8-sig")


def markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$&~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def latex(text: str) -> str:
    return "".join(_LATEX.get(char, f"\\{char}" if char in "&%$#_{}" else char) for char in " ".join(text.split()))
