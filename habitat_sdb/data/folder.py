"""Where each file lies in the user's data folders."""

import dataclasses
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.datasets import layout_of, names_a_file
from habitat_sdb.data.boxes import Boxes, BoxFile, read_boxes
from habitat_sdb.data.houses import House, read_house
from habitat_sdb.data.mesh import is_generated

_SCENE_FOLDERS = {"matterport3d": "mp3d", "hm3d": "hm3d", "stand_ins": "stand_ins", "demo": "demo"}
_SCENE_REMEDIES = {
    "matterport3d": "Put Matterport3D's Habitat release there, or use stand-ins with vision.houses=stand_ins.",
    "hm3d": "Put HM3D's Habitat release there.",
    "stand_ins": "Build it with `habitat-sdb data stand-ins`.",
    "demo": "Delete the demo's folder to have it generated again.",
}
# Habitat's releases of Matterport3D and HM3D, then Matterport3D's own meshes.
_SCENE_PATTERNS = (
    *("{0}/{0}.glb", "{0}/*.basis.glb", "*/{0}/*.basis.glb", "*/*-{0}/{0}.basis.glb", "{0}/{0}.obj", "{0}/{0}.ply"),
    *("{0}/matterport_mesh/*/*.obj", "{0}/{0}/matterport_mesh/*/*.obj"),
)
_RAW_RELEASE = ("v1/scans", "Matterport3D/v1_unzip_scans", "scene_datasets/mp3d/v1/scans")
_FEATURE_FOLDERS = ("features", "img_features", "R2R/features", "REVERIE/features", "SOON/features")
# Ours first, then where DUET, EnvDrop and Habitat keep them.
_ANNOTATION_FOLDERS = {
    "r2r": ("R2R/annotations", "tasks/R2R/data", "datasets/vln/mp3d/r2r/v1", "datasets/R2R_VLNCE_v1-3"),
    "r4r": ("R4R/annotations", "R2R/annotations"),
    "reverie": ("REVERIE/annotations", "tasks/REVERIE/data"),
    "soon": ("SOON/annotations/bert_enc",),
    "rxr": ("RxR/annotations", "tasks/RxR/data"),
}
_ANNOTATION_NAMES = {
    "r2r": ("R2R_{0}.json", "R2R_{0}_enc.json", "{0}/{0}.json", "R2R_VLNCE_*_{0}.json"),
    "soon": ("{0}_enc_pseudo_obj_label.jsonl", "{0}_enc.jsonl"),
    "rxr": ("rxr_{0}_guide.jsonl", "rxr_{0}_public_guide.jsonl", "rxr_{0}_guide_dep_all.jsonl"),
}
_BOX_NAMES = {
    "reverie": ("BBoxes.json", "BBoxes.json.gz", "BBox", "REVERIE_BBox.tar.*"),
    "soon": ("detections.json", "detections.json.gz"),
}
_BOX_REMEDIES = {
    "reverie": "Download it with `habitat-sdb data fetch reverie`.",
    "soon": "Give a detector's boxes there, or the stored file as vision.objects=filtered_butd_bboxes.hdf5.",
}
_WITH_OBJECTS = ".objects"
_DATA_REMEDY = "Name the data folder with --data or HABITAT_SDB_DATA."


def configured_roots() -> list[str]:
    return [root for root in os.environ.get("HABITAT_SDB_DATA", "").split(os.pathsep) if root]


def default_roots() -> list[str]:
    return configured_roots() or ["data"]


def scene_file(houses: str, scan: str, with_objects: bool = False) -> Path:
    """A scene's place below a data folder."""
    return Path("scene_datasets", _SCENE_FOLDERS[houses], scan, f"{scan}{_WITH_OBJECTS * with_objects}.glb")


