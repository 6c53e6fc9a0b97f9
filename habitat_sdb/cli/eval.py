"""`habitat-sdb eval`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from habitat_sdb.cli import eval_agent
from habitat_sdb.cli.options import is_first_process
from habitat_sdb.reports.tables import print_scores, split_rows


def run(arguments: Namespace) -> None:
    if arguments.agent:
        eval_agent.run(arguments)
        return
    from habitat_sdb.api.evaluation import evaluate

    # With --json, whatever is meant for people goes to standard error.
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = evaluate(
            arguments.run,
            arguments.overrides,
            split=arguments.split,
            checkpoint=arguments.checkpoint,
            runner=arguments.runner,
            videos=arguments.videos,
            out=arguments.out,
            data=arguments.data,
            jobs=arguments.jobs or 1,
        )
        if not is_first_process():
            return
        print(*result.notes, sep="\n")
        if result.scores:
            print_scores(split_rows(result.split, result.scores, result.by_house))
            print(f"Wrote {result.predictions}")
        for video in result.videos:
            print(f"Wrote {video}")
    if arguments.json:
        print(json.dumps(result.scores | result.details | result.by_house))
