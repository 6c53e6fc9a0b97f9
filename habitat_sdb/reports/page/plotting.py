"""What the report's figures share: their style, their grid of panels and their legend."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from habitat_sdb.reports.page.agents import AgentResults

STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.xmargin": 0.07,
    "axes.ymargin": 0.08,
    "figure.constrained_layout.h_pad": 0.07,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "savefig.dpi": 250,
    # A dollar sign in an instruction is not mathematics.
    "text.parse_math": False,
}
# At these widths in inches, a figure's text is still legible across a paper's page and on a phone.
PAGE_WIDTH = 9.6
PHONE_WIDTH = 3.8
_LEGEND_ROW_HEIGHT = 0.22
_LETTER_WIDTH = 0.075


class Chart(NamedTuple):
    """A figure and its caption. `draw` takes the most inches that the figure may be wide."""

    name: str
    title: str
    caption: str
    draw: Callable[[float], Figure]
    reflows: bool = True  # whether it is drawn again for a phone, rather than scrolled there


class Key(NamedTuple):
    """An entry in a legend."""

    label: str
    mark: Any
    ending: str = ""  # follows the label, and stays whole where that is shortened


def agent_keys(agents: Sequence[AgentResults]) -> list[Key]:
    return [Key(agent.name, Line2D([], [], color=agent.colour, linewidth=2.5)) for agent in agents]


def grid(
    count: int, columns: int, panel_size: tuple[float, float], width: float, keys: Sequence[Key] = ()
) -> tuple[Figure, list]:
    """Returns a figure and its `count` panels, in `columns` if `width` is a page's and else in one."""
    columns = min(count, columns) if width > PHONE_WIDTH else 1
    rows = math.ceil(count / columns)
    width = min(width, columns * panel_size[0]) if width > PHONE_WIDTH else width
    figure = Figure((width, rows * panel_size[1]), layout="constrained")
    if keys:
        add_legend(figure, keys)
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def add_legend(figure: Figure, keys: Sequence[Key]) -> None:
    """Adds a legend under the panels, and makes the figure taller by as much."""
    width, height = figure.get_size_inches()
    most_letters = int((width - 0.6) / _LETTER_WIDTH)
    labels = [shortened(key.label, most_letters - len(key.ending)) + key.ending for key in keys]
    widths = sorted((0.65 + _LETTER_WIDTH * len(label) for label in labels), reverse=True)
    columns = max(count for count in range(1, len(keys) + 1) if count == 1 or sum(widths[:count]) <= width)
    # Labels are given outright, as Matplotlib hides any that begins with _.
    figure.legend([key.mark for key in keys], labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(height + _LEGEND_ROW_HEIGHT * math.ceil(len(keys) / columns))


def shortened(text: str, letters: int) -> str:
    """Returns the text, without its middle if it is too long. Runs' names tend to differ at their ends."""
    return text if len(text) <= letters else f"{text[: letters // 2]}…{text[1 - letters // 2 :]}"
