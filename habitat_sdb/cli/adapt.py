"""`habitat-sdb adapt`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from habitat_sdb.api.adapting import adapt
from habitat_sdb.reports.tables import print_scores


def run(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        adapted = adapt(
            arguments.run,
            arguments.scan,
            arguments.overrides,
            out=arguments.out,
            speaker=arguments.speaker,
            mix=not arguments.no_mix,
            data=arguments.data,
        )
        print(*adapted.notes, sep="\n")
        rows: dict[str, dict[str, float]] = {}
        for name, after in adapted.after.items():
            rows |= {f"{name}, before": adapted.before[name], f"{name}, after": after}
        print_scores(rows)
    if arguments.json:
        print(json.dumps(adapted.details))
