"""`habitat-sdb train`."""

from argparse import Namespace
from pathlib import Path

from habitat_sdb.api.training import train
from habitat_sdb.cli.options import is_first_process
from habitat_sdb.common.errors import counted
from habitat_sdb.configs.schema import Config
from habitat_sdb.reports.tables import picture_label, print_scores, split_rows
from habitat_sdb.runs.progress import Progress


def run(arguments: Namespace) -> None:
    trained = train(arguments.experiment, arguments.overrides, out=arguments.out, data=arguments.data)
    if is_first_process():
        print_progress(trained.config, trained.path, trained.progress)


def print_progress(config: Config, path: Path, progress: Progress) -> None:
    """Prints a run's last scores and, for a federation, its personal models and its privacy."""
    federated = progress.is_federation
    length = counted(progress.step, progress.unit)
    if federated:
        length += f" of {config.federated.method}"
    print(f"{path} after {length} ({picture_label(config.vision)})")
    rows: dict = {}
    for split, scores in progress.scores.items():
        rows |= split_rows(split, scores, progress.by_house.get(split, {}))
    if rows:
        print_scores(rows)
    if federated:
        reached = f"reached in round {progress.target_round}" if progress.target_round else "not reached"
        if progress.kind != "deployed":
            print(f"Personal models in {counted(len(progress.personal), 'house')}; the global model serves elsewhere.")
        if progress.epsilon is not None:
            print(f"Privacy ({config.privacy.mode}): epsilon {progress.epsilon:.3g} at delta {config.privacy.delta:g}.")
        if progress.epsilon is not None and config.train.init:
            print(
                f"That covers these rounds alone. Whatever {config.train.init} was trained on is NOT protected by it."
            )
        print(f"federated.target_loss={config.federated.target_loss:g} was {reached}.")
