"""Where each file lies in the user's data folders."""

import dataclasses
import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.datasets import REGISTERED, is_demo, layout_of, names_a_file
from habitat_sdb.data.boxes import Boxes, BoxFile, read_boxes
from habitat_sdb.data.houses import House, read_house
from habitat_sdb.data.mesh import is_generated

_SCANNED = ("matterport3d", "hm3d", "gibson")
_SCENE_FOLDERS = {"matterport3d": "mp3d"}
_SCENE_REMEDIES = {
    "matterport3d": "Put Matterport3D's Habitat release there, or use stand-ins with vision.houses=stand_ins.",
    "hm3d": "Put HM3D's Habitat release there.",
    "gibson": "Put Gibson's Habitat release there.",
    "mixed": "Put the Habitat releases in scene_datasets/mp3d, scene_datasets/hm3d and scene_datasets/gibson.",
    "stand_ins": "Build it with `habitat-sdb data stand-ins`.",
    "demo": "A demo agent knows only the demo's houses and added ones. If it is one of the demo's, delete that folder.",
}
# Habitat's releases of Matterport3D, Gibson and HM3D come first, and then Matterport3D's own meshes.
_SCENE_PATTERNS = (
    "{0}/{0}.glb",
    "{0}.glb",
    "{0}/*.basis.glb",
    "*/{0}/*.basis.glb",
    "*/*-{0}/{0}.basis.glb",
    "{0}/{0}.obj",
    "{0}/{0}.ply",
    "{0}/matterport_mesh/*/*.obj",
    "{0}/{0}/matterport_mesh/*/*.obj",
)
_RAW_RELEASE = ("v1/scans", "Matterport3D/v1_unzip_scans", "scene_datasets/mp3d/v1/scans")
_OTHER_SCENE_FOLDERS = {"matterport3d": (*_RAW_RELEASE, "v1/tasks/mp3d", "scene_datasets/mp3d_example")}
_FEATURE_FOLDERS = ("features", "img_features", "R2R/features", "REVERIE/features", "SOON/features")
# After datasets/NAME, these are where DUET, EnvDrop, GOAT, HAMT, NavGPT-2, Habitat and VLN-CE keep annotations.
_ANNOTATION_FOLDERS = {
    "r2r": (
        "R2R/annotations",
        "tasks/R2R/data",
        "vln/mp3d/r2r/v1",
        "R2R_VLNCE_*",
        "R2R/annotations/pretrain_map",
        "NavGPT-Instruct",
    ),
    "r4r": ("R4R/annotations", "R2R/annotations"),
    "reverie": ("REVERIE/annotations", "tasks/REVERIE/data", "REVERIE/annotations/pretrain"),
    "soon": ("SOON/annotations/bert_enc",),
    "rxr": ("RxR/annotations", "tasks/RxR/data", "R2R/annotations/RxR", "R2R/annotations"),
}
# A file of token ids has one of these endings, and holds the instructions' text too.
_ENCODED = ("_enc", "_roberta_enc", "_enc_xlmr")
_ANNOTATION_NAMES = {
    "soon": ("{0}_enc_pseudo_obj_label.jsonl", "{0}_enc.jsonl"),
    "rxr": tuple(
        f"rxr_{{0}}_{ending}.jsonl"
        for ending in ("guide", "public_guide", "guide_dep_all", "guide_enc_xlmr", "public_guide_enc_xlmr")
    ),
}
_HABITAT_NAMES = ("{0}/{0}.json", "R2R_VLNCE_*_{0}.json")
# The splits that the leaderboards score, where they are not called `test`.
_TEST_SPLITS = {"rxr": "test_standard", "soon": "test_v2"}
_BOX_NAMES = {
    "reverie": ("BBoxes.json", "BBoxes.json.gz", "BBox", "REVERIE_BBox.tar.*"),
    "soon": ("detections.json", "detections.json.gz"),
}
_BOX_REMEDIES = {
    "reverie": "Download it with `habitat-sdb data fetch reverie`.",
    "soon": "Give a detector's boxes there, or the stored file as vision.objects=filtered_butd_bboxes.hdf5.",
}
_BACKUP_ENDINGS = (".bak", ".backup", ".old", ".orig", ".tmp", ".swp", "~")
ADDED_EPISODES = Path("datasets", "added")
_WITH_OBJECTS = ".objects"
_DATA_REMEDY = "Name the data folder with --data or HABITAT_SDB_DATA."


