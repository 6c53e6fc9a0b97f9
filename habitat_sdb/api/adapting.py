"""`habitat_sdb.adapt`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from habitat_sdb.api.results import Run
from habitat_sdb.api.settings import DataFolders, data_roots
from habitat_sdb.common import distributed
from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.common.errors import counted, name_a_few
from habitat_sdb.common.files import PathLike, write_bytes
from habitat_sdb.configs.loading import Overrides, parse_overrides
from habitat_sdb.configs.paths import absolute
from habitat_sdb.envs.metrics import SUCCESS_RADIUS_M, Scores
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers import training
from habitat_sdb.trainers.adaptation import Adaptation


@dataclass(frozen=True)
class Adapted(Run):
    """An adapted run, and the scores of each set of held-out episodes before and after."""

    before: dict[str, Scores]
    after: dict[str, Scores]
    notes: list[str] = field(repr=False)  # what the command says about the scores
    details: dict[str, Any] = field(repr=False)  # the command's --json, and the run's adaptation.json


def adapt(
    run: PathLike,
    scan: str | Sequence[str],
    overrides: Overrides = (),
    *,
    out: PathLike,
    speaker: PathLike | None = None,
    mix: bool = True,
    data: DataFolders = None,
) -> Adapted:
    """Fine-tunes a run's agent on generated episodes in one or more houses, as a new run in `out`."""
    scans = sorted({scan} if isinstance(scan, str) else set(scan))
    folder = RunFolder(out)
    with distributed.process_group(), keeping_freed_memory():
        job = Adaptation(os.fspath(run), scans, parse_overrides(overrides), data_roots(data))
        config = job.prepare(folder, absolute(os.fspath(speaker)) if speaker else None, mix)
        trained = training.train(config, folder)
        before, after = job.compare(trained.config, folder)
        details: dict[str, Any] = {
            "run": str(folder.path),
            "from": config.train.init,
            "adapted_to": config.adapted_to,
            "houses": trained.config.vision.houses,
            "iterations": trained.progress.step,
            "instructions": "speaker" if speaker else "template",
            "mixed_with": [own.split for own in config.benchmark.mix.values() if own.split],
            "episodes": {name: len(episodes) for name, episodes in job.held_out.items()},
            "before": before,
            "after": after,
        }
        if distributed.is_main():
            write_bytes(folder.path / "adaptation.json", json.dumps(details, indent=2).encode())
    notes = [
        f"{folder.path} after {counted(trained.progress.step, 'iteration')} in {name_a_few(scans)} "
        f"({picture_label(trained.config.vision)})",
        *job.notes,
        f"Held out: {', '.join(f'{count:,} {name}' for name, count in details['episodes'].items())} episodes. "
        "After adapting, the agent has seen the house, so these are not unseen-house scores.",
    ]
    if job.longest_route_m < 2 * SUCCESS_RADIUS_M:
        notes.append(
            f"Success is stopping within {SUCCESS_RADIUS_M:g} m, which says little in so small a house: see NE."
        )
    return Adapted(folder.path, trained.config, trained.progress, before, after, notes, details)
