"""The arguments of `eval`, `navigate`, `video` and `report`."""

from pathlib import Path

from habitat_sdb.cli.parsers.shared import (
    Commands,
    add_checkpoint,
    add_command,
    add_json,
    add_pictures,
    add_settings,
    user_path,
    video_size,
    whole_number,
)


def add_commands(commands: Commands) -> None:
    sub = add_command(
        commands,
        "eval",
        "run a checkpoint, or any agent, on a split and write its predictions",
        "RUN",
        "a run's folder, a checkpoint or an hf:// name; with --agent, an experiment",
    )
    sub.add_argument("--split", help="default: val_unseen, or SOON's val_unseen_house")
    add_checkpoint(sub)
    about = "default: batched, or habitat if the settings hold Habitat sensors or measures"
    sub.add_argument("--runner", choices=("batched", "habitat"), help=about)
    sub.add_argument("--out", type=user_path, metavar="DIR", help="where results go (default: the run's folder)")
    sub.add_argument("--agent", metavar="MODULE:CLASS", help="any habitat.Agent, also as FILE.py:CLASS")
    sub.add_argument("--jobs", type=whole_number(1, 1024), metavar="N", help="an agent's episodes at once (default: 1)")
    sub.add_argument("--videos", type=whole_number(0, 10_000), default=0, metavar="N", help="also film N episodes")
    add_json(sub)

    sub = add_command(commands, "navigate", "follow a typed instruction, and write the map and the route's video")
    sub.add_argument("run", metavar="RUN", help="a run's folder, a checkpoint or an hf:// name")
    sub.add_argument("instruction", metavar="INSTRUCTION", help="in quotes")
    add_settings(sub)
    sub.add_argument("--scan", required=True, metavar="ID", help="the house")
    sub.add_argument("--start", metavar="VIEWPOINT", help="its id or its label on the map (default: the most central)")
    sub.add_argument("--heading", type=float, default=0, metavar="DEGREES", help="clockwise from the map's top")
    add_checkpoint(sub)
    sub.add_argument("--no-video", action="store_true", help="give only the route and the map")
    sub.add_argument("--out", type=user_path, metavar="DIR", help="default: the run's routes/")
    add_json(sub)

    sub = add_command(
        commands, "video", "film episodes as MP4 and GIF", "SOURCE", "a run's folder or a predictions file"
    )
    sub.add_argument("--episode", nargs="+", action="extend", metavar="ID", help="default: the split's first")
    sub.add_argument("--split", help="default: the one that holds the episodes, else val_unseen")
    add_checkpoint(sub)
    sub.add_argument(
        "--compare", type=user_path, metavar="RUN", help="a second run or predictions file, shown alongside"
    )
    sub.add_argument("--size", type=video_size, default=(1280, 720), metavar="WxH", help="default: 1280x720")
    add_pictures(sub)
    sub.add_argument("--fps", type=whole_number(1, 120), default=24, metavar="N", help="default: 24")
    sub.add_argument("--out", type=user_path, metavar="DIR", help="default: the run's videos/, else ./videos")

    sub = add_command(commands, "report", "write one HTML page of scores, figures and episodes")
    sub.add_argument("overrides", nargs="+", metavar="RUN", help="runs or predictions files, then any key=value")
    sub.add_argument("--split", help="default: that of the predictions files, else val_unseen")
    sub.add_argument("--episode", metavar="ID", help="the one to draw (default: one that the runs disagree on)")
    sub.add_argument("--out", type=user_path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    sub.add_argument(
        "--figures", type=user_path, metavar="DIR", help="also save figures as PDF and PNG, and episodes.csv"
    )
    add_pictures(sub)
