"""`habitat-sdb federation init`, `serve` and `join`."""

from argparse import Namespace
from pathlib import Path

from habitat_sdb.cli.options import evaluation_changes, training_config
from habitat_sdb.cli.train import print_progress
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT, import_plugins, load_config
from habitat_sdb.deployment.environment import prepare_flower
from habitat_sdb.runs.folder import RunFolder


def run(arguments: Namespace) -> None:
    """Runs the task that the arguments name."""
    prepare_flower()
    tasks = {"init": _init, "serve": _serve, "join": _join}
    tasks[arguments.task](arguments)


def _init(arguments: Namespace) -> None:
    from habitat_sdb.deployment.credentials import CLIENTS_FOLDER, make_credentials

    new_clients = make_credentials(arguments.folder, arguments.address, arguments.house)
    print(
        f"Made keys for {counted(len(new_clients), 'client')}. "
        f"Move each folder of {arguments.folder / CLIENTS_FOLDER} to its client's computer, in private."
    )


def _serve(arguments: Namespace) -> None:
    from habitat_sdb.deployment.launch import serve

    config = training_config(arguments.experiment, arguments)
    out = arguments.out or Path("runs", Path(arguments.experiment).stem)
    serve(arguments.folder, config, out, arguments.listen)
    checkpoint, trained = RunFolder(out).open("latest")
    print_progress(trained, out, checkpoint.progress)


def _join(arguments: Namespace) -> None:
    from habitat_sdb.deployment.launch import join

    settings = evaluation_changes(arguments)
    import_plugins(settings.get("plugins", []))
    if settings.get("privacy") is not None:
        # The client fixes every privacy setting, since the server could use any that it was left to undo the others.
        given = load_config(DEFAULT_EXPERIMENT, ["trainer=federated", *arguments.overrides]).privacy
        if given.mode != "local" or not isinstance(settings["privacy"], dict):
            raise UserError("A client can enforce only privacy.mode=local. Set that, or leave privacy to the server.")
        settings["privacy"] = vars(given)
    join(arguments.folder, settings)
    print("The federation has finished.")
