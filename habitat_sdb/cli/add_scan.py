"""`habitat-sdb data add-scan`."""

from argparse import Namespace

from habitat_sdb.api.scans import add_scan


def run(arguments: Namespace) -> None:
    scan = add_scan(
        arguments.mesh,
        arguments.name,
        data=arguments.data,
        up=arguments.up,
        scale=arguments.scale,
        spacing=arguments.spacing,
        replace=arguments.replace,
    )
    print(*scan.notes, sep="\n")
    print(f"Graph: {scan.connectivity}")
    print(f"Plans to check: {', '.join(map(str, scan.plans))}")
    print(f"To name rooms or mend the graph, edit {scan.edits} and run this again.")
