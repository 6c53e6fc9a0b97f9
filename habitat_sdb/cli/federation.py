"""`habitat-sdb federation init`, `serve` and `join`."""

from argparse import Namespace
from pathlib import Path

from habitat_sdb.cli.options import evaluation_changes, training_config
from habitat_sdb.cli.train import print_progress
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.configs.loading import DEFAULT_EXPERIMENT, import_plugins, load_config
from habitat_sdb.runs.folder import RunFolder


def run(arguments: Namespace) -> None:
    {"init": _init, "serve": _serve, "join": _join}[arguments.task](arguments)


def _init(arguments: Namespace) -> None:
    from habitat_sdb.deployment.credentials import make_credentials

    homes = arguments.folder / "homes"
    new = make_credentials(arguments.folder, arguments.address, arguments.house)
    print(f"Made keys for {counted(len(new), 'home')}. Move each folder of {homes} to its home, in private.")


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
    if (private := settings.get("privacy")) is not None:
        # Whatever is left to the server, it could use to undo the rest.
        given = load_config(DEFAULT_EXPERIMENT, ["trainer=federated", *arguments.overrides]).privacy
        if given.mode != "local" or not isinstance(private, dict):
            raise UserError("A home can enforce only privacy.mode=local. Set that, or leave privacy to the server.")
        settings["privacy"] = vars(given)
    join(arguments.folder, settings)
    print("The federation has finished.")
