"""Filming what an agent did, with its thoughts."""

from pathlib import Path

from habitat_sdb.agents.evaluation import AgentResult
from habitat_sdb.data.episodes import spread_sample
from habitat_sdb.drawing.trace import EpisodeTrace
from habitat_sdb.reports.recording import Clip, write_video


def film(result: AgentResult, count: int) -> list[Path]:
    """Films episodes that are spread evenly through the result, and returns the MP4 files."""
    files = []
    for episode in spread_sample(result.episodes, count):
        record = result.records[episode.instr_id]
        predicted_object = result.paths.predicted_objects[episode.instr_id]
        trace = EpisodeTrace(result.name, episode, record.decisions, predicted_object, error=record.error)
        clip = Clip(trace, [], result.provenance.source, {"error": record.error})
        files.append(write_video([clip], result.config, result.data, result.folder.videos))
    return files
