"""`habitat-sdb export`."""

from argparse import Namespace

import torch

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.runs.checkpoint import save_checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Progress


def run(arguments: Namespace) -> None:
    checkpoint, config = RunFolder(arguments.run).open("latest")
    model = checkpoint.model(config, torch.device("cpu"))
    out = RunFolder(arguments.out)
    if not (model.personal and arguments.house in model.personal.houses):
        houses = name_a_few(sorted(model.personal.houses)) if model.personal else "none"
        raise UserError(f"{arguments.run} has no model of {arguments.house}'s own. Houses that have one: {houses}.")
    if out.path.exists() and (out.path.is_file() or any(out.path.iterdir())):
        raise UserError(f"{out.path} is not empty. Choose another --out.")
    model.enter(arguments.house)
    # Nothing of the other houses goes with it, not even their names.
    config = config.with_changes({"federated.clients": [arguments.house]})
    progress = Progress("exported", checkpoint.progress.step, house=arguments.house, unfinished=checkpoint.unfinished)
    save_checkpoint(out.checkpoint_path("best"), model._replace(config=config), progress)
    out.write_configs(config)
    print(f"Wrote {arguments.house}'s model to {out.path}")
    if checkpoint.unfinished:
        print(f"{arguments.run} is {checkpoint.unfinished}.")
