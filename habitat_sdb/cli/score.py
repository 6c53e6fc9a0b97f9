"""`habitat-sdb score`."""

import json
import os
import sys
from argparse import Namespace

import msgspec

from habitat_sdb.api.scoring import score
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.common.outputs import check_output
from habitat_sdb.configs.loading import import_plugins
from habitat_sdb.reports.tables import print_scores


class _Scored(msgspec.Struct):
    instr_id: str
    spl: float
    cls: float


def run(arguments: Namespace) -> None:
    """Prints a predictions file's scores, and whatever a reader or a leaderboard must know of it."""
    output = arguments.per_episode
    if output:
        check_output("--per-episode", output, lambda earlier: read_json(earlier, list[_Scored]))
        if arguments.submission and output.resolve() == arguments.submission.resolve():
            raise UserError("--per-episode and --submission name the same file. Give each its own.")
    if arguments.plugins:
        # As for `plugins=`, a module may lie in the current folder.
        sys.path.append(os.getcwd())
    import_plugins(arguments.plugins)
    result = score(
        arguments.predictions,
        arguments.dataset,
        arguments.split,
        data=arguments.data,
        partial=arguments.partial,
        languages=arguments.language or (),
        submission=arguments.submission,
    )
    if output:
        if not result.scores:
            raise UserError(f"{result.split} has no public goals, so --per-episode would have no scores. Leave it out.")
        write_json(output, [{key: row[key] for key in ("instr_id", *result.scores)} for row in result.episodes])
    if arguments.json:
        # The first note counts the episodes and names their file, which the JSON does too.
        for note in result.notes[1:]:
            print(note, file=sys.stderr)
        print(json.dumps(result.scores | result.details))
        return
    print(*result.notes, sep="\n")
    if result.scores:
        print_scores({result.split: result.scores})