def configured_roots() -> list[str]:
    """Returns the data folders that HABITAT_SDB_DATA names."""
    return [root for root in os.environ.get("HABITAT_SDB_DATA", "").split(os.pathsep) if root]


def default_roots() -> list[str]:
    """Returns the data folders to use when none is given."""
    return configured_roots() or ["data"]


def scene_file(houses: str, scan: str, with_objects: bool = False) -> Path:
    """Returns a scene's place below a data folder."""
    name = f"{scan}{_WITH_OBJECTS}.glb" if with_objects else f"{scan}.glb"
    return _scene_folder(houses) / scan / name


class DataFolder:
    """Looks in each root in turn, unless the config gives a location its own folder."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.roots = [Path(root).expanduser() for root in config.roots or default_roots()]
        self._houses: dict[str, House] = {}
        self._box_files: dict[str, BoxFile] = {}
        self._boxes: dict[tuple[str, str], list[dict[str, Boxes]]] = {}

    def house(self, scan: str) -> House:
        """Returns a house's navigation graph, which is read once."""
        if scan not in self._houses:
            names = _plain_or_gzipped(f"{plain_name(scan)}_connectivity.json")
            added = self.added(scan)
            folders = [added.parents[2] / "connectivity"] if added else self._connectivity_folders()
            self._houses[scan] = read_house(scan, _find(folders, names, _DATA_REMEDY))
        return self._houses[scan]

    def added(self, scan: str) -> Path | None:
        """Returns the folder of a house that `data add-scan` added, or None for any other house."""
        files = (root / scene_file("added", plain_name(scan)) for root in self.roots)
        return next((file.parent for file in files if os.path.isfile(file)), None)

    def scans(self) -> list[str]:
        """Returns the ids of all houses that have a graph, in order."""
        folders = self._connectivity_folders()
        paths = [path for folder in folders for path in folder.glob("[!.]*_connectivity.json*")]
        if not paths:
            raise UserError(f"No connectivity graphs in {' or '.join(map(str, folders))}. {_DATA_REMEDY}")
        return sorted({path.name.rpartition("_connectivity")[0] for path in paths})

    def annotations(self, dataset: str, split: str) -> Path:
        """Returns a split's file. `split` may also be a file's path, or its name among the annotations."""
        if names_a_file(split):
            return self.beside_annotations(dataset, split)
        layout = layout_of(dataset)
        if plain_name(split).endswith(("_train", "_val")):
            for root in self.roots:
                file = root / ADDED_EPISODES / f"{split}.json"
                if os.path.isfile(file):
                    return file
        patterns = _annotation_names(dataset)
        splits = [_TEST_SPLITS.get(layout, split), split] if split == "test" else [split]
        names = [name for own in splits for pattern in patterns for name in _plain_or_gzipped(pattern.format(own))]
        folders = self._annotation_folders(dataset)
        there = _splits_in(folders, patterns)
        file = _find(folders, names, f"The splits there are {', '.join(there)}." if there else _DATA_REMEDY)
        # Names without a wildcard are listed in order of preference. Nothing ranks a wildcard's matches.
        rivals = [path for name in names if "*" in name for path in _matches(file.parent, name)]
        return _the_one_meant(split, rivals) if file in rivals else file

    def beside_annotations(self, dataset: str, name: str, remedy: str = "Give its path.") -> Path:
        """Returns a file by its path or, failing that, by its name among a benchmark's annotations."""
        path = Path(name).expanduser()
        if path.is_file():
            return path
        return _find(self._annotation_folders(dataset), _plain_or_gzipped(glob.escape(path.name)), remedy)

    def has_boxes(self, dataset: str) -> bool:
        """Returns whether the boxes of REVERIE's or SOON's objects are to be had."""
        folders = self._annotation_folders(dataset)
        return bool(self.config.boxes) or any(
            any(folder.glob(name)) for folder in folders for name in _BOX_NAMES[dataset]
        )

    def box_file(self, dataset: str) -> Path:
        """Returns the file, archive or folder that holds the boxes of REVERIE's or SOON's objects."""
        if self.config.boxes:
            return Path(self.config.boxes).expanduser()
        return _find(self._annotation_folders(dataset), _BOX_NAMES[dataset], _BOX_REMEDIES[dataset])

    def boxes(self, dataset: str, scan: str) -> list[dict[str, Boxes]]:
        """Returns the objects that each of a house's viewpoints shows, by id."""
        if dataset not in self._box_files:
            self._box_files[dataset] = read_boxes(self.box_file(dataset))
        if (dataset, scan) not in self._boxes:
            file = self._box_files[dataset]
            self._boxes[dataset, scan] = [file.get(f"{scan}_{name}", {}) for name in self.house(scan).viewpoints]
        return self._boxes[dataset, scan]

    def scene(self, houses: str, scan: str, with_objects: bool = False) -> Path:
        """Returns a house's mesh file. A generated house has a second one, with objects in it."""
        added = self.added(scan)
        if added:
            return added / f"{scan}.glb"
        if houses == "added":
            roots = " or ".join(map(str, self.roots))
            raise UserError(f"{scan} is not an added house in {roots}. Add it with `habitat-sdb data add-scan`.")
        kinds = _SCANNED if houses == "mixed" else (houses,)
        places = [place for kind in kinds for place in (_scene_folder(kind), *_OTHER_SCENE_FOLDERS.get(kind, ()))]
        names = [pattern.format(scan) for pattern in _SCENE_PATTERNS]
        generated = houses in ("stand_ins", "demo")
        if with_objects and generated:
            names = [f"{scan}/{scene_file(houses, scan, with_objects).name}"]
        path = _find(self._folders(self.config.scenes, *places), names, _SCENE_REMEDIES[houses])
        if not generated and is_generated(path):
            raise UserError(f"{path} is a generated house. Set vision.houses=stand_ins, so that results say so.")
        return path

    def skyboxes(self, scan: str) -> Path:
        """Returns the folder of a house's skybox photographs."""
        folders = self._folders(self.config.skyboxes, *_RAW_RELEASE, "scene_datasets/mp3d")
        # Each house's archive holds a folder of the house's name, and is often unpacked inside another.
        names = [f"{plain_name(scan)}/matterport_skybox_images", f"{scan}/{scan}/matterport_skybox_images"]
        return _find(folders, names, "Unpack Matterport3D's skybox images there, or use vision.source=mesh.")

    def features(self, name: str) -> Path:
        """Returns a feature file by its path or, failing that, by its name in a data folder."""
        path = Path(name).expanduser()
        if not path.exists():
            folders = self._folders(self.config.features, *_FEATURE_FOLDERS)
            path = _find(folders, [glob.escape(path.name)], "Give its path, or its folder as data.features.")
        # An LMDB store is a folder, and all its content is in this file.
        return _find([path], ["data.mdb"], "Is it an LMDB store?") if path.is_dir() else path

    def labels(self, name: str) -> Path:
        """Returns one of the files of room types."""
        return _find(self._folders(self.config.labels, "labels"), _plain_or_gzipped(name), _DATA_REMEDY)

    def _connectivity_folders(self) -> list[Path]:
        return self._folders(self.config.connectivity, "connectivity", "R2R/connectivity", "R2R/connectivit*")

    def _annotation_folders(self, dataset: str) -> list[Path]:
        name = dataset.removeprefix("demo_")
        return self._folders(self.config.annotations, f"datasets/{name}", *_ANNOTATION_FOLDERS.get(name, ()))

    def _folders(self, override: str | None, *places: str | Path) -> list[Path]:
        """Returns the folders to search. A root may also be a codebase's checkout, which keeps them in datasets/."""
        if override:
            return [Path(override).expanduser()]
        folders = []
        for root in self.roots:
            bases = root, root / "datasets"
            # Of several releases, the newest comes first.
            others = [folder for base in bases for place in places for folder in sorted(base.glob(str(place)))[::-1]]
            folders += [root / places[0], *filter(Path.is_dir, others)]
        return list(dict.fromkeys(folders))


