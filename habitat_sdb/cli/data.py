"""`habitat-sdb data stand-ins`."""

from argparse import Namespace

from habitat_sdb.configs.schema import DataConfig
from habitat_sdb.data.folder import DataFolder, scene_file
from habitat_sdb.data.generated.stand_ins import write_stand_ins


def run(arguments: Namespace) -> None:
    data = DataFolder(DataConfig(roots=arguments.data or []))
    root = arguments.out or data.roots[-1]
    count = write_stand_ins(data, root)
    print(f"Wrote {count} stand-in houses to {root / scene_file('stand_ins', 'any').parents[1]}.")
    print("Use them with vision.houses=stand_ins" + ("." if root in data.roots else f" and a further --data {root}."))
