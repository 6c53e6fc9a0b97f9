"""The report's tables. Each function returns None where there is nothing to show."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np

from habitat_sdb.common.errors import counted
from habitat_sdb.configs.loading import flatten, is_under, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.unused import unused_in_training, unused_overrides
from habitat_sdb.envs.metrics import Scores, mean_scores, summarise_by_house
from habitat_sdb.reports.intervals import half_width_over_paths, interval
from habitat_sdb.reports.page.agents import AgentResults, Comparison, Federation
from habitat_sdb.reports.page.glossary import with_unit
from habitat_sdb.reports.tables import RATES, cell
from habitat_sdb.runs.changes import machine_keys

_HOUSE_SCORES = ("sr", "spl")
_CENTRAL_KEYS = ("train.iterations", "train.validate_every", "train.log_every", "train.best_by")


class Row(NamedTuple):
    """A table's row. The first cell names it."""

    cells: list[str]
    colour: str | None = None  # its agent's
    quiet: bool = False
    strong: Sequence[int] = ()  # the columns that stand out
    link: str | None = None  # the part of the page's address that shows its episodes


class Table(NamedTuple):
    """A table, which the page can save as CSV or LaTeX."""

    name: str
    title: str
    note: str
    head: list[str]
    rows: list[Row]
    word_columns: Sequence[int] = (0,)  # these are aligned left
    sortable: bool = False


def score_keys(agents: Sequence[AgentResults]) -> list[str]:
    return next((list(scores) for agent in agents for scores in agent.scores.values()), [])


def runs(agents: Sequence[AgentResults]) -> Table:
    rows = [Row([agent.name, agent.about], agent.colour) for agent in agents]
    return Table("runs", "Runs", "", ["Run", "What it is"], rows, (0, 1))


def scores(comparison: Comparison) -> Table | None:
    keys = score_keys(comparison.agents)
    if not keys:
        return None

    def cells(means: Scores) -> list[str]:
        return [cell(key, means[key]) for key in keys]

    # Federated papers report the mean over houses.
    with_houses = any(agent.logged("round") for agent in comparison.agents)
    rows = []
    for agent in comparison.agents:
        means = mean_scores(list(agent.scores.values()))
        rows.append(Row([agent.name, f"{len(agent.scores):,}", *cells(means)], agent.colour))
        by_house = summarise_by_house([trace.episode for trace in agent.traces.values()], agent.scores)
        if with_houses and len(by_house["per_house"]) > 1:
            rows.append(Row([f"{agent.name}, mean of houses", "", *cells(by_house["house_mean"])], quiet=True))
            rows.append(Row([f"{agent.name}, SD of houses", "", *cells(by_house["house_spread"])], quiet=True))
    note = "Means over episodes. An arrow points the better way."
    first, *others = comparison.agents
    apart = [agent.name for agent in others if agent.scores.keys().isdisjoint(first.scores)]
    if any(agent.scores.keys() != first.scores.keys() for agent in others if agent.name not in apart):
        note += " The runs cover different episodes, so compare them by the paired differences."
    if apart:
        note += f" {first.name} has no episode in common with {', '.join(apart)}, so their scores cannot be compared."
    return Table("scores", f"Scores on {comparison.split}", note, ["Run", "Episodes", *map(with_unit, keys)], rows)


def differences(comparison: Comparison) -> Table | None:
    """Returns each later agent's paired difference from the first."""
    first, *others = comparison.agents
    rows = [row for agent in others for row in _difference_rows(agent.name, agent, first)]
    if not rows:
        return None
    note = (
        "Paired over the episodes that both ran, and bold where the 95% interval leaves out zero. A path's "
        "instructions count as one draw. The interval is for these very weights: it leaves out the luck of "
        "training, which a study over several seeds measures. There is no interval where every path gives the same "
        "difference."
    )
    head = [f"Run minus {first.name}", "Episodes", *map(with_unit, score_keys([first]))]
    return Table("differences", f"Difference from {first.name}", note, head, rows)


