"""Evaluating a user's agent on a split: several episodes at a time, and none of them twice."""

import math
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import habitat
from tqdm import tqdm

from habitat_sdb.agents.episodes import FEATURES, PICTURES, EpisodeRunner, InputDigests
from habitat_sdb.agents.folder import AgentFolder, EpisodeRecord, Journal
from habitat_sdb.agents.identity import identify
from habitat_sdb.agents.loading import AgentSource, build_agent, import_named, is_agent
from habitat_sdb.agents.settings import STEP_LIMIT_KEY, added_sensors, deciding_settings, for_agent
from habitat_sdb.agents.threads import Jobs
from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError, counted, name_a_few
from habitat_sdb.common.files import PathLike, write_json
from habitat_sdb.common.outputs import Provenance, ResultFiles, tag_of
from habitat_sdb.configs.datasets import names_a_file
from habitat_sdb.configs.loading import to_settings
from habitat_sdb.configs.paths import absolute_split
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, PredictedObject, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Predictions, write_predictions
from habitat_sdb.data.submissions import split_problems
from habitat_sdb.envs.habitat.dataset import GraphDataset
from habitat_sdb.envs.habitat.runner import quiet_env
from habitat_sdb.envs.habitat.schemas import habitat_config
from habitat_sdb.envs.metrics import (
    OBJECT_SCORE_KEYS,
    SCORE_KEYS,
    Scores,
    mean_scores,
    score_predictions,
    summarise_by_house,
)
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.inputs import episodes_digest
from habitat_sdb.trainers.results import default_split

MAX_JOBS = 1024
_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class AgentResult:
    """An agent's evaluation. A failed episode is scored and submitted as if the agent had stopped at its start."""

    name: str
    split: str
    split_size: int
    config: Config = field(repr=False)
    data: DataFolder = field(repr=False)
    episodes: list[Episode] = field(repr=False)
    records: dict[str, EpisodeRecord] = field(repr=False)
    resumed: int  # How many of the episodes an earlier command ran.
    folder: AgentFolder = field(repr=False)
    output: ResultFiles = field(repr=False)
    provenance: Provenance = field(repr=False)
    paths: Predictions = field(repr=False)
    episode_scores: dict[str, Scores] = field(repr=False)  # It is empty on a test split.

    @property
    def predictions(self) -> Path:
        """The file in the leaderboard's form."""
        return self.output.path

    @property
    def scores(self) -> Scores:
        return mean_scores(list(self.episode_scores.values()))

    @property
    def by_house(self) -> dict[str, Any]:
        """The benchmark's own scores by house. A user's measures are left out, since a house may have none."""
        keys = {*SCORE_KEYS, *OBJECT_SCORE_KEYS}
        rows = {
            instr_id: {key: value for key, value in row.items() if key in keys}
            for instr_id, row in self.episode_scores.items()
        }
        return summarise_by_house(self.episodes, rows) if rows else {}

    @property
    def traces(self) -> dict[str, list[Decision]]:
        return {instr_id: record.decisions for instr_id, record in self.records.items()}

    @property
    def failures(self) -> dict[str, str]:
        """The error of each episode in which the agent raised one."""
        return self.provenance.notes["failures"]

    @property
    def cut_off(self) -> list[str]:
        """The episodes that the step limit ended."""
        return [instr_id for instr_id, record in self.records.items() if record.cut_off]

    @property
    def details(self) -> dict[str, Any]:
        """What `--json` gives beside the scores."""
        notes = self.provenance.notes
        return {
            "split": self.split,
            "episodes": len(self.episodes),
            "agent": self.name,
            "failed": len(self.failures),
            "failures": self.failures,
            "cut_off": len(self.cut_off),
            "resumed": self.resumed,
            "houses": self.config.vision.houses,
            "pictures": notes["pictures"],
            "protocol": self.config.protocol,
            "predictions": str(self.predictions),
            "annotations": notes["annotations"],
        }

    @property
    def notes(self) -> list[str]:
        """The lines that say which agent was run on which episodes, and what went wrong."""
        amount = counted(self.split_size, "episode")
        if len(self.episodes) < self.split_size:
            amount = f"A sample of {len(self.episodes):,} of the {amount}"
        seen = f"in {picture_label(self.config.vision)}" if self.details["pictures"] else "which read no pictures"
        notes = [f"{self.name}, {seen}; protocol={self.config.protocol}", f"{amount} of {self.details['annotations']}"]
        departures = [*_controls(self.config), *added_sensors(self.config)]
        if departures:
            notes[0] += f"; {', '.join(departures)}"
        if self.resumed:
            notes.append(f"Kept {counted(self.resumed, 'episode')} that {self.folder.path} already held.")
        if self.cut_off:
            limit = self.config.habitat["environment"]["max_episode_steps"]
            notes.append(f"{STEP_LIMIT_KEY}={limit} ended {counted(len(self.cut_off), 'episode')}.")
        blocked = sum(record.blocked for record in self.records.values())
        if blocked:
            notes.append(f"{counted(blocked, 'action')} named no candidate, and left the agent where it stood.")
        if self.failures:
            notes.append(
                f"The agent failed in {counted(len(self.failures), 'episode')} ({name_a_few(self.failures)}). "
                "A failed episode counts as a stop at its start, and the same command tries it again."
            )
        if not self.episode_scores:
            flaw = self._why_no_submission()
            advice = f"Wrote {self.predictions}, which is not for a leaderboard: {flaw}."
            notes.append(f"{self.split} has no public goals. {advice if flaw else f'Submit {self.predictions}'}")
        return notes

    def _why_no_submission(self) -> str | None:
        benchmark = self.config.benchmark
        problems = split_problems(benchmark.name, Path(self.details["annotations"]), self.episodes)
        if problems:
            return "; ".join(problems)
        if len(self.episodes) < self.split_size or benchmark.languages:
            return "it covers only part of the split"
        if len(self.failures) == len(self.episodes):
            return "every episode failed"
        return "it is a control" if _controls(self.config) else None


