"""`habitat-sdb eval`, of a run or of a user's agent."""

import json
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from habitat_sdb.api.results import Result
from habitat_sdb.cli.options import is_first_process
from habitat_sdb.common.errors import UserError
from habitat_sdb.reports.tables import print_scores, split_rows


def run(arguments: Namespace) -> None:
    # With --json, whatever is meant for people goes to standard error, and so does what an agent prints.
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = _evaluate_agent(arguments) if arguments.agent else _evaluate_run(arguments)
        if not (arguments.agent or is_first_process()):
            return
        print(*result.notes, sep="\n")
        if result.scores:
            print_scores(split_rows(result.split, result.scores, result.by_house))
            print(f"Wrote {result.predictions}")
        for video in result.videos:
            print(f"Wrote {video}")
    if arguments.json:
        print(json.dumps(result.scores | result.details | result.by_house))
    if arguments.agent and result.details["failed"] == len(result.episodes):
        raise UserError(f"The agent failed in every episode, first with {result.episodes[0]['error']}")


def _evaluate_run(arguments: Namespace) -> Result:
    from habitat_sdb.api.evaluation import evaluate

    return evaluate(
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


def _evaluate_agent(arguments: Namespace) -> Result:
    if not arguments.out:
        raise UserError("--agent needs --out DIR, the folder that keeps its results and lets it resume.")
    if os.path.isdir(os.path.join(arguments.run, "checkpoints")):
        raise UserError(f"{arguments.run} is a run, and --agent takes an experiment. Give a name, or its config.yaml.")
    if arguments.runner == "batched" or arguments.checkpoint != "best":
        option = "--runner" if arguments.runner == "batched" else "--checkpoint"
        raise UserError(f"{option} has no effect with --agent. Leave it out.")
    # The agent's module is looked for in the current folder first, as `python -m` would.
    sys.path.insert(0, os.getcwd())
    from habitat_sdb.api.agents import evaluate_agent

    return evaluate_agent(
        arguments.agent,
        arguments.run,
        arguments.overrides,
        out=arguments.out,
        split=arguments.split,
        jobs=arguments.jobs or 1,
        videos=arguments.videos,
        data=arguments.data,
    )
