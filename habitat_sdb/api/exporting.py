"""`habitat_sdb.export`."""

import torch

from habitat_sdb.api.results import Run
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.files import PathLike
from habitat_sdb.runs.changes import trained_config
from habitat_sdb.runs.checkpoint import save_checkpoint
from habitat_sdb.runs.folder import EXPORTED, RunFolder
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.sharing import without_local_paths


def export(run: PathLike, out: PathLike, *, house: str | None = None) -> Run:
    """Writes a run's default weights as a run of their own, with no optimiser state and no local paths.

    From a federation, that is the global model or, with `house`, that client's own.
    """
    checkpoint = RunFolder.to_evaluate(run).checkpoint()
    if checkpoint.progress.kind == "released":
        raise UserError(f"{run} is a released checkpoint, which can be shared as it is.")
    config = trained_config(checkpoint)
    target = RunFolder(out)
    if target.path.exists() and (target.path.is_file() or any(target.path.iterdir())):
        raise UserError(f"{target.path} is not empty. Choose another --out.")
    model = checkpoint.model(config, torch.device("cpu"))
    if house:
        if not (model.personal and house in model.personal.houses):
            houses = name_a_few(sorted(model.personal.houses)) if model.personal else "none"
            raise UserError(f"{run} has no model of {house}'s own. Houses that have one: {houses}.")
        model.enter(house)
    # Nothing of the other clients goes with it, not even their names.
    config = without_local_paths(
        config.with_changes({"federated.clients": [house] if house else [], "train.init": None})
    )
    trained = checkpoint.progress
    progress = Progress("exported", trained.step, best=trained.chosen_by, house=house, unfinished=checkpoint.unfinished)
    save_checkpoint(target.checkpoint_path("best"), model._replace(config=config), progress)
    target.write_configs(config)
    (target.path / EXPORTED).touch()
    return Run(target.path, config, progress)