def open_data(config: DataConfig, dataset: str) -> DataFolder:
    """Returns the user's folders and, for the demo, after them the one that is generated on first use."""
    if not is_demo(dataset):
        return DataFolder(config)
    from habitat_sdb.data.generated.demo import demo_folder

    return DataFolder(dataclasses.replace(config, roots=[*config.roots, str(demo_folder())]))


def plain_name(name: str) -> str:
    """Returns a house's or split's name, after refusing one that could lead out of its folder."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"{name!r} cannot name a house or split: use letters, digits, '_', '-' and '.'.")
    return name


def _scene_folder(houses: str) -> Path:
    return Path("scene_datasets", _SCENE_FOLDERS.get(houses, houses))


def _annotation_names(dataset: str) -> tuple[str, ...]:
    """Returns the patterns of a benchmark's file names, with {0} for the split."""
    if dataset in REGISTERED:
        return "{0}.*", f"{dataset}_{{0}}.*", f"{dataset.upper()}_{{0}}.*"
    layout = layout_of(dataset)
    usual = tuple(f"{layout.upper()}_{{0}}{ending}.json" for ending in ("", *_ENCODED))
    return (*usual, *_HABITAT_NAMES) if layout == "r2r" else _ANNOTATION_NAMES.get(layout, usual)