def evaluate_agent(
    agent: AgentSource, config: Config, out: PathLike, split: str | None = None, jobs: int = 1
) -> AgentResult:
    """Runs an agent on those episodes of a split that `out` does not hold yet, and writes its predictions there.

    `agent` is an agent, a class or function that makes one, or the MODULE:NAME of either. Each job has its own agent.
    """
    if not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise UserError(f"jobs must be a whole number from 1 to {MAX_JOBS}, not {jobs!r}.")
    config = for_agent(config)
    split = absolute_split(split or default_split(config))
    data = open_data(config.data, config.benchmark.name)
    whole = load_split(data, config.benchmark, split)
    episodes = spread_sample(whole, config.eval.episodes)
    source = import_named(agent) if isinstance(agent, str) else agent
    if jobs > 1 and is_agent(source):
        raise UserError("One agent cannot run several episodes at once. Give its class, or a function that makes one.")

    # The spaces and the source of pictures follow from the whole split, so that a sample is a true part of it.
    dataset = GraphDataset.standing_for(whole, data)
    make_env = partial(quiet_env, habitat_config(config, split=split), dataset)
    env = make_env()
    first_agent = build_agent(source)
    owner = {"agent": identify(first_agent, source), **deciding_settings(config)}
    folder = AgentFolder(out)
    with folder.held_for(owner):
        journal = folder.journal(_split_name(split))
        digests = InputDigests(env.sim.houses)
        _check_inputs(journal, whole, digests)
        finished = journal.finished
        pending = [episode for episode in episodes if episode.instr_id not in finished]
        threads = Jobs()
        runners = [EpisodeRunner(first_agent, env, threads, digests)]
        for _ in range(1, min(jobs, len(pending))):
            runners.append(EpisodeRunner(build_agent(source), make_env(), threads, digests))
        _check_distinct(runners)
        _run(runners, threads, pending, journal, len(episodes))

        records = {episode.instr_id: journal.records[episode.instr_id] for episode in episodes}
        config = _as_seen(config, records, env)
        provenance = _provenance(owner, config, split, episodes, records, data)
        paths = _paths(episodes, records)
        output = _result_files(folder, config, split, len(episodes) < len(whole)).for_request(provenance)
        result = AgentResult(
            name=owner["agent"]["class"],
            split=split,
            split_size=len(whole),
            config=config,
            data=data,
            episodes=episodes,
            records=records,
            resumed=len(episodes) - len(pending),
            folder=folder,
            output=output,
            provenance=provenance,
            paths=paths,
            episode_scores=_episode_scores(config, episodes, records, paths, data),
        )
        output.clear_for(provenance)
        write_json(output.files[1], result.traces)
        write_predictions(output.path, config.benchmark.name, paths, episodes, data)
        output.record(provenance)
    return result


def _check_distinct(runners: Sequence[EpisodeRunner]) -> None:
    if len({id(runner.agent) for runner in runners}) < len(runners):
        raise UserError("The agent's function returns the same agent each time, but each job needs its own.")


def _check_inputs(journal: Journal, episodes: Sequence[Episode], digests: InputDigests) -> None:
    """Refuses to add to results that were made from other episodes, graphs or pictures."""
    finished = journal.finished
    for episode in (episode for episode in episodes if episode.instr_id in finished):
        for kind, recorded in finished[episode.instr_id].inputs.items():
            if digests.of(kind, episode) != recorded:
                raise UserError(
                    f"The data has changed since {journal.path} was written: see the {kind} of {episode.instr_id}. "
                    "Check --data, or choose another --out."
                )


