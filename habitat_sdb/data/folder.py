"""Where each file lies in the user's data folders."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import DataConfig
from habitat_sdb.data.houses import House, read_house

_SCENE_FOLDERS = {"matterport3d": "mp3d", "stand_ins": "stand_ins", "demo": "demo"}
_SCENE_REMEDIES = {
    "matterport3d": "Put Matterport3D's Habitat release there, or use stand-ins with vision.houses=stand_ins.",
    "stand_ins": "Build it with `habitat-sdb data stand-ins`.",
    "demo": "Delete the demo's folder to have it generated again.",
}
_DATA_REMEDY = "Name the data folder with --data or HABITAT_SDB_DATA."


def configured_roots() -> list[str]:
    return [root for root in os.environ.get("HABITAT_SDB_DATA", "").split(os.pathsep) if root]


def default_roots() -> list[str]:
    return configured_roots() or ["data"]


def scene_file(houses: str, scan: str) -> Path:
    """A scene's place below a data folder."""
    return Path("scene_datasets", _SCENE_FOLDERS[houses], scan, f"{scan}.glb")


class DataFolder:
    """Looks in each root in turn, unless the config gives a location its own folder."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.roots = [Path(root).expanduser() for root in config.roots or default_roots()]
        self._houses: dict[str, House] = {}

    def house(self, scan: str) -> House:
        if scan not in self._houses:
            names = _plain_or_gzipped(f"{_plain_name(scan)}_connectivity.json")
            self._houses[scan] = read_house(scan, _find(self._connectivity_folders(), names, _DATA_REMEDY))
        return self._houses[scan]

    def scans(self) -> list[str]:
        folders = self._connectivity_folders()
        paths = [path for folder in folders for path in folder.glob("[!.]*_connectivity.json*")]
        if not paths:
            raise UserError(f"No connectivity graphs in {' or '.join(map(str, folders))}. {_DATA_REMEDY}")
        return sorted({path.name.rpartition("_connectivity")[0] for path in paths})

    def annotations(self, dataset: str, split: str) -> Path:
        folders = self._folders(self.config.annotations, f"datasets/{dataset}")
        stem = f"{dataset.upper()}_{_plain_name(split)}"
        names = [*_plain_or_gzipped(f"{stem}.json"), *_plain_or_gzipped(f"{stem}_enc.json")]
        return _find(folders, names, f"Check the split's name. {_DATA_REMEDY}")

    def scene(self, houses: str, scan: str) -> Path:
        folders = self._folders(self.config.scenes, scene_file(houses, scan).parents[1])
        return _find(folders, [f"{scan}/{scan}.glb"], _SCENE_REMEDIES[houses])

    def labels(self, name: str) -> Path:
        return _find(self._folders(self.config.labels, "labels"), _plain_or_gzipped(name), _DATA_REMEDY)

    def _connectivity_folders(self) -> list[Path]:
        return self._folders(self.config.connectivity, "connectivity")

    def _folders(self, override: str | None, below_root: str | Path) -> list[Path]:
        return [Path(override).expanduser()] if override else [root / below_root for root in self.roots]


def open_data(config: DataConfig, dataset: str) -> DataFolder:
    """The user's folders or, for the demo, the one that is generated on first use."""
    if dataset != "demo":
        return DataFolder(config)
    from habitat_sdb.data.generated.demo import demo_folder

    return DataFolder(DataConfig(roots=[str(demo_folder())]))


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"{name!r} cannot name a house or split: use letters, digits, '_', '-' and '.'.")
    return name


def _plain_or_gzipped(name: str) -> list[str]:
    return [name, f"{name}.gz"]


def _find(folders: Sequence[Path], names: Sequence[str], remedy: str) -> Path:
    for folder in folders:
        for name in names:
            if (folder / name).is_file():
                return folder / name
    raise UserError(f"{names[0]} is not in {' or '.join(map(str, folders))}. {remedy}")
