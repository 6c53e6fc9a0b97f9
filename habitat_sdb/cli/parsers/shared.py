"""The argument types and options that several commands take."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

# What `add_subparsers` returns has no public name.
Commands = argparse._SubParsersAction


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}")
        return int(text)

    return parse


def video_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[xX](\d+)", text)
    if not match or any(int(side) % 2 or not 160 <= int(side) <= 7680 for side in match.groups()):
        raise argparse.ArgumentTypeError("must be WxH with even sides from 160 to 7680, such as 1920x1080")
    return int(match[1]), int(match[2])


def user_path(text: str) -> Path:
    """A shell leaves the ~ in --out=~/run as it is."""
    return Path(os.path.expanduser(text))


def add_command(
    commands: Commands, name: str, summary: str, first: str = "", about: str = "", data: bool = True
) -> argparse.ArgumentParser:
    """Adds the command that cli/NAME.py runs. `first` names a leading argument, which `key=value` settings follow."""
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
