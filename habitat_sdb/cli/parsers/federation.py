"""The arguments of `federation` and `export`."""

from habitat_sdb.cli.parsers.shared import Commands, add_command, add_data, add_settings, user_path


def add_commands(commands: Commands) -> None:
    """Adds `federation`, with its three tasks, and `export`."""
    federation = add_command(commands, "federation", "train across separate computers, on Flower", data=False)
    tasks = federation.add_subparsers(required=True, metavar="TASK", dest="task")

    init = tasks.add_parser("init", help="make the certificate and each client's key; run it again to add clients")
    init.add_argument("folder", type=user_path, metavar="DIR")
    init.add_argument("--address", required=True, metavar="HOST:PORT", help="where clients reach the server")
    init.add_argument("--house", nargs="+", action="extend", required=True, metavar="SCAN")

    serve = tasks.add_parser("serve", help="run the SuperLink, its proxy and the rounds, or resume them")
    serve.add_argument("folder", type=user_path, metavar="DIR/server")
    serve.add_argument("experiment", metavar="EXPERIMENT")
    add_settings(serve)
    serve.add_argument("--out", type=user_path, metavar="RUN", help="default: runs/EXPERIMENT")
    serve.add_argument("--listen", metavar="HOST:PORT", help="default: the address that clients reach")
    add_data(serve)

    join = tasks.add_parser("join", help="run one client's SuperNode until the federation ends")
    join.add_argument("folder", type=user_path, metavar="DIR/homes/SCAN")
    add_settings(join, "these override the server's settings")
    add_data(join)

    summary = "write a run's model, or one house's own, to share: it holds no local paths"
    export = add_command(commands, "export", summary, data=False)
    export.add_argument("run", metavar="RUN", help="a run's folder")
    export.add_argument("--house", metavar="SCAN", help="a federation's house (default: the global model)")
    export.add_argument("--out", type=user_path, required=True, metavar="DIR")
