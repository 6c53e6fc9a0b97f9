"""The demo's episodes as REVERIE, SOON and RxR, each in its published layout."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from habitat_sdb.common.files import write_json, write_json_lines
from habitat_sdb.data.angles import HEADINGS, direction_of
from habitat_sdb.data.benchmarks.r2r import PathRecord
from habitat_sdb.data.benchmarks.soon import CORNERS
from habitat_sdb.data.boxes import Boxes, BoxFile
from habitat_sdb.data.generated.phrases import FIND, OBJECT_NAMES, translated
from habitat_sdb.data.houses import House

_OBJECTS_PER_ROOM = 3
_SOON_SPLITS = {"val_seen": "val_unseen_instrs", "val_unseen": "val_unseen_house", "test": "test_v2"}
_LANGUAGES = ("en-US", "hi-IN", "te-IN")


def place_objects(house: House, rng: np.random.Generator) -> list[dict[str, Boxes]]:
    """Returns three different objects for each room, in level views between the doorways."""
    views = [HEADINGS + heading for heading in range(HEADINGS) if heading % 3 == 1]
    rooms = []
    for room in range(len(house)):
        chosen = zip(
            *(rng.permutation(pool)[:_OBJECTS_PER_ROOM].tolist() for pool in (OBJECT_NAMES, views)), strict=True
        )
        objects = {}
        for number, (name, view) in enumerate(chosen):
            left, top, width, height = rng.integers((280, 160, 110, 110), (380, 280, 170, 170)).tolist()
            objects[str(_OBJECTS_PER_ROOM * room + number)] = Boxes([view], [(left, top, width, height)], name)
        rooms.append(objects)
    return rooms


def _outline(box: Boxes) -> dict[str, dict[str, float]]:
    headings, elevations = direction_of(box.rays(np.array([0, 1, 1, 0, 0.5]), np.array([0, 0, 1, 1, 0.5])))
    points = zip((*CORNERS, "center"), (headings % (2 * np.pi)).tolist(), elevations.tolist(), strict=True)
    return {name: {"heading": heading, "elevation": elevation} for name, heading, elevation in points}


def write_other_benchmarks(
    root: Path, splits: Mapping[str, Sequence[PathRecord]], boxes: BoxFile, room_of: Mapping[str, str]
) -> None:
    """Writes the splits as REVERIE, SOON and RxR. `boxes` and `room_of` are keyed by `<scan>_<viewpoint>`."""
    rng = np.random.default_rng(0)
    folder = root / "datasets"
    write_json(folder / "reverie" / "BBoxes.json", boxes)
    # A perfect detector's: every object, with no word on which is sought.
    write_json(folder / "soon" / "detections.json", boxes)
    for split, records in splits.items():
        reverie: list[dict[str, Any]] = []
        soon: list[dict[str, Any]] = []
        rxr: list[dict[str, Any]] = []
        for record in records:
            keys = [f"{record.scan}_{viewpoint}" for viewpoint in record.path]
            object_id = str(rng.choice(list(boxes[keys[-1]])))
            box = boxes[keys[-1]][object_id]
            shown = split != "test"
            texts = [f"{text} {FIND.format(box.name)}" for text in record.instructions]
            common = {"scan": record.scan, "path": record.path if shown else record.path[:1], "heading": record.heading}
            target_object = {"id": f"{record.path_id}_{object_id}", "path_id": record.path_id, "objId": int(object_id)}
            reverie.append(common | {"instructions": texts} | (target_object if shown else {"id": str(record.path_id)}))
            sightings = [{"image_id": record.path[-1], "target": _outline(box)}] if shown else []
            described = [{"full": text} for text in texts]
            soon.append(common | {"path_id": str(record.path_id), "instructions": described, "bboxes": sightings})
            for number, language in enumerate(_LANGUAGES):
                text = translated([room_of[key] for key in keys[1:]], language) if number else record.instructions[0]
                own = {"instruction_id": len(_LANGUAGES) * int(str(record.path_id)) + number, "path_id": record.path_id}
                rxr.append(common | own | {"language": language, "instruction": text})
        write_json(folder / "reverie" / f"REVERIE_{split}.json", reverie)
        write_json_lines(folder / "soon" / f"{_SOON_SPLITS.get(split, split)}_enc.jsonl", soon)
        write_json_lines(folder / "rxr" / f"rxr_{split}_guide.jsonl.gz", rxr)
