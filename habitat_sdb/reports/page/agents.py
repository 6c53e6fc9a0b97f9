"""One agent's results on a split, from a run or from a bare predictions file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from habitat_sdb.common.files import read_json
from habitat_sdb.configs.schema import MetricOptions
from habitat_sdb.data.episodes import Episode, has_goals
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import read_predictions
from habitat_sdb.drawing.trace import EpisodeTrace, trace_of_trajectory
from habitat_sdb.envs.metrics import Scores, score_predictions
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log


class Agent(NamedTuple):
    """One column of the report: an agent's traces, scores and training log."""

    name: str
    traces: dict[str, EpisodeTrace]
    scores: dict[str, Scores]  # empty on a test split
    log: list[dict[str, Any]]

    def logged(self, kind: str) -> list[dict[str, Any]]:
        return [row for row in self.log if row["kind"] == kind]


def read_agent(
    name: str, file: Path, run: RunFolder | None, episodes: Sequence[Episode], data: DataFolder, options: MetricOptions
) -> Agent:
    """Reads and scores a predictions file, with the traces and the log of the run that holds it, if any."""
    trajectories, predicted_objects = predictions = read_predictions(file, episodes, data, partial=True)
    slot = RunFolder.slot_of(file)
    decisions = read_json(slot.files[1], dict[str, list[Decision]]) if slot and slot.files[1].exists() else {}
    traces = {}
    for episode in (episode for episode in episodes if episode.instr_id in trajectories):
        trajectory = trajectories[episode.instr_id]
        predicted_object = predicted_objects[episode.instr_id]
        traced = EpisodeTrace(name, episode, decisions.get(episode.instr_id, []), predicted_object)
        fits = traced.decisions and traced.trajectory == trajectory
        traces[episode.instr_id] = traced if fits else trace_of_trajectory(name, episode, trajectory, predicted_object)
    scores = score_predictions(data, episodes, predictions, options) if has_goals(episodes) else {}
    return Agent(name, traces, scores, read_log(run.path) if run else [])
