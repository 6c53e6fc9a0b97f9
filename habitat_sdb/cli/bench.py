"""`habitat-sdb bench`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from functools import partial

from habitat_sdb.bench.measuring import Result
from habitat_sdb.bench.suite import BENCHMARKS, SERIES, describe_machine, measure, ratios, with_peers
from habitat_sdb.cli.options import experiment_config
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT


def run(arguments: Namespace) -> None:
    known = [*BENCHMARKS, *SERIES]
    unknown = [name for name in arguments.names if name not in known]
    if unknown:
        raise UserError(f"There is no benchmark '{unknown[0]}'. Choose from: {', '.join(known)}.")
    config = experiment_config(DEFAULT_EXPERIMENT, arguments)
    device = resolve_device(config.device)
    results = {}
    machine = describe_machine(device)
    say = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)

    def keep(found: Iterable[tuple[str, Result]]) -> None:
        for name, result in found:
            results[name] = result
            say(f"{name:36}{result.value:10.4g} {result.unit}")

    say(", ".join(f"{key}: {value}" for key, value in machine.items()))
    for name in with_peers(arguments.names):
        try:
            keep(measure(name, config, device))
        except UserError as error:
            if name in arguments.names:
                raise
            print(f"Skipped {name}: {error}", file=sys.stderr)
    keep(ratios(results).items())
    if arguments.json:
        print(json.dumps({"machine": machine, "results": {name: r._asdict() for name, r in results.items()}}))
