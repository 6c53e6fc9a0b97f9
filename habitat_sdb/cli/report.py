"""`habitat-sdb report`."""

from argparse import Namespace
from pathlib import Path

from habitat_sdb.api.reporting import report


def run(arguments: Namespace) -> None:
    sources = [word for word in arguments.overrides if "=" not in word or Path(word).exists()]
    page = report(
        sources,
        [word for word in arguments.overrides if word not in sources],
        split=arguments.split,
        episode=arguments.episode,
        pictures=arguments.pictures,
        out=arguments.out,
        figures=arguments.figures,
        data=arguments.data,
    )
    print(f"Wrote {page}" + (f" and {arguments.figures}" if arguments.figures else ""))
