"""Each command from end to end: small, in the demo's houses, and large, on all of R2R in stand-in houses.

They run in order from an empty cache, so `features` renders and the later ones find its work.
"""

from collections.abc import Iterator
from typing import NamedTuple

from habitat_sdb.bench.measuring import Result
from habitat_sdb.bench.processes import workspace
from habitat_sdb.bench.rooms import rooms_file
from habitat_sdb.configs.schema import Config


class Size(NamedTuple):
    """The experiments and amounts that the commands are timed with."""

    central: str
    federated: str
    pictures: str
    dataset: str
    scan: str  # a training house
    unseen_scan: str
    scale: str
    iterations: int
    triangles: int
    video: str
    clients: int


SIZES = {
    "small": Size("demo", "demo_pfednavi", "demo", "demo", "demo00", "demo24", "demo", 10, 10_000, "640x360", 3),
    "large": Size(
        *(
            "duet_sdb_r2r_small",
            "pfednavi_r2r_small",
            "stand_ins_small",
            "r2r",
            "17DRP5sb8fy",
            "2azQ1b91cZZ",
            "stand_ins",
        ),
        iterations=100,
        triangles=1_000_000,
        video="1920x1080",
        clients=1000,
    ),
}


def command_lines(size: Size) -> dict[str, str]:
    """Returns what follows `python -m` in each timed command, by name."""
    length = f"train.iterations={size.iterations}"
    clients = " ".join(f"home{n}" for n in range(size.clients))
    lines = {
        "help": "--help",
        **({"stand_ins": "data stand-ins"} if size.scale == "stand_ins" else {}),
        "data_check": f"data check {size.central}",
        "doctor": f"doctor --scan {size.scan} benchmark={size.dataset} vision={size.pictures}",
        "render": "render scene.glb --at 2.5 2 1.5 --out sheet.jpg",
        "features": f"features {size.central} --out features.hdf5",
        "train": f"train {size.central} {length} --out run",
        "train_habitat": f"train {size.central} {length} train.runner=habitat --out other",
        "eval": "eval run",
        "eval_habitat": "eval run --runner habitat",
        "score": f"score run/predictions/val_unseen.json --dataset {size.dataset} --split val_unseen",
        "video": f"video run --size {size.video}",
        "navigate": f"navigate run stop --scan {size.unseen_scan}",
        "adapt": f"adapt run --scan {size.unseen_scan} {length} --out adapted",
        "report": "report run other",
        "train_federated": f"train {size.federated} federated.rounds=2 federated.participation=1 "
        "federated.local_epochs=0.2 --out federated",
        "export": f"export federated --house {size.scan} --out home",
        "study": f"study sdb_table2 train.init=null {length} --scale {size.scale} --seeds 1",
        "federation_init": f"federation init keys --address 127.0.0.1:9443 --house {clients}",
    }
    return {name: f"habitat_sdb {line}" for name, line in lines.items()} | {
        "baselines": f"habitat_sdb.run --config-name={size.central} {length} habitat_baselines.checkpoint_folder=hb"
    }


def time_commands(config: Config, size: str) -> Iterator[tuple[str, Result]]:
    """Yields each command's time and peak memory."""
    with workspace(config) as space:
        (space.folder / "scene.glb").symlink_to(rooms_file(SIZES[size].triangles).absolute())
        for name, line in command_lines(SIZES[size]).items():
            yield from space.run(line.split()).results(f"{name}_{size}")
        if size == "large":
            # The paper's models. A run opens its log just before its first step.
            start = ["habitat_sdb", "train", "duet_sdb_r2r", "vision.houses=stand_ins", "--out", "paper"]
            yield from space.run(start, until="paper/metrics.jsonl").results("first_step_large")
