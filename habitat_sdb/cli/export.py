"""`habitat-sdb export`."""

from argparse import Namespace

from habitat_sdb.api.exporting import export


def run(arguments: Namespace) -> None:
    exported = export(arguments.run, arguments.out, house=arguments.house)
    print(f"Wrote {arguments.house}'s model to {exported}" if arguments.house else f"Wrote {exported}")
    if exported.progress.unfinished:
        print(f"{arguments.run} is {exported.progress.unfinished}.")
