"""The arguments of `federation` and `export`."""

from habitat_sdb.cli.parsers.shared import (
    Commands,
    add_command,
    add_data,
    add_settings,
    user_path,
)


def add_commands(commands: Commands) -> None:
    tasks = add_command(
        commands, "federation", "train across separate computers, on Flower", data=False
    ).add_subparsers(required=True, metavar="TASK", dest="task")
    sub = tasks.add_parser("init", help="make the certificate and each home's key; run it again to add homes")
    sub.add_argument("folder", type=user_path, metavar="DIR")
    sub.add_argument("--address", required=True, metavar="HOST:PORT", help="where homes reach the server")
    sub.add_argument("--house", nargs="+", action="extend", required=True, metavar="SCAN")
    sub = tasks.add_parser("serve", help="run the SuperLink, its proxy and the rounds, or resume them")
    sub.add_argument("folder", type=user_path, metavar="DIR/server")
    sub.add_argument("experiment", metavar="EXPERIMENT")
    add_settings(sub)
    sub.add_argument("--out", type=user_path, metavar="RUN", help="default: runs/EXPERIMENT")
    sub.add_argument("--listen", metavar="HOST:PORT", help="default: the address that homes reach")
    add_data(sub)
    sub = tasks.add_parser("join", help="run one home's SuperNode until the federation ends")
    sub.add_argument("folder", type=user_path, metavar="DIR/homes/SCAN")
    add_settings(sub, "these beat the server's settings")
    add_data(sub)

    sub = add_command(commands, "export", "write one house's personal model as a run of its own", data=False)
    sub.add_argument("run", metavar="RUN", help="a federated run's folder")
    sub.add_argument("--house", required=True, metavar="SCAN")
    sub.add_argument("--out", type=user_path, required=True, metavar="DIR")
