"""`habitat_sdb.train`."""

from pathlib import Path

from habitat_sdb.api.results import Run
from habitat_sdb.api.settings import DataFolders, config_to_train
from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.common.files import PathLike
from habitat_sdb.configs.loading import Overrides


def train(
    experiment: PathLike, overrides: Overrides = (), *, out: PathLike | None = None, data: DataFolders = None
) -> Run:
    """Trains a named experiment or a YAML file into `out` (by default runs/EXPERIMENT), or resumes the run there."""
    config = config_to_train(experiment, overrides, data)
    # PyTorch is imported after the settings are checked, so that a mistake in them is reported at once.
    from habitat_sdb.common import distributed
    from habitat_sdb.runs.folder import RunFolder
    from habitat_sdb.trainers import training

    folder = RunFolder(out or Path("runs", Path(experiment).stem))
    with distributed.process_group(), keeping_freed_memory():
        trained = training.train(config, folder)
    return Run(folder.path, trained.config, trained.progress)
