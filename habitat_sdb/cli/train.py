"""`habitat-sdb train`."""

from argparse import Namespace
from pathlib import Path

from habitat_sdb.cli.options import experiment_config
from habitat_sdb.reports.tables import HOUSE_LABELS, print_scores


def run(arguments: Namespace) -> None:
    config = experiment_config(arguments.experiment, arguments)
    # Imported after the settings are checked, so that a mistake in them is reported at once.
    from habitat_sdb.runs.folder import RunFolder
    from habitat_sdb.trainers.central import CentralTrainer

    folder = RunFolder(arguments.out or Path("runs", Path(arguments.experiment).stem))
    progress = CentralTrainer(config, folder).train()
    print(f"{folder.path} after {progress['step']:,} iterations ({HOUSE_LABELS[config.vision.houses]})")
    if progress["scores"]:
        print_scores(progress["scores"])
