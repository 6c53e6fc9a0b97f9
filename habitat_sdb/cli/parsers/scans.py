"""The arguments of `data add-scan` and `adapt`."""

from habitat_sdb.cli.parsers.shared import Commands, add_command, add_json, user_path
from habitat_sdb.scans import SPACING_M, UP_AXES


def add_scan_task(tasks: Commands) -> None:
    """Adds `add-scan` to the tasks of `data`."""
    sub = add_command(tasks, "add-scan", "make a house of your own mesh, in the last data folder")
    sub.set_defaults(command="add_scan")
    sub.add_argument("mesh", type=user_path, metavar="MESH", help="a .glb, .gltf, .obj or .ply file")
    sub.add_argument("--name", required=True, metavar="ID", help="what to call the house")
    sub.add_argument("--up", choices=UP_AXES, help="the mesh's upward axis, as in --up y or --up=-y (default: found)")
    sub.add_argument("--scale", type=float, metavar="METRES_PER_UNIT", help="0.01 for centimetres (default: metres)")
    about = f"between viewpoints; match the agent's training (default: {SPACING_M}, as in Matterport3D)"
    sub.add_argument("--spacing", type=float, default=SPACING_M, metavar="METRES", help=about)
    sub.add_argument("--replace", action="store_true", help="replace a house of this name from another mesh")


def add_commands(commands: Commands) -> None:
    sub = add_command(
        commands, "adapt", "fine-tune an agent in a house, with no annotator", "RUN", "a run or checkpoint"
    )
    sub.add_argument("--scan", action="append", required=True, metavar="ID", help="the house; repeat for several")
    sub.add_argument("--out", type=user_path, required=True, metavar="RUN2", help="the adapted run")
    sub.add_argument(
        "--speaker", type=user_path, metavar="RUN", help="describe paths by this speaker, not by templates"
    )
    sub.add_argument("--no-mix", action="store_true", help="leave out the episodes that the agent was trained on")
    add_json(sub)
