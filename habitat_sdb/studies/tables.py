"""A study's figures as Markdown, LaTeX and CSV."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from habitat_sdb.common.files import write_bytes
from habitat_sdb.common.outputs import Provenance, Slot
from habitat_sdb.reports.escaping import csv_bytes, latex, markdown
from habitat_sdb.reports.tables import RATES, heading
from habitat_sdb.studies.statistics import TO_TARGET, Figure

_LEGEND = (
    "Mean ± standard deviation over seeds. A difference is from the group's first arm, if that ran the same "
    "episodes, with a paired 95% t-interval over seeds and paths where there are several seeds."
)


def table_slot(out: Path, name: str, made: Provenance) -> Slot:
    """The newest table has the study's name, unless it only takes fewer seeds of the one that is there."""
    slot = Slot(name, lambda name: [out / f"{name}.{kind}" for kind in ("md", "tex", "csv", "provenance.json")])
    held = slot.provenance()
    if held and held.request == made.request and set(made.source["trials"]) < set(held.source["trials"]):
        return slot.tagged(f"seeds{made.source['seeds']}")
    return slot


def write_tables(slot: Slot, about: str, figures: Sequence[Figure]) -> str:
    """Returns the Markdown."""
    pages = [markdown(about), _LEGEND]
    sources = [f"% {latex(about)}", "% Needs the booktabs package."]
    for split in dict.fromkeys(figure.split for figure in figures):
        head, *rows = _rows([figure for figure in figures if figure.split == split])
        lines = [list(map(markdown, head)), ["---"] * len(head), *(list(map(markdown, row)) for row in rows)]
        pages.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        first, *rest = (" & ".join(map(latex, row)) + r" \\" for row in (head, *rows))
        columns = "l" + "r" * (len(head) - 1)
        sources += [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            first,
            r"\midrule",
            *rest,
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    page = "\n\n".join(pages) + "\n"
    contents = page.encode(), "\n".join(sources).encode(), csv_bytes([Figure._fields, *figures])
    for file, content in zip(slot.files[:-1], contents, strict=True):
        write_bytes(file, content)
    return page


def _rows(figures: Sequence[Figure]) -> Iterator[list[str]]:
    metrics = list(dict.fromkeys(figure.metric for figure in figures))
    yield [figures[0].split, *map(heading, metrics)]
    for start in range(0, len(figures), len(metrics)):
        own = figures[start : start + len(metrics)]
        first = figures[start]
        name = ": ".join(filter(None, [first.group, first.arm]))
        yield [name + f" ({first.seeds} seeds reached it)" * (first.split == TO_TARGET), *map(_spread, own)]
        if first.difference is not None:
            yield ["difference", *map(_difference, own)]
        if any(figure.paper is not None for figure in own):
            yield [
                "paper" if first.comparable else "paper (not comparable)",
                *("" if f.paper is None else f"{f.paper:g}" for f in own),
            ]


def _number(figure: Figure, value: float | None, sign: str = "") -> str:
    return f"{value:{sign}.{1 if figure.metric in RATES or figure.split == TO_TARGET else 2}f}"


def _difference(figure: Figure) -> str:
    interval = "" if figure.low is None else f" ({_number(figure, figure.low)}, {_number(figure, figure.high)})"
    return _number(figure, figure.difference, "+") + interval


def _spread(figure: Figure) -> str:
    if figure.mean is None:
        return "not reached"
    return _number(figure, figure.mean) + ("" if figure.sd is None else f" ± {_number(figure, figure.sd)}")
