"""Adds a mesh to a data folder as a house, with its graph, plans and episodes. Shapes: T triangles."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from habitat_sdb import __version__
from habitat_sdb.common.disk_cache import content_digest, digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path, read_json, write_bytes, write_json
from habitat_sdb.common.outputs import check_writable
from habitat_sdb.data.folder import ADDED_EPISODES, DataFolder, plain_name, scene_file
from habitat_sdb.data.glb_writer import write_glb
from habitat_sdb.data.houses import House, connectivity_entries
from habitat_sdb.data.mesh import GENERATOR, Surface, is_generated
from habitat_sdb.scans.edits import Edits, read_edits, start_edits
from habitat_sdb.scans.episodes import HouseEpisodes, ends_of, sample_episodes, typed_episodes
from habitat_sdb.scans.plans import draw_floor_plans
from habitat_sdb.scans.survey import Survey
from habitat_sdb.scans.upright import find_upright
from habitat_sdb.vision.meshes.formats import read_mesh, scene_files
from habitat_sdb.vision.sources.factory import open_renderer

# A house that lies further from its file's origin is moved there, and scraps further from the house are ignored.
_NEAR_M = 1000.0


class ScanRecord(msgspec.Struct):
    """What made an added house. A point p of the mesh, as a row, is at `scale * p @ turn + shift` in the house."""

    mesh: str
    mesh_digest: str
    spacing: float
    scale: float
    up: str
    tilt_deg: float
    turn: list[list[float]]
    shift: list[float]
    layout: str  # a digest of the viewpoints as they were found, before any edits
    written: dict[str, str]  # a digest of the graph and of each file of episodes, by name
    version: str = __version__


class AddedHouse(NamedTuple):
    house: House
    floor_m2: float
    episodes: HouseEpisodes
    record: ScanRecord
    connectivity: Path
    edits: Path
    plans: list[Path]
    remarks: list[str]  # what the user should check


class _Files:
    def __init__(self, root: Path, scan: str) -> None:
        self.scene = root / scene_file("added", scan)
        self.record = self.scene.with_name("scan.json")
        self.edits = self.scene.with_name("edits.yaml")
        self.connectivity = root / "connectivity" / f"{scan}_connectivity.json"
        self.episodes = [root / ADDED_EPISODES / f"{scan}_{split}.json" for split in ("train", "val")]

    def digests(self) -> dict[str, str]:
        return {path.name: digest(path.read_bytes()) for path in (self.connectivity, *self.episodes) if path.exists()}

    def last_layout(self) -> str | None:
        return read_json(self.record, ScanRecord).layout if self.record.exists() else None

    def plans(self) -> list[Path]:
        return [path for path in self.scene.parent.glob("floor_*.png") if re.fullmatch(r"floor_\d+", path.stem)]


def add_house(
    mesh: Path, scan: str, data: DataFolder, up: str | None, scale: float | None, spacing: float, replace: bool
) -> AddedHouse:
    """Writes to the data folder that has this house already, or else to the last. A refusal writes nothing."""
    there = data.added(plain_name(scan))
    files = _Files(there.parents[2] if there else data.roots[-1], scan)
    check_writable("--data", {path.parent for path in (files.scene, files.connectivity, *files.episodes)})
    sources = scene_files(mesh)
    mesh_digest = digest(*(content_digest([path]) for path in sources))
    _check_place(data, scan, files, sources, None if replace else mesh_digest)
    edits = read_edits(files.edits)

    surfaces = read_mesh(mesh).surfaces
    corners_T33 = np.concatenate([surface.corners_T33 for surface in surfaces], dtype=np.float64) * (scale or 1)
    upright = find_upright(corners_T33, mesh, up, scale)
    centre_3 = np.median(corners_T33[:, 0], axis=0) @ upright.turn_33
    shift_3 = -centre_3.round() if np.abs(centre_3).max() > _NEAR_M else np.zeros(3)
    corners_T33 = _moved(corners_T33, upright.turn_33, shift_3)
    survey = Survey(scan, corners_T33[np.abs(corners_T33).max((1, 2)) < 2 * _NEAR_M], mesh, spacing)
    if not edits.is_empty and (edits.layout or files.last_layout()) not in (None, survey.layout):
        raise UserError(
            f"{files.edits} was written for other plans, so its viewpoints would be the wrong ones. "
            "Move it aside, run this again, and copy your edits over by the new plans."
        )
    if not replace and files.last_layout() not in (None, survey.layout):
        last = read_json(files.record, ScanRecord)
        raise UserError(
            f"This would renumber the viewpoints of {scan}, which was added with --spacing {last.spacing:g} "
            f"--scale {last.scale:g} --up={last.up}. Give those again, or add --replace and adapt anew."
        )
    survey.apply(edits, files.edits)
    house = survey.house()
    episodes = _episodes(house, survey.marks().rooms, edits, files.edits)

    turn_33 = (scale or 1) * upright.turn_33
    _write_scene(files.scene, [s._replace(corners_T33=_moved(s.corners_T33, turn_33, shift_3)) for s in surfaces], mesh)
    write_json(files.connectivity, connectivity_entries(house))
    for path, records in zip(files.episodes, episodes, strict=True):
        write_json(path, records)
    placing = upright.up, upright.tilt_deg, upright.turn_33.tolist(), shift_3.tolist()
    record = ScanRecord(mesh.name, mesh_digest, spacing, scale or 1.0, *placing, survey.layout, files.digests())
    write_bytes(files.record, msgspec.json.format(msgspec.json.encode(record)))
    if edits.is_empty and edits.layout != survey.layout:
        start_edits(files.edits, survey.layout)
    plans = _write_plans(files, survey)
    area = survey.area_m2(house.viewpoints)
    return AddedHouse(house, area, episodes, record, files.connectivity, files.edits, plans, survey.remarks())


def _check_place(data: DataFolder, scan: str, files: _Files, sources: list[Path], mesh_digest: str | None) -> None:
    """Refuses to replace the mesh itself or another house. Given `mesh_digest`, any earlier work must be from it."""
    outputs = {path.resolve() for path in (files.scene, *files.plans())}
    if any(source.resolve() in outputs for source in sources):
        raise UserError(f"{sources[0]} lies where the house's own copy goes. Move it out of {files.scene.parent}.")
    if not data.added(scan):
        graphs = (path for root in data.roots for path in root.glob(f"connectivity/{scan}_connectivity.json*"))
        if graph := next(graphs, None):
            raise UserError(f"There is already a house called {scan}: {graph}. Choose another --name.")
    if mesh_digest is None or not files.digests():
        return
    earlier = read_json(files.record, ScanRecord) if files.record.exists() else None
    if not earlier or earlier.mesh_digest != mesh_digest:
        raise UserError(f"{scan} was added from another mesh. Choose another --name, or add --replace.")
    for name, content in files.digests().items():
        if earlier.written.get(name) != content:
            raise UserError(f"{name} was changed by hand. Make the change in {files.edits}, and add --replace.")


def _moved(corners_T33: np.ndarray, turn_33: np.ndarray, shift_3: np.ndarray) -> np.ndarray:
    return (corners_T33.reshape(-1, 3) @ turn_33 + shift_3).astype(np.float32).reshape(-1, 3, 3)


def _episodes(house: House, rooms: Mapping[str, str], edits: Edits, file: Path) -> HouseEpisodes:
    typed = typed_episodes(house, edits.instructions, file)
    sampled = sample_episodes(house, rooms, 0, avoid={ends_of(record.path) for part in typed for record in part})
    return HouseEpisodes(typed.train + sampled.train, typed.held_out + sampled.held_out)


def _write_scene(path: Path, surfaces: list[Surface], source: Path) -> None:
    """A copy of a generated house stays marked as generated, and no other is."""
    write_glb(path, surfaces, generator=GENERATOR if is_generated(source) else f"{GENERATOR} data add-scan")


def _write_plans(files: _Files, survey: Survey) -> list[Path]:
    renderer = open_renderer("builtin", lambda scan: files.scene, torch.device("cpu"))
    whole = survey.whole()
    paths = []
    for number, plan in enumerate(draw_floor_plans(whole, renderer, survey.marks()), 1):
        paths.append(files.scene.with_name(f"floor_{number}.png"))
        with atomic_path(paths[-1]) as scratch:
            plan.save(scratch)
    renderer.release(whole)
    for stale in set(files.plans()) - set(paths):
        stale.unlink()
    return paths