def _plain_or_gzipped(name: str) -> list[str]:
    return [name, f"{name}.gz"]


def _splits_in(folders: Sequence[Path], patterns: Sequence[str]) -> list[str]:
    """Returns the splits that have a file there. Of a name that fits several patterns, the shortest reading counts."""
    readings: defaultdict[Path, list[str]] = defaultdict(list)
    for pattern in patterns:
        form = re.escape(pattern.rpartition("/")[2]).replace(r"\{0\}", "([^.]+)").replace(r"\*", "[^_]*")
        for folder in folders:
            for path in folder.glob(f"{pattern.format('*').rstrip('*')}*"):
                match = re.fullmatch(form, path.name.removesuffix(".gz"))
                if match:
                    readings[path].append(match[1])
    return sorted({min(splits, key=len) for splits in readings.values()})


def _matches(folder: Path, name: str) -> list[Path]:
    """Returns the files that fit a glob pattern, but for hidden ones and the backups that a last wildcard takes in."""
    backups = _BACKUP_ENDINGS if name.removesuffix(".gz").endswith("*") else ()
    paths = (path for path in sorted(folder.glob(name)) if path.exists() and not path.name.startswith("."))
    return [path for path in paths if not path.name.lower().removesuffix(".gz").endswith(backups)]


def _the_one_meant(split: str, files: Sequence[Path]) -> Path:
    """Returns the only file that can be a split's. One with a further word, as in SPLIT.copy.json, gives way."""
    # A plain file sorts before its gzipped copy, and so replaces it here.
    by_name = {file.name.removesuffix(".gz"): file for file in sorted(files, reverse=True)}
    exact = [file for name, file in by_name.items() if Path(name).stem.endswith(split)]
    meant = sorted(exact or by_name.values())
    if len(meant) > 1:
        names = name_a_few(file.name for file in meant)
        raise UserError(f"{meant[0].parent} has several files for the split {split}: {names}. Keep only one there.")
    return meant[0]


def _find(folders: Sequence[Path], names: Sequence[str], remedy: str) -> Path:
    """Returns the first file in the first folder that has one. `names` are glob patterns."""
    for folder in folders:
        for name in names:
            for path in _matches(folder, name):
                return path
    searched = [folder for folder in folders if folder.is_dir()] or folders[:1]
    raise UserError(f"{names[0]} is not in {' or '.join(map(str, searched))}. {remedy}")
