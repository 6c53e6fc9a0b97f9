"""Putting the page together, and saving its figures."""

import base64
import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import msgspec
from matplotlib.figure import Figure
from tqdm import tqdm

from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.files import atomic_path, write_bytes
from habitat_sdb.common.outputs import check_output
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.drawing import typography
from habitat_sdb.reports.escaping import csv_bytes
from habitat_sdb.reports.page import charts, episode_figures, house_figures, summaries
from habitat_sdb.reports.page.agents import Comparison, Federation
from habitat_sdb.reports.page.glossary import SCORES, with_unit
from habitat_sdb.reports.page.hypotheses import hypotheses_table
from habitat_sdb.reports.page.pictures import HousePictures, Photographer
from habitat_sdb.reports.page.plotting import PAGE_WIDTH, PHONE_WIDTH, STYLE, Chart
from habitat_sdb.reports.page.viewer_data import featured_episode, viewer_data

_FOLDER = Path(__file__).parent
# In the order in which they are joined. The last one starts the page.
_SCRIPTS = ("elements", "episodes", "saving", "sections", "address", "list", "walks", "map", "route_file", "viewer")
_FIGURES = ("learning", "spcr", "routes", "steps", "clients", "layers", "houses")
_TABLE = "episodes.csv"
_MARK = b"default-src 'none'; img-src data:; font-src data:; style-src 'unsafe-inline'; script-src 'sha256-"
_PIXELS_PER_INCH = 112


def check_outputs(page: Path, figures: Path | None) -> None:
    """Refuses to replace any files but an earlier report's. Figures are known by the table beside them."""
    check_output("--out", page, lambda earlier: _MARK in earlier.read_bytes()[:1000])
    if figures:
        for file in (figures / _TABLE, *_figure_files(figures)):
            check_output(
                "--figures", file, lambda _: (figures / _TABLE).read_text("utf-8-sig").startswith("agent,instr_id,")
            )


