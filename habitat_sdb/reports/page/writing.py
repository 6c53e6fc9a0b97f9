"""Putting the page together."""

import base64
import hashlib
import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import msgspec
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path, write_bytes
from habitat_sdb.common.outputs import check_output
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.drawing import typography
from habitat_sdb.envs.metrics import mean_scores, summarise_by_house
from habitat_sdb.reports import tables
from habitat_sdb.reports.escaping import csv_bytes
from habitat_sdb.reports.page import charts, episode_figures
from habitat_sdb.reports.page.agents import Agent
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.sources.factory import for_filming, open_source

_FOLDER = Path(__file__).parent
_STRIP = (640, 160)
_STRIPS_AT_ONCE = 16
_FIGURES = ("learning", "spcr", "routes", "steps", "clients", "layers", "houses")
_TABLE = "episodes.csv"
_MARK = b"default-src 'none'; img-src data:; font-src data:; style-src 'unsafe-inline'; script-src 'sha256-"
# A dollar sign in an instruction is not mathematics.
_STYLE = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "axes.titlesize": 10, "pdf.fonttype": 42}


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def check_outputs(page: Path, figures: Path | None) -> None:
    """Refuses to replace any files but an earlier report's. Figures are known by the table beside them."""
    check_output("--out", page, lambda earlier: _MARK in earlier.read_bytes()[:1000])
    if figures:
        for file in (figures / _TABLE, *_figure_files(figures)):
            check_output(
                "--figures", file, lambda _: (figures / _TABLE).read_text("utf-8-sig").startswith("agent,instr_id,")
            )


def _figure_files(folder: Path, names: Sequence[str] = _FIGURES) -> list[Path]:
    return [folder / f"{name}.{kind}" for name in names for kind in ("pdf", "png")]