class DataFolder:
    """Looks in each root in turn, unless the config gives a location its own folder."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.roots = [Path(root).expanduser() for root in config.roots or default_roots()]
        self._houses: dict[str, House] = {}
        self._box_files: dict[str, BoxFile] = {}
        self._boxes: dict[tuple[str, str], list[dict[str, Boxes]]] = {}

    def house(self, scan: str) -> House:
        if scan not in self._houses:
            names = _plain_or_gzipped(f"{plain_name(scan)}_connectivity.json")
            self._houses[scan] = read_house(scan, _find(self._connectivity_folders(), names, _DATA_REMEDY))
        return self._houses[scan]

    def scans(self) -> list[str]:
        folders = self._connectivity_folders()
        paths = [path for folder in folders for path in folder.glob("[!.]*_connectivity.json*")]
        if not paths:
            raise UserError(f"No connectivity graphs in {' or '.join(map(str, folders))}. {_DATA_REMEDY}")
        return sorted({path.name.rpartition("_connectivity")[0] for path in paths})

    def annotations(self, dataset: str, split: str) -> Path:
        """`split` may also be a file's path, or its name among the annotations."""
        layout = layout_of(dataset)
        if names_a_file(split):
            return self.beside_annotations(dataset, split)
        patterns = _ANNOTATION_NAMES.get(layout, (layout.upper() + "_{0}.json", layout.upper() + "_{0}_enc.json"))
        names = [name for pattern in patterns for name in _plain_or_gzipped(pattern.format(plain_name(split)))]
        folders = self._annotation_folders(layout)
        there = _splits_in(folders, patterns)
        return _find(folders, names, f"The splits there are {', '.join(there)}." if there else _DATA_REMEDY)

    def beside_annotations(self, dataset: str, name: str, remedy: str = "Give its path.") -> Path:
        """A file by its path or, failing that, by its name among a benchmark's annotations."""
        if (path := Path(name).expanduser()).is_file():
            return path
        return _find(self._annotation_folders(layout_of(dataset)), [glob.escape(path.name)], remedy)

    def has_boxes(self, dataset: str) -> bool:
        folders = self._annotation_folders(dataset)
        return bool(self.config.boxes) or any(
            any(folder.glob(name)) for folder in folders for name in _BOX_NAMES[dataset]
        )

    def boxes(self, dataset: str, scan: str) -> list[dict[str, Boxes]]:
        """The objects that each viewpoint shows, by id."""
        if dataset not in self._box_files:
            given = self.config.boxes and Path(self.config.boxes).expanduser()
            path = given or _find(self._annotation_folders(dataset), _BOX_NAMES[dataset], _BOX_REMEDIES[dataset])
            self._box_files[dataset] = read_boxes(path)
        if (dataset, scan) not in self._boxes:
            file = self._box_files[dataset]
            self._boxes[dataset, scan] = [file.get(f"{scan}_{name}", {}) for name in self.house(scan).viewpoints]
        return self._boxes[dataset, scan]

    def scene(self, houses: str, scan: str, with_objects: bool = False) -> Path:
        """A generated house has a second scene, with objects in it."""
        places = [scene_file(houses, scan).parents[1], *(_RAW_RELEASE if houses == "matterport3d" else ())]
        names = [pattern.format(plain_name(scan)) for pattern in _SCENE_PATTERNS]
        if with_objects and houses in ("stand_ins", "demo"):
            names = [f"{scan}/{scene_file(houses, scan, with_objects).name}"]
        path = _find(self._folders(self.config.scenes, *places), names, _SCENE_REMEDIES[houses])
        if houses in ("matterport3d", "hm3d") and is_generated(path):
            raise UserError(f"{path} is a generated house. Set vision.houses=stand_ins, so that results say so.")
        return path

    def skyboxes(self, scan: str) -> Path:
        folders = self._folders(self.config.skyboxes, *_RAW_RELEASE, "scene_datasets/mp3d")
        # Each house's archive holds a folder of the house's name, and is often unpacked inside another.
        names = [f"{plain_name(scan)}/matterport_skybox_images", f"{scan}/{scan}/matterport_skybox_images"]
        return _find(folders, names, "Unpack Matterport3D's skybox images there, or use vision.source=mesh.")

    def features(self, name: str) -> Path:
        """A feature file by its path or, failing that, by its name in a data folder."""
        if (path := Path(name).expanduser()).is_file():
            return path
        folders = self._folders(self.config.features, *_FEATURE_FOLDERS)
        return _find(folders, [glob.escape(path.name)], "Give its path, or its folder as data.features.")

    def labels(self, name: str) -> Path:
        return _find(self._folders(self.config.labels, "labels"), _plain_or_gzipped(name), _DATA_REMEDY)

    def _connectivity_folders(self) -> list[Path]:
        return self._folders(self.config.connectivity, "connectivity", "R2R/connectivity")

    def _annotation_folders(self, layout: str) -> list[Path]:
        return self._folders(self.config.annotations, f"datasets/{layout}", *_ANNOTATION_FOLDERS.get(layout, ()))

    def _folders(self, override: str | None, *places: str | Path) -> list[Path]:
        """A root may also be DUET's checkout, which keeps everything in datasets/."""
        if override:
            return [Path(override).expanduser()]
        others = [root / inner / place for root in self.roots for inner in ("", "datasets") for place in places]
        first = [root / places[0] for root in self.roots]
        return list(dict.fromkeys([*first, *(folder for folder in others if folder.is_dir())]))


def open_data(config: DataConfig, dataset: str) -> DataFolder:
    """The user's folders and, for the demo, after them the one that is generated on first use."""
    if not dataset.startswith("demo"):
        return DataFolder(config)
    from habitat_sdb.data.generated.demo import demo_folder

    return DataFolder(dataclasses.replace(config, roots=[*config.roots, str(demo_folder())]))


def plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"{name!r} cannot name a house or split: use letters, digits, '_', '-' and '.'.")
    return name


def _plain_or_gzipped(name: str) -> list[str]:
    return [name, f"{name}.gz"]


def _splits_in(folders: Sequence[Path], patterns: Sequence[str]) -> list[str]:
    """The last part of a pattern holds the split's name."""
    splits = set()
    for pattern in patterns:
        before, _, after = pattern.rpartition("/")[2].partition("{0}")
        for path in (path for folder in folders for path in folder.glob(f"{pattern.format('*')}*")):
            name = path.name.removesuffix(".gz").removesuffix(after).removesuffix("_enc")
            splits.add(re.sub(before.replace("*", "[^_]*"), "", name, count=1))
    return sorted(splits)


def _find(folders: Sequence[Path], names: Sequence[str], remedy: str) -> Path:
    """`names` are glob patterns."""
    for folder in folders:
        for name in names:
            if found := [path for path in sorted(folder.glob(name)) if path.exists() and path.name[0] != "."]:
                return found[0]
    searched = [folder for folder in folders if folder.is_dir()] or folders[:1]
    raise UserError(f"{names[0]} is not in {' or '.join(map(str, searched))}. {remedy}")
