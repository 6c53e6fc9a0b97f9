"""The objects at each viewpoint, from a stored file or cropped live. Shapes: B episodes, O objects, X all, D width."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.transfer import upload
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data import boxes
from habitat_sdb.data.angles import wrap
from habitat_sdb.data.categories import Categories
from habitat_sdb.data.episodes import PredictedObject, Target, is_inside
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision import cache
from habitat_sdb.vision.cameras import focal_length
from habitat_sdb.vision.feature_files import HDF5_ERRORS, open_hdf5, own_dataset
from habitat_sdb.vision.lmdb_features import objects_as_hdf5
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.rays import Rays
from habitat_sdb.vision.sources.base import CameraPose
from habitat_sdb.vision.stored import width_without_logits

NO_OBJECT = -1
_SOON_PICTURE = 600
_MAX_CROP = 224
_MIN_PIXELS_PER_RADIAN = 100


def _categories(vision: VisionConfig, data: DataFolder, names: Iterable[str]) -> list[int] | None:
    if not vision.object_names:
        return None
    remedy = "Put Matterport3D's file there, or set vision.object_names=null."
    return list(map(Categories(data.beside_annotations("r2r", vision.object_names, remedy)), names))


class _ObjectTable:
    """Holds a row for each object, fetched a node at a time and then kept on the device. Row 0 is the padding."""

    def __init__(self, count_N: np.ndarray, width: int, fetch: Callable[[int], Tensor], device: torch.device) -> None:
        self.first_N = 1 + np.cumsum(count_N) - count_N
        self.values_XD = torch.zeros(1 + int(count_N.sum()), width, device=device)
        self.known_N = count_N == 0
        self._fetch = fetch

    def fill(self, nodes: np.ndarray) -> None:
        for node in np.unique(nodes[~self.known_N[nodes]]):
            values_OD = self._fetch(node)
            if values_OD.is_cpu:
                values_OD = upload(values_OD.contiguous(), self.values_XD.device)
            self.values_XD[self.first_N[node] :][: len(values_OD)] = values_OD
            self.known_N[node] = True


class Objects(ABC):
    """Gives each node's objects. An object is identified by its node and its index among that node's objects."""

    def __init__(
        self,
        houses: Sequence[House],
        listed: Sequence[Sequence[PredictedObject]],
        categories: Sequence[int] | None,
        width: int,
        device: torch.device,
    ) -> None:
        self.listed = listed
        self.width = width
        self._device = device
        self._scan_N = np.repeat([house.scan for house in houses], [len(house) for house in houses])
        self._preloaded_N = np.zeros(len(listed), bool)
        self._preloaded: set[str] = set()
        self._count_N = np.array([len(objects) for objects in listed])
        self.slots = max(int(self._count_N.max()), 1)
        self._features = _ObjectTable(self._count_N, width, self._fetch, device)
        slot_O = np.arange(self.slots)
        row_NO = np.where(slot_O < self._count_N[:, None], self._features.first_N[:, None] + slot_O, 0)
        self._row_NO = torch.from_numpy(row_NO).to(device)
        places = [(*(o.direction or ()), *(o.size or ())) for objects in listed for o in objects]
        self._boxes_X4 = torch.tensor([(0.0,) * 4, *places], device=device)
        if categories is not None:
            self._boxes_X4 = torch.cat([self._boxes_X4, self._boxes_X4.new_tensor([0, *categories])[:, None]], 1)
        self.box_width = self._boxes_X4.size(1)

    @abstractmethod
    def _fetch(self, node: int) -> Tensor:
        """Returns the features of a node's objects, a row for each."""

    @abstractmethod
    def class_logits(self, node_B: Tensor, preloaded: bool = False) -> Tensor:
        """Returns the objects' class logits, (B, O, classes), which pretraining predicts."""

    def preload(self, scans: Sequence[str]) -> None:
        """Puts every object of these scans on the device. It costs next to nothing once they are there."""
        if not self._preloaded.issuperset(scans):
            self._preloaded_N |= np.isin(self._scan_N, list(scans))
            self._features.fill(np.flatnonzero(self._preloaded_N))
            self._preloaded.update(scans)

    def observe(self, node_B: Tensor, preloaded: bool = False) -> tuple[Tensor, Tensor]:
        """Returns features (B, O, D), and boxes (B, O, 4) of heading, elevation, height and width. Padding is zeros.

        `preloaded` promises that `preload` has had these nodes' scans, so the host need not read the nodes.
        """
        return self._look_up(self._features, node_B, preloaded), self._boxes_X4[self._row_NO[node_B]]

    def _look_up(self, table: _ObjectTable, node_B: Tensor, preloaded: bool) -> Tensor:
        if not preloaded and not table.known_N.all():
            table.fill(node_B.cpu().numpy())
        return F.embedding(self._row_NO[node_B], table.values_XD)

    def target_object(self, node: int, target: Target, goal: int) -> int:
        """Returns the target's index among a node's objects. The node is its goal viewpoint of that number."""
        ids = [found.object_id for found in self.listed[node]]
        if self._is_labelled(target) and target.object_ids[goal] in ids:
            return ids.index(target.object_ids[goal])
        outline = target.outlines[goal] if target.outlines else ()
        inside = {
            place: np.square(wrap(np.subtract(outline, found.direction))).sum()
            for place, found in enumerate(self.listed[node])
            if outline and found.direction and is_inside(outline, found.direction)
        }
        return min(inside, key=inside.__getitem__, default=NO_OBJECT)

    def _is_labelled(self, target: Target) -> bool:
        return True


