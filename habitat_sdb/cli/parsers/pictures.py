"""The arguments of `render`, `features` and `doctor`."""

from habitat_sdb.cli.parsers.shared import (
    Commands,
    add_command,
    add_settings,
    user_path,
    whole_number,
)


def add_commands(commands: Commands) -> None:
    sub = add_command(commands, "render", "render the 36 views at one camera position", data=False)
    sub.add_argument("scene", type=user_path, metavar="SCENE", help="a .glb, .gltf, .obj or .ply file")
    sub.add_argument("--at", type=float, nargs=3, required=True, metavar=("X", "Y", "Z"), help="in metres, with Z up")
    sub.add_argument(
        "--up",
        choices=("y", "z"),
        default="z",
        help="the file's upward axis (default: z, as in Matterport3D; most other glTF files have y)",
    )
    sub.add_argument("--out", type=user_path, required=True, metavar="FILE", help="an image (3 x 12 sheet) or .npy")
    sub.add_argument("--size", type=whole_number(8, 2048), default=224, help="each view's side (default: 224)")
    sub.add_argument("--renderer", choices=("builtin", "habitat_sim"), default="builtin")

    sub = add_command(
        commands, "features", "write a feature file that the reference codebases read; run it again to resume"
    )
    sub.add_argument("overrides", nargs="*", metavar="[EXPERIMENT] key=value", help="such as vision=clip_b32")
    sub.add_argument("--out", type=user_path, required=True, metavar="FILE", help="a .tsv or .hdf5 file")
    sub.add_argument("--scan", nargs="+", action="extend", metavar="ID", help="default: every house")

    sub = add_command(
        commands, "doctor", "report the device, renderers and versions, and check a GPU or a house's pictures"
    )
    add_settings(sub, "such as vision=clip_b32")
    sub.add_argument("--scan", metavar="ID", help="compare every source of this house's pictures")
    sub.add_argument("--out", type=user_path, metavar="FILE", help="the comparison (default: doctor_ID.png)")
