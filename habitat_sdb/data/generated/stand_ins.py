"""Stand-in houses: meshes around the real graphs, each room dressed by its real type."""

import multiprocessing
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json
from habitat_sdb.data.folder import DataFolder, scene_file
from habitat_sdb.data.generated.builder import build_house
from habitat_sdb.data.generated.decor import ROOMS
from habitat_sdb.data.glb_writer import write_glb
from habitat_sdb.data.houses import House

_UNKNOWN_ROOM = "other room"


def room_types(data: DataFolder) -> dict[str, dict[str, str]]:
    """Each viewpoint's type of room, by scan, from ORIST's labels."""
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


def write_stand_in(house: House, types: dict[str, str], root: Path) -> None:
    rooms = [types.get(viewpoint, _UNKNOWN_ROOM) for viewpoint in house.viewpoints]
    rng = np.random.default_rng(zlib.crc32(house.scan.encode()))
    write_glb(root / scene_file("stand_ins", house.scan), build_house(house, rooms, rng))


def write_stand_ins(data: DataFolder, root: Path) -> int:
    """Returns the number of houses written."""
    houses, types = [data.house(scan) for scan in data.scans()], room_types(data)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(write_stand_in, house, types.get(house.scan, {}), root) for house in houses]
        for job in tqdm(jobs, desc="Building stand-ins", unit="house", disable=None):
            job.result()
    return len(houses)
