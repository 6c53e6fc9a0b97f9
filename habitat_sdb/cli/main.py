"""The `habitat-sdb` program. A command is imported only when it is run, so that `--help` is instant."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from habitat_sdb import __version__
from habitat_sdb.cli.parsers import data, evaluation, federation, pictures, scans, training
from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.process import tune_process


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of every command."""
    parser = _Parser(prog="habitat-sdb", description="Vision-and-language navigation in Habitat.")
    parser.add_argument("--version", action="version", version=f"habitat-sdb {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for group in (training, evaluation, data, scans, pictures, federation):
        group.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. A user's mistake is printed with no traceback."""
    parser = build_parser()
    arguments, stray = parser.parse_known_args(argv)
    # argparse stops collecting `key=value` settings at the first option.
    takes_settings = hasattr(arguments, "overrides")
    unknown = [word for word in stray if not (takes_settings and "=" in word and word[0] != "-")]
    if unknown:
        parser.error(f"unrecognised arguments: {' '.join(unknown)}")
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
    """Tunes this process, which is the command's alone, and runs `main` in it."""
    tune_process()
    return main()