class Report:
    """The page for some agents on one split. Building it renders the pictures."""

    def __init__(
        self,
        comparison: Comparison,
        federations: Sequence[Federation],
        config: Config,
        data: DataFolder,
        pictures: str | None = None,
        featured: str | None = None,
    ) -> None:
        self._comparison = comparison
        self._federations = federations
        self._config = config
        self._data = data
        self._featured = _episode_named(featured, comparison) if featured else featured_episode(comparison)
        self._sets = {0: (comparison.split, comparison)}
        for number, federation in enumerate(federations, 1):
            if federation.in_houses:
                self._sets[number] = f"the houses of {federation.run.name}", federation.in_houses
        stood = defaultdict(set)
        for _, own in self._sets.values():
            for trace in (trace for agent in own.agents for trace in agent.traces.values()):
                stood[trace.episode.scan].update(trace.trajectory)
        self._houses = {scan: data.house(scan) for scan in sorted(stood)}
        self._photographer = Photographer(config, data, pictures)
        self._pictures: dict[str, HousePictures] = {}
        # The featured episode's house comes last, and stays in memory for its figures.
        for scan in tqdm(sorted(stood, key=self._featured.scan.__eq__), "Pictures", unit="house", disable=None):
            self._pictures[scan] = self._photographer.draw(self._houses[scan], stood[scan], scan == self._featured.scan)

    def write(self, path: Path, figures_folder: Path | None = None) -> None:
        """Writes the page and, into any `figures_folder`, each figure and the table of episodes."""
        if figures_folder:
            # An earlier report's figures would be taken for this one's.
            for file in _figure_files(figures_folder):
                file.unlink(missing_ok=True)
            write_bytes(figures_folder / _TABLE, csv_bytes(summaries.episode_rows(self._comparison.agents)))
        with matplotlib.rc_context({**STYLE, "font.family": typography.families()}):
            figures = [_drawn(chart, figures_folder) for chart in self._charts() if chart]
        write_bytes(path, self._page(figures).encode())

    def _charts(self) -> Iterator[Chart | None]:
        agents = self._comparison.agents
        yield charts.learning_curves(agents, self._comparison.split)
        yield charts.plan_changes(agents, self._config.eval.boilerplate)
        house = self._houses[self._featured.scan]
        label = self._photographer.labels.get(house.scan, "")
        source = self._photographer.source_for(house) if label else None
        yield episode_figures.routes(agents, self._featured, house, source, label)
        yield episode_figures.steps(agents, self._featured, house, source, label, self._photographer.device)
        if not self._federations:
            return
        yield charts.client_bands(agents)
        yield house_figures.personalised_layers(self._federations)
        training = {episode.instr_id: episode for federation in self._federations for episode in federation.training}
        if training:
            yield house_figures.heterogeneity(self._config.benchmark.train_split, list(training.values()), self._data)

    def _page(self, figures: list[dict[str, Any]]) -> str:
        comparison = self._comparison
        agents = comparison.agents
        data = _embedded(viewer_data(self._sets, self._featured, self._houses, self._photographer.labels))
        script = "\n".join((_FOLDER / "scripts" / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
        federation_tables = []
        for number, federation in enumerate(self._federations, 1):
            federation_tables += [summaries.personal_gain(federation, number), summaries.houses(federation, number)]
        templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True)
        return templates.get_template("page.html").render(
            agents=agents,
            about=self._about(),
            runs=summaries.runs(agents),
            scores=summaries.scores(comparison),
            glossary={with_unit(key): SCORES[key] for key in summaries.score_keys(agents)},
            differences=summaries.differences(comparison),
            settings=summaries.settings(agents),
            sdb=hypotheses_table(agents, self._houses),
            federation_tables=federation_tables,
            figures=figures,
            fonts=[
                _base64(font.read_bytes()) for font, letters in typography.FONTS.items() if re.search(letters, data)
            ],
            data=data,
            pictures={scan: _embedded(own._asdict()) for scan, own in self._pictures.items()},
            script=script,
            script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        )

    def _about(self) -> str:
        """Returns the sentences under the heading, which say what was scored and where the pictures come from."""
        episodes = self._comparison.episodes
        amount = f"{counted(len(episodes), 'episode')} in {counted(len({e.scan for e in episodes}), 'house')}"
        split = Path(self._comparison.split).name
        labels = "; ".join(dict.fromkeys(self._photographer.labels.values()))
        pictures = f"Pictures on this page: {labels}." if labels else "The houses' pictures were not found."
        return (
            f"{amount}, from {self._config.benchmark.name} {split}, with protocol={self._config.protocol}. {pictures}"
        )


def _episode_named(instr_id: str, comparison: Comparison) -> Episode:
    for episode in comparison.episodes:
        if episode.instr_id == instr_id:
            return episode
    raise UserError(f"No agent has episode {instr_id} of {comparison.split}. Check --episode and --split.")


def _figure_files(folder: Path, names: Sequence[str] = _FIGURES) -> list[Path]:
    return [folder / f"{name}.{kind}" for name in names for kind in ("pdf", "png")]


def _drawn(chart: Chart, folder: Path | None) -> dict[str, Any]:
    """Draws a chart for the template, and saves it in any folder."""
    figure = chart.draw(PAGE_WIDTH)
    drawn = {"chart": chart, "svg": _svg(figure), "width": round(_PIXELS_PER_INCH * figure.get_figwidth())}
    if chart.reflows:
        drawn["phone_svg"] = _svg(chart.draw(PHONE_WIDTH))
    for file in _figure_files(folder, [chart.name]) if folder else []:
        with atomic_path(file) as scratch:
            figure.savefig(scratch)
    return drawn


def _svg(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg")
    return _base64(file.getvalue())


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _embedded(value: Any) -> str:
    """Returns JSON with no "<" left in it, so that no text can end its element."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")