def _difference_rows(name: str, agent: AgentResults, baseline: AgentResults) -> Iterator[Row]:
    episodes = [agent.traces[instr_id].episode for instr_id in agent.scores if instr_id in baseline.scores]
    if not episodes:
        return
    paths = [f"{episode.scan} {episode.path}" for episode in episodes]
    means = [name, f"{len(episodes):,}"]
    intervals = [f"{name}, 95% interval", ""]
    strong = []
    for key in score_keys([agent]):
        difference_N = np.array([agent.scores[e.instr_id][key] - baseline.scores[e.instr_id][key] for e in episodes])
        mean = float(difference_N.mean())
        ends = interval(mean, half_width_over_paths(difference_N, paths), 1 if key in RATES else math.inf)
        if ends and not ends[0] <= 0 <= ends[1]:
            strong.append(len(means))
        means.append(_signed(key, mean))
        intervals.append(f"[{cell(key, ends[0])}, {cell(key, ends[1])}]" if ends else "")
    yield Row(means, agent.colour, strong=strong)
    if any(intervals[1:]):
        yield Row(intervals, quiet=True)


def _signed(key: str, difference: float) -> str:
    size = cell(key, abs(difference))
    if not float(size):
        return size
    return f"+{size}" if difference > 0 else f"-{size}"


def settings(agents: Sequence[AgentResults]) -> Table | None:
    """Returns the settings that have an effect in two runs or more, and differ among them."""
    columns = [(agent.name, _effective_settings(agent.config)) for agent in agents if agent.config]
    if len(columns) < 2:
        return None
    rows = []
    for key in dict.fromkeys(key for _, own in columns for key in own):
        if len({repr(own[key]) for _, own in columns if key in own}) > 1:
            rows.append(Row([key, *(_setting(own[key]) if key in own else "" for _, own in columns)]))
    note = "A blank means that the setting has no effect in that run." if rows else "The runs have the same settings."
    head = ["Setting", *(name for name, _ in columns)]
    return Table("settings", "Settings that differ", note, head, rows, range(len(head)))


def _effective_settings(config: Config) -> dict[str, Any]:
    # `protocol` stands for the switches under `paper`.
    ignored = [
        *machine_keys(config),
        *unused_in_training(config),
        *unused_overrides(config),
        "inputs",
        "paper",
        "vision.checksum",
    ]
    ignored += _CENTRAL_KEYS if config.is_federated else ["federated"]
    return {key: value for key, value in flatten(to_settings(config)).items() if not is_under(key, ignored)}


def _setting(value: Any) -> str:
    """Returns a setting as an override would give it. A path keeps only its end, since a report gets shared."""
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    if isinstance(value, str):
        return str(Path("...", *Path(value).parts[-2:])) if Path(value).is_absolute() else value
    return "null" if value is None else str(value).lower()


def houses(federation: Federation, number: int) -> Table:
    """Returns a row for each of a federation's houses. `number` is that of its episodes in the viewer."""
    agents = federation.in_houses.agents if federation.in_houses else []
    by_house = [_scores_by_house(agent) for agent in agents]
    head = ["House", "Visits", "Training episodes"]
    if agents:
        head.append("Validation episodes")
        kinds = ["Own", "Global", "Gain in"] if len(agents) > 1 else ["Global"]
        head += [f"{kind} {with_unit(key)}" for key in _HOUSE_SCORES for kind in kinds]
    fuses = any("fused" in visit for visits in federation.visits.values() for visit in visits)
    training = Counter(episode.scan for episode in federation.training)
    rows = []
    for scan, visits in federation.visits.items():
        examples = visits[-1].get("examples") if visits else training[scan] if training else None
        cells = [scan, str(len(visits)), "" if examples is None else f"{examples:,}"]
        scored = [own[scan] for own in by_house if scan in own]
        if scored:
            cells += [f"{scored[0]['episodes']:,}", *_house_scores(scored, scan in federation.personal_houses)]
        cells += [""] * (len(head) - len(cells))
        if fuses:
            cells.append(", ".join(visits[-1].get("fused", [])).replace("_", " ") if visits else "")
        rows.append(Row(cells, link=urlencode({"set": number, "house": scan}) if scored else None))
    note = "A visit is a round that the house took part in."
    if federation.in_houses:
        note += f" Scores are on {federation.in_houses.split}; a house's name shows its episodes."
    if len(agents) > 1:
        note += " A house with no model of its own is served by the global one."
    if fuses:
        head.append("Personalised layers")
        note += " The layers are those fused at its last visit; a first visit fuses none."
    title = f"The houses of {federation.run.name}"
    return Table(f"houses-{number}", title, note, head, rows, (0, len(head) - 1) if fuses else (0,), sortable=True)