class CroppedObjects(Objects):
    """Draws each object's best box at the encoder's size, and encodes it."""

    def __init__(
        self,
        vision: VisionConfig,
        data: DataFolder,
        houses: Sequence[House],
        panoramas: Panoramas,
        device: torch.device,
    ):
        self._panoramas = panoramas
        self._size = min(*vision.camera[:2], _MAX_CROP)
        self._pixels_per_radian = min(max(2 * focal_length(*vision.camera[1:]), _MIN_PIXELS_PER_RADIAN), boxes.FOCAL)
        self._poses = [CameraPose(house, viewpoint) for house in houses for viewpoint in range(len(house))]
        self._boxes = [found for house in houses for found in data.boxes(str(vision.objects), house.scan)]
        listed = [
            [PredictedObject(name, box.direction, box.size) for name, box in found.items()] for found in self._boxes
        ]
        names = (box.name for found in self._boxes for box in found.values())
        super().__init__(houses, listed, _categories(vision, data, names), panoramas.width, device)

    def class_logits(self, node_B: Tensor, preloaded: bool = False) -> Tensor:
        return self._panoramas.classify(self.observe(node_B, preloaded)[0])

    def _is_labelled(self, target: Target) -> bool:
        """Returns whether the target's object ids apply here. SOON's belong to the published detections only."""
        return not target.outlines

    def _fetch(self, node: int) -> Tensor:
        pose = self._poses[node]
        found = list(self._boxes[node].values())
        key = self._panoramas.key(pose.house)
        name = digest(pose.viewpoint, found)
        features_OD = cache.read_features(key + "-objects", name, self._features.values_XD[: len(found)])
        if features_OD is None:
            fraction = (np.arange(self._size) + 0.5) / self._size
            directions = np.stack([box.rays(fraction, fraction[:, None]) for box in found]).astype(np.float32)
            features_OD = self._panoramas.encode_along(pose, Rays(directions, self._pixels_per_radian, self._device))
            cache.write_features(key + "-objects", name, features_OD)
        return features_OD


class StoredObjects(Objects):
    def __init__(self, vision: VisionConfig, data: DataFolder, houses: Sequence[House], device: torch.device):
        self._path = data.features(str(vision.objects))
        self._blank = vision.blank
        self._keys = [f"{house.scan}_{viewpoint}" for house in houses for viewpoint in house.viewpoints]
        in_lmdb = vision.objects_in_lmdb
        self._file, present = objects_as_hdf5(self._path, self._keys) if in_lmdb else open_hdf5(self._path)
        if present.isdisjoint(self._keys):
            raise UserError(f"{self._path} has no objects in any of these houses. Is it the right file?")
        self._columns = 0
        listed = [self._describe(key) if key in present else [] for key in self._keys]
        names = (name for key, found in zip(self._keys, listed, strict=True) if found for name in self._names(key))
        super().__init__(houses, listed, _categories(vision, data, names), width_without_logits(self._columns), device)

    def class_logits(self, node_B: Tensor, preloaded: bool = False) -> Tensor:
        if self._columns == self.width and not self._blank:
            return self.observe(node_B, preloaded)[0]
        if preloaded:
            self._logits.fill(np.flatnonzero(self._preloaded_N))
        return self._look_up(self._logits, node_B, preloaded)

    @cached_property
    def _logits(self) -> _ObjectTable:
        """Returns the file's last columns, which have a table of their own since only pretraining reads them."""
        classes = self._columns - self.width or self.width
        return _ObjectTable(self._count_N, classes, lambda node: self._read(node)[:, -classes:], self._device)

    def _describe(self, key: str) -> list[PredictedObject]:
        try:
            dataset = own_dataset(self._file, key)
            (count, columns) = dataset.shape
            attributes = dataset.attrs
            if not count:
                return []
            if count > boxes.MAX_OBJECTS or columns != (self._columns or columns):
                raise ValueError(f"its shape is {dataset.shape}")
            self._columns = columns
            if "sizes" in attributes:
                size_O2 = np.array(attributes["sizes"], float)[:, ::-1] / (boxes.HEIGHT, boxes.WIDTH)
            else:
                left, top, right, bottom = np.array(attributes["bboxes"], float).T
                size_O2 = np.stack([bottom - top, right - left], 1) / _SOON_PICTURE
            direction_O2 = np.array(attributes["directions"], float).reshape(count, 2)
            if not (np.isfinite(size_O2).all() and np.isfinite(direction_O2).all()):
                raise ValueError("a box is not finite")
            ids = [name.decode() if isinstance(name, bytes) else str(name) for name in attributes["obj_ids"]]
            # A height of exactly 0 would mark padding.
            described = zip(ids, direction_O2.tolist(), size_O2.clip(1e-9).tolist(), strict=True)
            return [
                PredictedObject(name, (h % math.tau, float(wrap(e))), tuple(size)) for name, (h, e), size in described
            ]
        except (*HDF5_ERRORS, IndexError) as error:
            raise UserError(f"{self._path}: cannot use the objects of {key}: {error}.") from error

    def _names(self, key: str) -> list[str]:
        names = self._file[key].attrs.get("names", ())
        if len(names) != len(self._file[key]):
            raise UserError(f"{self._path} does not name the objects of {key}. Set vision.object_names=null.")
        return [name.decode() if isinstance(name, bytes) else str(name) for name in names]

    def _read(self, node: int) -> Tensor:
        values = torch.from_numpy(np.asarray(self._file[self._keys[node]], np.float32))
        if not values.isfinite().all():
            raise UserError(f"{self._path}: the objects of {self._keys[node]} hold a value that is not finite.")
        return values

    def _fetch(self, node: int) -> Tensor:
        features_OD = self._read(node)[:, : self.width]
        return torch.zeros_like(features_OD) if self._blank else features_OD
