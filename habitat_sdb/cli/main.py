"""The command line's grammar. Commands are imported only when run, so that `--help` is instant."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from habitat_sdb import __version__
from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.process import tune_process
from habitat_sdb.configs.datasets import DATASETS


def _whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}")
        return int(text)

    return parse


def _video_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[xX](\d+)", text)
    if not match or any(int(side) % 2 or not 160 <= int(side) <= 7680 for side in match.groups()):
        raise argparse.ArgumentTypeError("must be WxH with even sides from 160 to 7680, such as 1920x1080")
    return int(match[1]), int(match[2])


def _path(text: str) -> Path:
    """A shell leaves the ~ in --out=~/run as it is."""
    return Path(os.path.expanduser(text))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="habitat-sdb", description="Vision-and-language navigation in Habitat.")
    parser.add_argument("--version", action="version", version=f"habitat-sdb {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, first: str = "", about: str = "", data: bool = True
    ) -> argparse.ArgumentParser:
        """`first` names a leading argument, after which come `key=value` settings."""
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=name)
        if first:
            sub.add_argument(first.lower(), type=os.path.expanduser, metavar=first, help=about)
            add_settings(sub)
        if data:
            add_data(sub)
        return sub

    def add_settings(sub: argparse.ArgumentParser, about: str = "settings; see docs/configuration.md") -> None:
        # Without a default, argparse names them among the required arguments.
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=about)

    def add_data(sub: argparse.ArgumentParser) -> None:
        about = "a data folder; repeat for several (default: $HABITAT_SDB_DATA, then ./data)"
        sub.add_argument("--data", action="append", metavar="DIR", help=about)

    def add_json(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--json", action="store_true", help="print one JSON object and nothing else")

    def add_pictures(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--pictures", choices=("mesh", "skybox"), help="what to draw from (default: the run's own)")

    def add_checkpoint(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--checkpoint", default="best", metavar="best|latest|previous|PATH", help="default: best")

    sub = command("demo", "train in generated houses, then score and film the agent", data=False)
    add_settings(sub)
    sub.add_argument("--out", type=_path, default=Path("runs/demo"), metavar="RUN", help="default: runs/demo")

    sub = command("train", "train an agent, or resume its run", "EXPERIMENT", "an experiment's name or a .yaml file")
    sub.add_argument("--out", type=_path, metavar="RUN", help="default: runs/EXPERIMENT")

    sub = command(
        "eval",
        "run a checkpoint on a split and write its predictions",
        "RUN",
        "a run's folder, or a released checkpoint",
    )
    sub.add_argument("--split", help="default: val_unseen, or SOON's val_unseen_house")
    add_checkpoint(sub)
    about = "default: batched, or habitat if the settings hold Habitat sensors or measures"
    sub.add_argument("--runner", choices=("batched", "habitat"), help=about)
    sub.add_argument("--out", type=_path, metavar="DIR", help="where results go (default: the run's folder)")
    sub.add_argument("--videos", type=_whole_number(0, 10_000), default=0, metavar="N", help="also film N episodes")
    add_json(sub)

    sub = command("score", "score a predictions file")
    sub.add_argument("predictions", type=_path, metavar="PREDICTIONS", help="leaderboard form, or DUET's nested form")
    sub.add_argument("--dataset", required=True, choices=DATASETS)
    sub.add_argument("--language", nargs="+", choices=("en", "hi", "te"), help="RxR: only these (default: all)")
    sub.add_argument("--split", required=True)
    sub.add_argument("--partial", action="store_true", help="allow predictions for only part of the split")
    sub.add_argument("--per-episode", type=_path, metavar="FILE", help="write each episode's scores as JSON")
    add_json(sub)

    sub = command("video", "film episodes as MP4 and GIF", "SOURCE", "a run's folder or a predictions file")
    sub.add_argument("--episode", nargs="+", action="extend", metavar="ID", help="default: the split's first")
    sub.add_argument("--split", help="default: the one that holds the episodes, else val_unseen")
    add_checkpoint(sub)
    sub.add_argument("--compare", type=_path, metavar="RUN", help="a second run or predictions file, shown alongside")
    sub.add_argument("--size", type=_video_size, default=(1280, 720), metavar="WxH", help="default: 1280x720")
    add_pictures(sub)
    sub.add_argument("--fps", type=_whole_number(1, 120), default=24, metavar="N", help="default: 24")
    sub.add_argument("--out", type=_path, metavar="DIR", help="default: the run's videos/, else ./videos")

    sub = command("export", "write one house's personal model as a run of its own", data=False)
    sub.add_argument("run", metavar="RUN", help="a federated run's folder")
    sub.add_argument("--house", required=True, metavar="SCAN")
    sub.add_argument("--out", type=_path, required=True, metavar="DIR")

    sub = command("render", "render the 36 views at one camera position", data=False)
    sub.add_argument("scene", type=_path, metavar="SCENE", help="a Z-up .glb, .obj or .ply file")
    sub.add_argument("--at", type=float, nargs=3, required=True, metavar=("X", "Y", "Z"), help="in metres")
    sub.add_argument("--out", type=_path, required=True, metavar="FILE", help="an image (3 x 12 sheet) or .npy")
    sub.add_argument("--size", type=_whole_number(8, 2048), default=224, help="each view's side (default: 224)")
    sub.add_argument("--renderer", choices=("builtin", "habitat_sim"), default="builtin")

    sub = command("features", "write a feature file that the reference codebases read; run it again to resume")
    sub.add_argument("overrides", nargs="*", metavar="[EXPERIMENT] key=value", help="such as vision=clip_b32")
    sub.add_argument("--out", type=_path, required=True, metavar="FILE", help="a .tsv or .hdf5 file")
    sub.add_argument("--scan", nargs="+", action="extend", metavar="ID", help="default: every house")

    sub = command("doctor", "report the device, renderers and versions, and check a GPU or a house's pictures")
    add_settings(sub, "such as vision=clip_b32")
    sub.add_argument("--scan", metavar="ID", help="compare every source of this house's pictures")
    sub.add_argument("--out", type=_path, metavar="FILE", help="the comparison (default: doctor_ID.png)")

    tasks = command("data", "prepare data", data=False).add_subparsers(required=True, metavar="TASK", dest="task")
    sub = tasks.add_parser("fetch", help="download public graphs and annotations, and an experiment's models")
    about = "r2r (the default), reverie, rxr, r4r, soon, envdrop, labels, pictures, or an experiment and its settings"
    sub.add_argument("overrides", nargs="*", metavar="NAME", help=about)
    add_data(sub)
    sub.add_argument("--accept-terms", action="store_true", help="do not ask")
    sub.add_argument("--mirror", metavar="URL", help="fetch URL/<publisher's host>/<path> instead")
    sub = tasks.add_parser("check", help="name every missing, truncated or wrong file of an experiment")
    sub.add_argument("overrides", nargs="*", metavar="[EXPERIMENT] key=value")
    add_data(sub)
    sub = tasks.add_parser("stand-ins", help="build stand-in houses around the real graphs")
    add_data(sub)
    sub.add_argument("--out", type=_path, metavar="DIR", help="the data folder to write to (default: the last --data)")

    sub = command("study", "run a paper's table over several seeds, or resume it", "NAME", "a study, or a .yaml file")
    sub.add_argument("--scale", choices=("paper", "stand_ins", "demo"), default="paper", help="sizes and houses")
    sub.add_argument("--seeds", type=_whole_number(1, 1000), default=3, metavar="N", help="default: 3")
    sub.add_argument("--arm", type=_whole_number(0, 1000), metavar="I", help="only this arm, counting from 0")
    sub.add_argument("--seed", type=_whole_number(0, 1000), metavar="S", help="only this seed")
    sub.add_argument("--jobs", type=_whole_number(1, 1000), metavar="N", help="runs at once (default: one a GPU)")
    sub.add_argument("--out", type=_path, metavar="DIR", help="default: runs/NAME")

    sub = command("report", "write one HTML page of scores, figures and episodes")
    sub.add_argument("overrides", nargs="+", metavar="RUN", help="runs or predictions files, then any key=value")
    sub.add_argument("--split", help="default: that of the predictions files, else val_unseen")
    sub.add_argument("--episode", metavar="ID", help="the one to draw (default: one that the runs disagree on)")
    sub.add_argument("--out", type=_path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    sub.add_argument("--figures", type=_path, metavar="DIR", help="also save figures as PDF and PNG, and episodes.csv")
    add_pictures(sub)

    tasks = command("federation", "train across separate computers, on Flower", data=False).add_subparsers(
        required=True, metavar="TASK", dest="task"
    )
    sub = tasks.add_parser("init", help="make the certificate and each home's key; run it again to add homes")
    sub.add_argument("folder", type=_path, metavar="DIR")
    sub.add_argument("--address", required=True, metavar="HOST:PORT", help="where homes reach the server")
    sub.add_argument("--house", nargs="+", action="extend", required=True, metavar="SCAN")
    sub = tasks.add_parser("serve", help="run the SuperLink, its proxy and the rounds, or resume them")
    sub.add_argument("folder", type=_path, metavar="DIR/server")
    sub.add_argument("experiment", metavar="EXPERIMENT")
    add_settings(sub)
    sub.add_argument("--out", type=_path, metavar="RUN", help="default: runs/EXPERIMENT")
    sub.add_argument("--listen", metavar="HOST:PORT", help="default: the address that homes reach")
    add_data(sub)
    sub = tasks.add_parser("join", help="run one home's SuperNode until the federation ends")
    sub.add_argument("folder", type=_path, metavar="DIR/homes/SCAN")
    add_settings(sub, "these beat the server's settings")
    add_data(sub)

    sub = command("bench", "time rendering, encoding, the policies and whole commands")
    sub.add_argument("names", nargs="*", metavar="NAME", help="see docs/performance.md (default: the headline rows)")
    add_json(sub)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments, stray = parser.parse_known_args(argv)
    # argparse stops collecting `key=value` settings at the first option.
    if stray and not (hasattr(arguments, "overrides") and all("=" in word and word[0] != "-" for word in stray)):
        parser.error(f"unrecognised arguments: {' '.join(stray)}")
    if stray:
        arguments.overrides += stray
    # A command's user expects `plugins=[module]` to find module.py in the current folder, as `python -m` would.
    if any(re.match(r"\+?plugins=", word) for word in argv or sys.argv):
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(f"habitat_sdb.cli.{arguments.command}").run(arguments)
    except preemption.Preempted as stop:
        print(stop, file=sys.stderr)
        return preemption.EXIT_STATUS
    except MemoryError:
        print("error: Out of memory. See docs/troubleshooting.md for the settings that use less.", file=sys.stderr)
        return 1
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def program() -> int:
    """`main`, in a process of its own."""
    tune_process()
    return main()
