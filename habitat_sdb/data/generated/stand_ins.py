"""Stand-in houses: meshes around the real graphs, each room dressed by its real type."""

import multiprocessing
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.data.boxes import Boxes
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.generated.builder import build_house
from habitat_sdb.data.generated.decor import ROOMS
from habitat_sdb.data.generated.tiles import write_scenes
from habitat_sdb.data.houses import House

_UNKNOWN_ROOM = "other room"


def room_types(data: DataFolder) -> dict[str, dict[str, str]]:
    """Returns each viewpoint's type of room, by scan, from ORIST's labels."""
    lines = data.labels("region_label.txt").read_text("utf-8-sig").splitlines()
    names = [line.partition(",")[2].split("/")[0].strip() for line in lines]
    file = data.labels("house_panos_gt.json")
    labels = read_json(file, dict[str, dict[str, int]])
    if any(not 0 <= label < len(names) for house in labels.values() for label in house.values()):
        raise UserError(f"{file} has a label that is not one of the {len(names)} lines of region_label.txt.")
    return {
        scan: {viewpoint: names[label] for viewpoint, label in house.items() if names[label] in ROOMS}
        for scan, house in labels.items()
    }


def write_stand_in(house: House, types: dict[str, str], boxes: list[dict[str, Boxes]] | None, root: Path) -> None:
    """Writes one house's stand-in, which depends only on its graph, room types and boxes."""
    rooms = [types.get(viewpoint, _UNKNOWN_ROOM) for viewpoint in house.viewpoints]
    rng = np.random.default_rng(zlib.crc32(house.scan.encode()))
    write_scenes(root, "stand_ins", house, build_house(house, rooms, rng), boxes)


def write_stand_ins(data: DataFolder, root: Path) -> tuple[int, bool]:
    """Writes all stand-ins. Returns their number, and whether REVERIE's boxes were there to give them objects."""
    houses = [data.house(scan) for scan in data.scans() if not data.added(scan)]
    types = room_types(data)
    boxes = {house.scan: data.boxes("reverie", house.scan) for house in houses} if data.has_boxes("reverie") else {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(write_stand_in, house, types.get(house.scan, {}), boxes.get(house.scan), root)
            for house in houses
        ]
        for job in tqdm(jobs, desc="Building stand-ins", unit="house", disable=None):
            job.result()
    return len(houses), bool(boxes)
