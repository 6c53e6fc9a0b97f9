"""`habitat-sdb score`."""

import json
from argparse import Namespace
from pathlib import Path

import msgspec

from habitat_sdb.cli.options import data_folders
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.common.outputs import check_output
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.datasets import layout_of
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.episodes import has_goals
from habitat_sdb.data.folder import open_data
from habitat_sdb.data.predictions import read_predictions
from habitat_sdb.reports.tables import print_scores


class _Scored(msgspec.Struct):
    instr_id: str
    spl: float
    cls: float


def run(arguments: Namespace) -> None:
    output = arguments.per_episode
    if output:
        check_output("--per-episode", output, lambda earlier: read_json(earlier, list[_Scored]))
    if arguments.language and layout_of(arguments.dataset) != "rxr":
        raise UserError("--language has no effect without an RxR dataset. Leave it out.")
    data = open_data(DataConfig(roots=data_folders(arguments)), arguments.dataset)
    episodes = read_episodes(data, arguments.dataset, arguments.split, arguments.language or ())
    if output and not has_goals(episodes):
        raise UserError(f"{arguments.split} has no public goals, so --per-episode would have no scores. Leave it out.")
    trajectories, _ = predictions = read_predictions(arguments.predictions, episodes, data, arguments.partial)
    if (Path(arguments.predictions).resolve().parent.parent / "provenance").is_dir():
        from habitat_sdb.api.sources import check_fits

        check_fits(Path(arguments.predictions), episodes, data)
    scores = {}
    if has_goals(episodes):
        from habitat_sdb.envs.metrics import mean_scores, score_predictions

        rows = score_predictions(data, episodes, predictions)
        scores = mean_scores(list(rows.values()))
        if output:
            write_json(output, [{"instr_id": instr_id, **row} for instr_id, row in rows.items()])

    if arguments.json:
        print(json.dumps({**scores, "split": arguments.split, "episodes": len(trajectories)}))
    elif scores:
        print(f"{len(trajectories):,} of {len(episodes):,} episodes")
        print_scores({arguments.split: scores})
    else:
        print(
            f"{len(trajectories):,} predictions are valid. {arguments.split} has no public goals, "
            "so there are no scores."
        )
