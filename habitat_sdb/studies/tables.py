"""Writing a study's estimates as Markdown, LaTeX and CSV."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from habitat_sdb.common.files import write_bytes
from habitat_sdb.common.outputs import Provenance, ResultFiles
from habitat_sdb.reports.escaping import csv_bytes, latex, markdown
from habitat_sdb.reports.tables import RATES, heading
from habitat_sdb.studies.controls import GLOBAL_MODEL, OTHER_MODEL
from habitat_sdb.studies.statistics import IMPROVED, TO_TARGET, TRAINING, WORSENED, Estimate

_LEGEND = (
    "Mean ± standard deviation over seeds. A difference is from the group's first arm, if that ran the same "
    "episodes, with a paired 95% t-interval over seeds and paths where there are several seeds. For the worst tenth "
    "of houses, which federated studies show, it covers seeds alone."
)


def table_files(out: Path, name: str, provenance: Provenance) -> ResultFiles:
    """Returns where the tables go: under the study's name, unless the same study with more seeds is there."""
    output = ResultFiles(
        name, lambda name: [out / f"{name}.{kind}" for kind in ("md", "tex", "csv", "provenance.json")]
    )
    existing = output.provenance()
    if (
        existing
        and existing.request == provenance.request
        and set(provenance.source["trials"]) < set(existing.source["trials"])
    ):
        return output.tagged(f"seeds{provenance.source['seeds']}")
    return output


def write_tables(output: ResultFiles, about: str, estimates: Sequence[Estimate]) -> str:
    """Writes one table for each split, in all three formats. Returns the Markdown."""
    markdown_parts = [markdown(about), _LEGEND]
    latex_parts = [f"% {latex(about)}", "% Needs the booktabs package."]
    for split in _titles(estimates):
        header, *rows = _rows([estimate for estimate in estimates if estimate.split == split])
        markdown_parts.append(_markdown_table(header, rows))
        latex_parts.append(_latex_table(header, rows))
    page = "\n\n".join(markdown_parts) + "\n"
    markdown_file, latex_file, csv_file, _ = output.files
    write_bytes(markdown_file, page.encode())
    write_bytes(latex_file, "\n".join(latex_parts).encode())
    write_bytes(csv_file, csv_bytes([Estimate._fields, *estimates]))
    return page


def _titles(estimates: Sequence[Estimate]) -> list[str]:
    """Returns the tables' titles, with all those of one split together."""
    titles = list(dict.fromkeys(estimate.split for estimate in estimates))
    splits = [title.partition(", ")[0] for title in titles]
    return sorted(titles, key=lambda title: splits.index(title.partition(", ")[0]))


def _markdown_table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(markdown, row))} |" for row in (header, rule, *rows))


def _latex_table(header: list[str], rows: list[list[str]]) -> str:
    header_line, *lines = (" & ".join(map(latex, row)) + r" \\" for row in (header, *rows))
    columns = "l" + "r" * (len(header) - 1)
    body = [r"\toprule", header_line, r"\midrule", *lines, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])


def _rows(estimates: Sequence[Estimate]) -> Iterator[list[str]]:
    """Yields one split's header, and then each arm's scores, its difference and the paper's figures."""
    metrics = list(dict.fromkeys(estimate.metric for estimate in estimates))
    yield [estimates[0].split, *map(heading, metrics)]
    for start in range(0, len(estimates), len(metrics)):
        of_arm = estimates[start : start + len(metrics)]
        first = of_arm[0]
        name = ": ".join(filter(None, [first.group, first.arm]))
        if first.split == TO_TARGET:
            name += f" ({first.seeds} seeds reached it)"
        yield [name, *map(_format_mean, of_arm)]
        if first.difference is not None:
            is_control = first.split.endswith((GLOBAL_MODEL, OTHER_MODEL))
            yield ["own model's gain" if is_control else "difference", *map(_format_difference, of_arm)]
        if any(estimate.paper is not None for estimate in of_arm):
            label = "paper" if first.comparable else "paper (not comparable)"
            yield [label, *("" if estimate.paper is None else f"{estimate.paper:g}" for estimate in of_arm)]


def _format_mean(estimate: Estimate) -> str:
    if estimate.mean is None:
        return "not reached"
    text = _format_number(estimate, estimate.mean)
    if estimate.sd is not None:
        text += f" ± {_format_number(estimate, estimate.sd)}"
    return text


def _format_difference(estimate: Estimate) -> str:
    text = _format_number(estimate, estimate.difference, sign="+")
    if estimate.low is not None:
        text += f" ({_format_number(estimate, estimate.low)}, {_format_number(estimate, estimate.high)})"
    return text


def _format_number(estimate: Estimate, value: float | None, sign: str = "") -> str:
    is_share_or_cost = estimate.split.endswith((IMPROVED, WORSENED, TO_TARGET, TRAINING))
    decimals = 1 if estimate.metric in RATES or is_share_or_cost else 2
    return f"{value:{sign}.{decimals}f}"
