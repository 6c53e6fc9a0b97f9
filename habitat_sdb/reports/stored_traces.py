"""Reading a predictions file back into traces, for a video or a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from habitat_sdb.common.files import read_json
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import read_predictions
from habitat_sdb.drawing.trace import EpisodeTrace, trace_of_trajectory
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.runs.folder import RunFolder


def notes_of(file: Path) -> dict[str, Any]:
    """Returns the notes in a predictions file's provenance, which are empty if it is not ours or has been edited."""
    output = RunFolder.result_of(file)
    provenance = output.provenance() if output else None
    return provenance.notes if provenance else {}


def read_traces(title: str, file: Path, episodes: Sequence[Episode], data: DataFolder) -> dict[str, EpisodeTrace]:
    """Returns a trace of each episode in the file, with any decisions and errors that were recorded beside it."""
    trajectories, predicted_objects = read_predictions(file, episodes, data, partial=True)
    output = RunFolder.result_of(file)
    decisions = read_json(output.files[1], dict[str, list[Decision]]) if output and output.files[1].exists() else {}
    errors = notes_of(file).get("failures", {})
    traces = {}
    for episode in episodes:
        instr_id = episode.instr_id
        if instr_id not in trajectories:
            continue
        trace = EpisodeTrace(title, episode, decisions.get(instr_id, []), predicted_objects[instr_id])
        if instr_id in errors or not trace.decisions or trace.trajectory != trajectories[instr_id]:
            trace = trace_of_trajectory(title, episode, trajectories[instr_id], predicted_objects[instr_id])
        traces[instr_id] = trace._replace(error=errors.get(instr_id))
    return traces
