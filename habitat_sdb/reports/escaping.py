"""Text that stays text in a spreadsheet, in Markdown and in LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# The report's script escapes by these two as well.
FORMULA_START = r"\s*[=+@-]"
LATEX = {char: f"\\{char}" for char in "&%$#_{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "*": "{*}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
LATEX |= {"±": r"$\pm$", "↑": r"$\uparrow$", "↓": r"$\downarrow$"}


def csv_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    """Returns a CSV file with a byte-order mark, by which Excel knows UTF-8.

    A quote goes before any text that a spreadsheet would take for a formula.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and re.match(FORMULA_START, cell) else cell for cell in row)
    return text.getvalue().encode("utf-8-sig")


def markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$&~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def latex(text: str) -> str:
    return "".join(LATEX.get(char, char) for char in " ".join(text.split()))
