"""The arguments of `demo`, `train`, `study` and `bench`."""

from pathlib import Path

from habitat_sdb.cli.parsers.shared import (
    Commands,
    add_command,
    add_json,
    add_settings,
    user_path,
    whole_number,
)


def add_commands(commands: Commands) -> None:
    sub = add_command(commands, "demo", "train in generated houses, then score and film the agent", data=False)
    add_settings(sub)
    sub.add_argument("--out", type=user_path, default=Path("runs/demo"), metavar="RUN", help="default: runs/demo")

    sub = add_command(
        commands, "train", "train an agent, or resume its run", "EXPERIMENT", "an experiment's name or a .yaml file"
    )
    sub.add_argument("--out", type=user_path, metavar="RUN", help="default: runs/EXPERIMENT")

    sub = add_command(
        commands, "study", "run a paper's table over several seeds, or resume it", "NAME", "a study, or a .yaml file"
    )
    sub.add_argument("--scale", choices=("paper", "stand_ins", "demo"), default="paper", help="sizes and houses")
    sub.add_argument("--seeds", type=whole_number(1, 1000), default=3, metavar="N", help="default: 3")
    sub.add_argument("--arm", type=whole_number(0, 1000), metavar="I", help="only this arm, counting from 0")
    sub.add_argument("--seed", type=whole_number(0, 1000), metavar="S", help="only this seed")
    sub.add_argument("--jobs", type=whole_number(1, 1000), metavar="N", help="runs at once (default: one a GPU)")
    sub.add_argument("--out", type=user_path, metavar="DIR", help="default: runs/NAME")

    sub = add_command(commands, "bench", "time rendering, encoding, the policies and whole commands")
    sub.add_argument("names", nargs="*", metavar="NAME", help="see docs/performance.md (default: the headline rows)")
    add_json(sub)
