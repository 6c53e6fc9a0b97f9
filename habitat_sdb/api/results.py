"""What the Python interface returns. A notebook shows videos and maps inline."""

import base64
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.runs.progress import Progress


@dataclass(frozen=True)
class _Output(os.PathLike[str]):
    """A file or folder that was written. It can be given wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Run(_Output):
    """A run's folder after training."""

    config: Config = field(repr=False)
    progress: Progress = field(repr=False)

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """The last validation's scores, by split."""
        return self.progress.scores


@dataclass(frozen=True)
class Video(_Output):
    """An MP4 file. A GIF of the same name lies beside it."""

    def _repr_html_(self) -> str:
        content = base64.b64encode(self.path.read_bytes()).decode()
        return f'<video controls style="max-width: 100%" src="data:video/mp4;base64,{content}"></video>'


@dataclass(frozen=True)
class Picture(_Output):
    """A PNG file."""

    def _repr_png_(self) -> bytes:
        return self.path.read_bytes()


@dataclass(frozen=True)
class Result(os.PathLike[str]):
    """An evaluation of a split. Rates are fractions, and distances are metres. As a path, it is its predictions."""

    split: str
    scores: dict[str, float]  # the means over episodes; empty on a test split
    predictions: Path  # the file, in the leaderboard's form
    episodes: list[dict[str, Any]] = field(repr=False)  # see `episode_rows`
    by_house: dict[str, Any] = field(default_factory=dict, repr=False)
    videos: list[Video] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)  # what the command says about the scores
    details: dict[str, Any] = field(default_factory=dict, repr=False)  # what the command's --json adds to them

    def __fspath__(self) -> str:
        return str(self.predictions)


@dataclass(frozen=True)
class Route:
    """Where an agent went on a typed instruction."""

    scan: str
    trajectory: list[str]  # viewpoint ids, from the start
    length_m: float
    object_id: str | None  # what a REVERIE agent named there
    video: Video | None
    maps: list[Picture] = field(repr=False)  # a labelled plan of each floor
    notes: list[str] = field(repr=False)  # what the command says about the start and the instruction


def episode_rows(
    episodes: Sequence[Episode], predictions: Predictions, scores: Mapping[str, Mapping[str, float]], data: DataFolder
) -> list[dict[str, Any]]:
    """Returns a flat dict for each predicted episode, with its trajectory as viewpoint ids and with its scores."""
    rows = []
    for episode in episodes:
        if episode.instr_id not in predictions.trajectories:
            continue
        viewpoints = data.house(episode.scan).viewpoints
        row: dict[str, Any] = {
            "instr_id": episode.instr_id,
            "scan": episode.scan,
            "instruction": episode.instruction,
            "trajectory": [viewpoints[index] for index in predictions.trajectories[episode.instr_id]],
        }
        predicted_object = predictions.predicted_objects.get(episode.instr_id)
        if predicted_object and predicted_object.object_id is not None:
            row["object_id"] = predicted_object.object_id
        rows.append(row | dict(scores.get(episode.instr_id, {})))
    return rows
