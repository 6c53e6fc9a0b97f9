"""The arguments of `score` and `data`."""

from habitat_sdb.cli.parsers.scans import add_scan_task
from habitat_sdb.cli.parsers.shared import (
    Commands,
    add_command,
    add_data,
    add_json,
    user_path,
)
from habitat_sdb.configs.datasets import DATASETS


def add_commands(commands: Commands) -> None:
    """Adds `score`, and `data` with its tasks."""
    sub = add_command(commands, "score", "score a predictions file")
    sub.add_argument(
        "predictions", type=user_path, metavar="PREDICTIONS", help="leaderboard form, or DUET's nested form"
    )
    sub.add_argument("--dataset", required=True, metavar="NAME", help=f"{', '.join(DATASETS)}, or a plug-in's")
    sub.add_argument("--language", nargs="+", choices=("en", "hi", "te"), help="RxR: only these (default: all)")
    sub.add_argument("--split", required=True, help="a name such as val_unseen or test, or a file")
    sub.add_argument("--partial", action="store_true", help="allow predictions for only part of the split")
    sub.add_argument("--per-episode", type=user_path, metavar="FILE", help="write each episode's scores as JSON")
    sub.add_argument(
        "--submission", type=user_path, metavar="FILE", help="write the predictions in the leaderboard's form"
    )
    sub.add_argument("--plugins", nargs="+", default=[], metavar="MODULE", help="modules that register benchmarks")
    add_json(sub)

    tasks = add_command(commands, "data", "prepare data", data=False).add_subparsers(
        required=True, metavar="TASK", dest="task"
    )
    sub = tasks.add_parser("fetch", help="download public graphs and annotations, and an experiment's models")
    about = "r2r (the default), reverie, rxr, r4r, soon, envdrop, labels, pictures, pretraining, scalevln, "
    about += "or an experiment and its settings"
    sub.add_argument("overrides", nargs="*", metavar="NAME", help=about)
    add_data(sub)
    sub.add_argument("--accept-terms", action="store_true", help="do not ask")
    sub.add_argument("--mirror", metavar="URL", help="fetch URL/<publisher's host>/<path> instead")
    sub = tasks.add_parser("check", help="name every missing, truncated or wrong file of an experiment")
    sub.add_argument("overrides", nargs="*", metavar="[EXPERIMENT] key=value")
    add_data(sub)
    sub = tasks.add_parser("stand-ins", help="build stand-in houses around the real graphs")
    add_data(sub)
    sub.add_argument(
        "--out", type=user_path, metavar="DIR", help="the data folder to write to (default: the last --data)"
    )
    add_scan_task(tasks)