def _run(runners: Sequence[EpisodeRunner], threads: Jobs, pending: list[Episode], journal: Journal, total: int) -> None:
    """Shares out the episodes. Once asked to stop, each job finishes the episode that it has begun."""
    # Episodes of one house follow each other, so that few scenes are in memory.
    queue = deque(sorted(pending, key=lambda episode: episode.scan))
    failed: list[str] = []
    announced = threading.Lock()

    def announce_stop() -> None:
        if preemption.requested() and announced.acquire(blocking=False):
            bar.write("Stopping once the episodes under way have ended. A second Ctrl-C loses them.", sys.stderr)

    def take() -> Episode | None:
        return queue.popleft() if queue and not (threads.errors or preemption.requested()) else None

    def keep(record: EpisodeRecord) -> None:
        journal.add(record)
        bar.update()
        if record.error:
            failed.append(record.instr_id)
            bar.set_postfix(failed=len(failed), refresh=False)
            if len(failed) <= _FAILURES_SHOWN:
                bar.write(f"The agent failed in episode {record.instr_id}: {record.error}", sys.stderr)
            if len(failed) == 1:
                bar.write(f"Its tracebacks are in {journal.path}.", sys.stderr)

    def work(runner: EpisodeRunner) -> None:
        for episode in iter(partial(threads.call, take), None):
            threads.call(partial(keep, runner.run(episode, announce_stop)))

    jobs: list[Callable[[], None]] = [partial(work, runner) for runner in runners]
    bar = tqdm(desc="Evaluating", total=total, initial=total - len(pending), unit="episode", leave=False, disable=None)
    with bar, journal.appending(), preemption.deferred():
        threads.run(jobs)
    if queue:
        done = total - len(queue) - len(failed)
        raise preemption.Preempted(
            f"Stopped on request, with {done:,} of {total:,} episodes kept. Run it again to resume."
        )


def _as_seen(config: Config, records: dict[str, EpisodeRecord], env: habitat.Env) -> Config:
    """Returns the config with the source that the agent's pictures came from."""
    houses = env.sim.houses
    vision = houses.vision if any(FEATURES in record.inputs for record in records.values()) else houses.picture_vision
    return config.with_changes(
        {"vision.source": vision.source, "vision.width": vision.width, "vision.height": vision.height}
    )


def _paths(episodes: Sequence[Episode], records: dict[str, EpisodeRecord]) -> Predictions:
    trajectories = {}
    for episode in episodes:
        hops = [viewpoint for decision in records[episode.instr_id].decisions for viewpoint in decision.route]
        trajectories[episode.instr_id] = [episode.path[0], *hops]
    objects = {instr_id: record.predicted_object or PredictedObject() for instr_id, record in records.items()}
    return Predictions(trajectories, objects)


def _episode_scores(
    config: Config, episodes: list[Episode], records: dict[str, EpisodeRecord], paths: Predictions, data: DataFolder
) -> dict[str, Scores]:
    if not has_goals(episodes):
        return {}
    rows = score_predictions(data, episodes, paths, config.metric_options)
    for instr_id, row in rows.items():
        measures = records[instr_id].measures
        row |= {name: value for name, value in measures.items() if value is not None and math.isfinite(value)}
    return rows


def _provenance(
    owner: dict[str, Any],
    config: Config,
    split: str,
    episodes: list[Episode],
    records: dict[str, EpisodeRecord],
    data: DataFolder,
) -> Provenance:
    failures = {instr_id: record.error for instr_id, record in records.items() if record.error}
    inputs = {kind for record in records.values() for kind in record.inputs}
    pictures = None
    if FEATURES in inputs:
        pictures = config.vision.identity
    elif PICTURES in inputs:
        pictures = {
            key: value for key, value in config.vision.identity.items() if key not in ("encoder", "crop", "projected")
        }
    caveats = [*_controls(config), *added_sensors(config)]
    if not pictures:
        caveats.append("read no pictures")
    if failures:
        caveats.append(f"failed in {counted(len(failures), 'episode')}")
    notes = {
        "agent": owner["agent"]["class"],
        "caveats": caveats,
        "split": split,
        "episodes": len(episodes),
        "annotations": str(data.annotations(config.benchmark.name, split)),
        "pictures": pictures,
        "failures": failures,
        "config": to_settings(config),
    }
    request = {"inputs": {f"episodes of {split}": episodes_digest(episodes, data)}}
    return Provenance(request=request, source={"owner": tag_of(owner), "agent": owner["agent"]}, notes=notes)


def _controls(config: Config) -> list[str]:
    controls = {"shuffled": config.benchmark.shuffle_instructions, "blank": config.vision.blank}
    return [name for name, on in controls.items() if on]


def _split_name(split: str) -> str:
    if not names_a_file(split):
        return split
    return re.sub(r"(?i)\.jsonl?(\.gz)?$", "", Path(split).name) + f".{tag_of(split)}"


def _result_files(folder: AgentFolder, config: Config, split: str, sampled: bool) -> ResultFiles:
    sample = f"sample{config.eval.episodes}" if sampled else ""
    words = [_split_name(split), "_".join(config.benchmark.languages), *_controls(config), sample]
    return folder.predictions(".".join(filter(None, words)))