def personal_gain(federation: Federation, number: int) -> Table | None:
    """Returns the own models' and the global model's scores in the clients' houses, and their difference.

    If some houses have no model of their own, those that have one get rows to themselves.
    """
    if not federation.in_houses or len(federation.in_houses.agents) < 2:
        return None
    split, (served, shared), episodes = federation.in_houses
    scored = {episode.scan for episode in episodes}
    personal = scored.intersection(federation.personal_houses)
    groups = [(served.name, scored, "")]
    if personal and personal != scored:
        groups = [
            ("own models", personal, f" ({counted(len(personal), 'house')} with an own model)"),
            (served.name, scored, f" (all {len(scored)} houses)"),
        ]
    rows = []
    for name, scans, where in groups:
        pair = [_within(served, scans, name + where), _within(shared, scans, shared.name + where)]
        table = scores(Comparison(split, pair, episodes))
        if not table:
            return None
        gain = _difference_rows(f"gain over the global model{where}", *pair)
        rows += [*table.rows, *(row._replace(colour=None) for row in gain)]
    total = len(federation.visits)
    note = f"Houses with a model of their own: {len(federation.personal_houses)} of {total}."
    if len(federation.personal_houses) < total:
        note += " The global model serves the others, so they gain nothing."
    if len(scored) < total:
        note += (
            f" The episodes that were run lie in {counted(len(scored), 'house')}, {len(personal)} with an own model."
        )
    note += f" Scores are on {split}. The gain is paired, and bold where its interval leaves out zero."
    title = f"Own models against the global one, in the houses of {federation.run.name}"
    head = ["Model", "Episodes", *map(with_unit, score_keys([served]))]
    return Table(f"personal-{number}", title, note, head, rows)


def _within(agent: AgentResults, scans: set[str], name: str) -> AgentResults:
    """Returns the agent under another name, with only its episodes in some houses."""
    traces = {instr_id: trace for instr_id, trace in agent.traces.items() if trace.episode.scan in scans}
    own = {instr_id: row for instr_id, row in agent.scores.items() if instr_id in traces}
    return replace(agent, name=name, traces=traces, scores=own)


def _scores_by_house(agent: AgentResults) -> dict[str, dict[str, Any]]:
    summary = summarise_by_house([trace.episode for trace in agent.traces.values()], agent.scores)
    return {row["house"]: row for row in summary["per_house"]}


def _house_scores(scored: Sequence[Scores], is_personal: bool) -> Iterator[str]:
    for key in _HOUSE_SCORES:
        own = scored[0][key]
        shared = scored[-1][key]
        if len(scored) == 1:
            yield cell(key, shared)
        elif is_personal:
            yield from (cell(key, own), cell(key, shared), _signed(key, own - shared))
        else:
            yield from ("", cell(key, shared), "")


def episode_rows(agents: Sequence[AgentResults]) -> Iterator[list[Any]]:
    """Yields the rows of episodes.csv, the heading first."""
    yield ["agent", "instr_id", "house", "instruction", *score_keys(agents)]
    for agent in agents:
        for instr_id, trace in agent.traces.items():
            own = agent.scores.get(instr_id, {})
            yield [agent.name, instr_id, trace.episode.scan, trace.episode.instruction, *own.values()]
