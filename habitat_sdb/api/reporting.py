"""`habitat_sdb.report`."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from habitat_sdb.agents.folder import predictions_in
from habitat_sdb.api.evaluation import describe
from habitat_sdb.api.settings import DataFolders, changes_to_run
from habitat_sdb.api.sources import (
    caveats_of,
    check_alike,
    check_fits,
    is_changed,
    is_predictions,
    run_of,
    shared_config,
    split_of_files,
)
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.files import PathLike, read_records
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import Overrides, from_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, PredictedObject, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Prediction
from habitat_sdb.drawing.trace import EpisodeTrace
from habitat_sdb.reports.page.agents import COLOURS, AgentResults, Comparison, Federation, score_traces
from habitat_sdb.reports.page.writing import Report, check_outputs
from habitat_sdb.reports.stored_traces import notes_of, read_traces
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.runs.origin import titled
from habitat_sdb.trainers.evaluation import evaluate, open_env
from habitat_sdb.trainers.results import EvaluationJob

_CLIENTS_SPLIT = "val_seen"
_GLOBAL_COLOUR = "#18181b"


def report(
    sources: PathLike | Sequence[PathLike],
    overrides: Overrides = (),
    *,
    split: str | None = None,
    episode: str | None = None,
    pictures: str | None = None,
    out: PathLike = "report.html",
    figures: PathLike | None = None,
    data: DataFolders = None,
) -> Path:
    """Writes one HTML page on up to eight runs, agents' folders or predictions files, and returns its path.

    A run is evaluated first if it must be. `episode` is the one that the figures draw, and `figures` is a folder to
    save them in.
    """
    paths = [Path(source).expanduser() for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    page = Path(out).expanduser()
    figures_folder = Path(figures).expanduser() if figures else None
    if not 0 < len(paths) <= len(COLOURS):
        raise UserError(f"Give 1 to {len(COLOURS)} runs or predictions files.")
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not '{page.suffix}'.")
    if pictures not in (None, "mesh", "skybox"):
        raise UserError(f"A report's pictures must be mesh or skybox, not {pictures!r}.")
    check_outputs(page, figures_folder)

    names = _names(paths)
    paths = [predictions_in(path, split) for path in paths]
    config = shared_config(paths, overrides, data)
    changes = changes_to_run(overrides, data)
    reader = _Reader(config, open_data(config.data, config.benchmark.name), changes)
    held = {file: [p.episode_id for p in read_records(file, Prediction)] for file in filter(is_predictions, paths)}
    split, episodes = split_of_files(held, config, reader.data, split)
    # A run samples the whole split, and files beside it must follow. Files alone are sampled from what they hold.
    ids = {instr_id for own in held.values() for instr_id in own}
    offered = [e for e in episodes if e.instr_id in ids] if all(map(is_predictions, paths)) else episodes
    sample = spread_sample(offered, config.eval.episodes if "episodes" in changes.get("eval", {}) else None)
    run_names = _run_names(paths)
    agents = []
    federations = []
    for path, name, colour in zip(paths, names, COLOURS, strict=False):
        if is_predictions(path):
            agent = reader.of_file(path, name, colour, episodes, sample)
        else:
            agent = reader.of_run(RunFolder.to_evaluate(path), name, colour, split, episodes)
        agents.append(replace(agent, run_name=run_names.get(path, "")))
        if agent.logged("round"):
            federations.append(reader.federation(path, agents[-1]))
    comparison = Comparison.of(split, agents, episodes)
    Report(comparison, federations, config, reader.data, pictures, episode).write(page, figures_folder)
    return page


def _names(paths: Sequence[Path]) -> list[str]:
    """Returns for each path the shortest ending that tells it from the others."""
    parts = [path.resolve().parts for path in paths]
    names = []
    seen = Counter[tuple[str, ...]]()
    for own in parts:
        others = [other for other in parts if other != own]
        length = next(n for n in range(1, len(own) + 1) if all(other[-n:] != own[-n:] for other in others))
        seen[own] += 1
        names.append(titled(str(Path(*own[-length:])), [str(seen[own])] if seen[own] > 1 else []))
    return names


def _run_names(sources: Sequence[Path]) -> dict[Path, str]:
    """Returns the name of the run behind each source that has one. Sources from one run get the same name."""
    runs = {source: run.path.resolve() for source in sources if (run := run_of(source))}
    distinct = list(dict.fromkeys(runs.values()))
    names = dict(zip(distinct, _names(distinct), strict=True))
    return {source: names[run] for source, run in runs.items()}


class _Reader:
    """Reads sources into agents, all scored by the rules of one config."""

    def __init__(self, config: Config, data: DataFolder, changes: Mapping[str, Any]) -> None:
        self._config = config
        self._changes = changes
        self.data = data

    def of_run(self, run: RunFolder, name: str, colour: str, split: str, episodes: Sequence[Episode]) -> AgentResults:
        """Evaluates the run, unless it has predictions that these very weights, settings and data made."""
        job = EvaluationJob(run, split, changes=self._changes)
        check_alike(run.path, job.config, self._config)
        if not job.done:
            job.run()
        # The page's pictures are the first run's.
        other_pictures = {picture_label(job.config.vision)} - {picture_label(self._config.vision)}
        agent = self._agent(job.output.path, titled(name, [*job.origin.caveats, *other_pictures]), colour, episodes)
        about = f"{_about_run(job.config, job.checkpoint.progress.kind)} {describe(job.checkpoint).rstrip('.')}."
        agent = replace(agent, about=about, config=job.config, log=read_log(run.path))
        return replace(agent, step=job.origin.step, is_changed=bool(job.origin.changes))

    def of_file(
        self, file: Path, name: str, colour: str, episodes: Sequence[Episode], sample: Sequence[Episode]
    ) -> AgentResults:
        """Reads a file of predictions for `episodes`, and keeps those in `sample`."""
        agent = self._agent(file, titled(name, caveats_of(file)), colour, episodes)
        traces = {e.instr_id: agent.traces[e.instr_id] for e in sample if e.instr_id in agent.traces}
        if not traces:
            raise UserError(f"{file} holds none of the episodes that eval.episodes chooses. Raise it, or leave it out.")
        agent = replace(agent, traces=traces, scores={key: row for key, row in agent.scores.items() if key in traces})
        notes = notes_of(file)
        run = run_of(file)
        if "agent" in notes:
            failures = counted(len(notes["failures"]), "episode")
            about = f"The agent {notes['agent']}, run by `eval --agent`. It raised an error in {failures}."
            return replace(agent, about=about)
        if not (run and notes):
            return replace(agent, about="A predictions file, with no record of what made it.")
        config = from_settings(notes["config"])
        about = f"Predictions of {run.name}: {_about_run(config, run.checkpoint().progress.kind)}"
        return replace(agent, about=about, config=config, log=read_log(run.path), is_changed=is_changed(file))

    def federation(self, source: Path, agent: AgentResults) -> Federation:
        """Returns a federated run with its models' episodes in its clients' houses, where those are to be had."""
        run = run_of(source)
        assert run
        progress = run.checkpoint().progress
        in_houses = None
        # A deployed federation's server has neither the houses' own models nor their episodes.
        if progress.kind == "federated" and not is_predictions(source):
            try:
                in_houses = self._in_houses(run, agent, progress.personal)
            except UserError as error:
                print(f"The houses of {agent.name} have no scores: {error}", file=sys.stderr)
        return Federation(agent, progress.personal, in_houses, self._training(agent, progress.kind == "federated"))

    def _training(self, agent: AgentResults, is_simulated: bool) -> list[Episode]:
        """Returns the clients' training episodes, or none where they are not to be had."""
        config = agent.config or self._config
        clients = set(config.federated.clients)
        if not is_simulated:
            clients |= {client.get("house") for row in agent.logged("round") for client in row["clients"]}
        with suppress(UserError):
            episodes = load_split(self.data, config.benchmark, config.benchmark.train_split)
            # A simulation that names no clients takes every house.
            return episodes if is_simulated and not clients else [e for e in episodes if e.scan in clients]
        return []

    def _in_houses(self, run: RunFolder, agent: AgentResults, personal: Sequence[str]) -> Comparison | None:
        config = agent.config
        if not config or _CLIENTS_SPLIT not in config.benchmark.validation_splits:
            return None
        episodes = load_split(self.data, config.benchmark, _CLIENTS_SPLIT)
        served = self.of_run(run, agent.name, agent.colour, _CLIENTS_SPLIT, episodes)
        clients = config.federated.clients
        traces = [trace for trace in served.traces.values() if not clients or trace.episode.scan in clients]
        if not traces:
            return None
        agents = [self._scored("global model", agent.colour, traces)]
        if personal:
            scans = {trace.episode.scan for trace in traces}
            name = "own models" if scans <= set(personal) else "own or global model"
            names = {scan: "own model" if scan in personal else "global model (no own model here)" for scan in scans}
            traces = self._global_traces(run, [trace.episode for trace in traces])
            agents = [
                replace(agents[0], name=name, names_by_house=names),
                self._scored("global model", _GLOBAL_COLOUR, traces),
            ]
        return Comparison.of(_CLIENTS_SPLIT, [replace(own, config=config) for own in agents], episodes)

    def _global_traces(self, run: RunFolder, episodes: Sequence[Episode]) -> list[EpisodeTrace]:
        checkpoint, config = run.open(changes=self._changes)
        model = checkpoint.model(config, resolve_device(config.device))._replace(personal=None)
        result = evaluate(model, open_env(config, self.data, episodes, config.runner), episodes)
        named = result.predictions.predicted_objects
        return [
            EpisodeTrace("", e, result.traces[e.instr_id], named.get(e.instr_id, PredictedObject())) for e in episodes
        ]

    def _agent(self, file: Path, name: str, colour: str, episodes: Sequence[Episode]) -> AgentResults:
        check_fits(file, episodes, self.data, self._config.benchmark.shuffle_instructions)
        return self._scored(name, colour, list(read_traces(name, file, episodes, self.data).values()))

    def _scored(self, name: str, colour: str, traces: Sequence[EpisodeTrace]) -> AgentResults:
        scores = score_traces(traces, self.data, self._config.metric_options)
        return AgentResults(name, colour, {trace.episode.instr_id: trace for trace in traces}, scores)


def _about_run(config: Config, kind: str) -> str:
    """Returns a sentence on a run's policy, its training and its pictures. `kind` is that of its checkpoint."""
    slots = config.sdb.hypotheses
    form = "our late form of SDB" if config.sdb.form == "late" else "SDB"
    policy = f"{config.policy.name} with {form} (K = {slots})" if slots else f"{config.policy.name} without SDB"
    if kind == "released":
        training = "as its authors released it"
    elif config.is_federated:
        training = f"federated by {config.federated.method} for {counted(config.federated.rounds, 'round')}"
    else:
        training = f"trained for {counted(config.train.iterations, 'iteration')}"
    start = f" from {Path(config.train.init).name}" if config.train.init else ""
    return f"{policy}, {training}{start}, in {picture_label(config.vision)}."