class Report:
    """The page for some agents on one split. Building it renders the panoramas."""

    def __init__(
        self,
        agents: Sequence[Agent],
        episodes: Sequence[Episode],
        split: str,
        config: Config,
        data: DataFolder,
        pictures: str | None = None,
        featured: str | None = None,
    ) -> None:
        self._agents = agents
        self._split = split
        self._config = config
        self._data = data
        self._episodes = [episode for episode in episodes if any(episode.instr_id in agent.traces for agent in agents)]
        self._houses = {scan: data.house(scan) for scan in sorted({episode.scan for episode in self._episodes})}
        self._vision = for_filming(config.vision, data, self._episodes[0].scan, pictures)
        if featured and all(episode.instr_id != featured for episode in self._episodes):
            raise UserError(f"No agent has episode {featured} of {split}. Check --episode and --split.")
        self._featured = max(
            self._episodes, key=lambda episode: (episode.instr_id == featured, *self._interest(episode))
        )
        self._strips: dict[str, dict[int, bytes]] = defaultdict(dict)
        try:
            self._draw_strips()
        except UserError as error:
            if pictures:
                raise
            print(f"Some panoramas are left out: {error}", file=sys.stderr)

    def write(self, path: Path, figures_folder: Path | None = None) -> None:
        """Writes the page and, into any `figures_folder`, each figure and the table of episodes."""
        drawn = []
        if figures_folder:
            # An earlier report's figures would be taken for this one's.
            for file in _figure_files(figures_folder):
                file.unlink(missing_ok=True)
            write_bytes(figures_folder / _TABLE, csv_bytes(self._episode_rows()))
        with matplotlib.rc_context({**_STYLE, "font.family": typography.families()}):
            for name, title, figure in self._figures():
                if figure is None:
                    continue
                picture = io.BytesIO()
                figure.savefig(picture, format="svg", bbox_inches="tight")
                drawn.append({"name": name, "title": title, "svg": _encoded(picture.getvalue())})
                if not figures_folder:
                    continue
                for file in _figure_files(figures_folder, [name]):
                    with atomic_path(file) as scratch:
                        figure.savefig(scratch, dpi=200, bbox_inches="tight")

        # No "<" is left in the data, so no text can end its element.
        data = msgspec.json.encode(self._viewer_data()).decode().replace("<", "\\u003c")
        script = (_FOLDER / "viewer.js").read_text("utf-8")
        config = self._config
        pictures = tables.picture_label(self._config.vision)
        page = jinja2.Template((_FOLDER / "page.html").read_text("utf-8"), autoescape=True).render(
            agents=list(zip(self._agents, charts.COLOURS, strict=False)),
            about=f"{config.benchmark.name} {self._split}; {pictures}; protocol={config.protocol}",
            scores=self._score_table(),
            figures=drawn,
            fonts=[
                _encoded(font.read_bytes()) for font, letters in typography.FONTS.items() if re.search(letters, data)
            ],
            data=data,
            script=script,
            script_hash=_encoded(hashlib.sha256(script.encode()).digest()),
        )
        write_bytes(path, page.encode())

    def _interest(self, episode: Episode) -> tuple[int, int, int]:
        """Ranks an episode for the figures: all agents ran it, they disagree on it, and it is of middling length."""
        traces = [agent.traces[episode.instr_id] for agent in self._agents if episode.instr_id in agent.traces]
        verdicts = {agent.scores[episode.instr_id]["sr"] for agent in self._agents if episode.instr_id in agent.scores}
        return len(traces), len(verdicts), -sum(abs(len(trace.decisions) - 6) for trace in traces)

    def _draw_strips(self) -> None:
        stood = defaultdict(set)
        for trace in (trace for agent in self._agents for trace in agent.traces.values()):
            stood[trace.episode.scan].update(trace.trajectory)
        device = resolve_device(self._config.device)
        source = open_source(self._vision, self._data, device, finest=True)
        rays = Rays.of_strip(*_STRIP, device)
        for scan, house in tqdm(self._houses.items(), "Panoramas", unit="house", disable=None):
            viewpoints = sorted(stood[scan])
            for start in range(0, len(viewpoints), _STRIPS_AT_ONCE):
                batch = viewpoints[start : start + _STRIPS_AT_ONCE]
                strips = source.look([CameraPose(house, viewpoint) for viewpoint in batch], rays).cpu().numpy()
                for viewpoint, pixels in zip(batch, strips, strict=True):
                    picture = io.BytesIO()
                    Image.fromarray(pixels).save(picture, "jpeg", quality=70)
                    self._strips[scan][viewpoint] = picture.getvalue()
            source.release(house)

    def _figures(self) -> Iterator[tuple[str, str, Figure | None]]:
        agents = self._agents
        episode = self._featured
        house = self._houses[self._featured.scan]
        yield "learning", "Learning", charts.learning_curves(agents, self._split)
        yield (
            "spcr",
            "How much the plan changes, step by step",
            charts.plan_changes(agents, self._config.eval.boilerplate),
        )
        title = f"Episode {episode.instr_id} from above, with the described path in green"
        yield "routes", title, episode_figures.routes(agents, episode, house)
        strips = {viewpoint: Image.open(io.BytesIO(jpeg)) for viewpoint, jpeg in self._strips[house.scan].items()}
        yield (
            "steps",
            f"Episode {episode.instr_id}, step by step",
            episode_figures.views_and_thoughts(agents, episode, house, strips),
        )
        yield "clients", "Mean and standard deviation over clients", charts.client_bands(agents)
        yield "layers", "Which layers each client personalised", charts.personalised_layers(agents)
        split = self._split
        episodes = self._episodes
        with suppress(UserError):
            episodes = load_split(self._data, self._config.benchmark, self._config.benchmark.train_split)
            split = self._config.benchmark.train_split
        yield "houses", f"How the houses of {split} differ", charts.heterogeneity(episodes, self._data)

    def _score_table(self) -> list[list[str]]:
        rows = []
        for agent in (agent for agent in self._agents if agent.scores):
            episodes = [trace.episode for trace in agent.traces.values()]
            means = mean_scores(list(agent.scores.values()))
            for name, scores in tables.split_rows(
                agent.name, means, summarise_by_house(episodes, agent.scores)
            ).items():
                count = f"{len(episodes):,}" if scores is means else ""
                rows.append([name, count, *(tables.cell(key, value) for key, value in scores.items())])
        return [["", "Episodes", *map(tables.heading, means)], *rows] if rows else []

    def _episode_rows(self) -> Iterator[list[Any]]:
        keys = next((list(scores) for agent in self._agents for scores in agent.scores.values()), [])
        yield ["agent", "instr_id", "house", "instruction", *keys]
        for agent in self._agents:
            for instr_id, trace in agent.traces.items():
                yield [
                    agent.name,
                    instr_id,
                    trace.episode.scan,
                    trace.episode.instruction,
                    *agent.scores.get(instr_id, {}).values(),
                ]

    def _viewer_data(self) -> dict[str, Any]:
        def walk(agent: Agent, episode: Episode) -> dict[str, Any] | None:
            trace = agent.traces.get(episode.instr_id)
            if not trace:
                return None
            scores = agent.scores.get(episode.instr_id, {})
            return {
                "steps": trace.decisions,
                **{key: round(scores[key], 3) for key in ("sr", "ne", "spl", "rgs") if key in scores},
            }

        houses = {
            scan: {
                "names": house.viewpoints,
                "positions": house.position_N3.round(2).tolist(),
                "floors": episode_figures.storeys(house).tolist(),
                "neighbours": [np.flatnonzero(row).tolist() for row in house.joined_NN],
                "strips": self._strips[scan],
            }
            for scan, house in self._houses.items()
        }
        episodes = [
            {"id": e.instr_id, "house": e.scan, "text": e.instruction, "heading": e.heading, "path": e.path}
            | {"walks": [walk(agent, e) for agent in self._agents]}
            for e in self._episodes
        ]
        agents = [
            {"name": agent.name, "colour": colour} for agent, colour in zip(self._agents, charts.COLOURS, strict=False)
        ]
        cues = ["alignment", "confidence", "stability"]
        return {
            "agents": agents,
            "houses": houses,
            "episodes": episodes,
            "featured": self._featured.instr_id,
            "cues": cues,
        }
