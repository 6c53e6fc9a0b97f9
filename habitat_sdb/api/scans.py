"""`habitat_sdb.add_scan`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from habitat_sdb.api.results import Picture
from habitat_sdb.api.settings import DataFolders
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.files import PathLike
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.scans import SPACING_M, UP_AXES
from habitat_sdb.scans.adding import AddedHouse, add_house


@dataclass(frozen=True)
class Scan:
    """A house that was added to a data folder."""

    name: str
    connectivity: Path
    edits: Path
    plans: list[Picture]  # a storey each, from the lowest
    house: House = field(repr=False)
    notes: list[str] = field(repr=False)  # what the command says about it


def add_scan(
    mesh: PathLike,
    name: str,
    *,
    data: DataFolders = None,
    up: str | None = None,
    scale: float | None = None,
    spacing: float = SPACING_M,
    replace: bool = False,
) -> Scan:
    """Makes a house of a mesh, in the last data folder. `scale` is the metres in one of the mesh's units."""
    if up not in (None, *UP_AXES):
        raise UserError(f"up must be one of {', '.join(UP_AXES)}, not {up!r}.")
    if scale is not None and not 1e-6 <= scale <= 1e6:
        raise UserError(f"--scale must be from 1e-6 to 1e6, not {scale}. It is the metres in one of the mesh's units.")
    if not 0.5 <= spacing <= 10:
        raise UserError(f"--spacing must be from 0.5 to 10 metres, not {spacing}.")
    # The folder that is written to need not exist yet.
    folders = [data] if isinstance(data, str | os.PathLike) else data or []
    folder = DataFolder(DataConfig(roots=[os.fspath(root) for root in folders]))
    added = add_house(Path(mesh).expanduser(), name, folder, up, scale, spacing, replace)
    return Scan(name, added.connectivity, added.edits, list(map(Picture, added.plans)), added.house, _notes(added))


def _notes(added: AddedHouse) -> list[str]:
    house = added.house
    record = added.record
    start_E, end_E = np.nonzero(np.triu(house.joined_NN))
    levelled = f", levelled by {record.tilt_deg:.1f} degrees" if record.tilt_deg else ""
    graph = f"{counted(len(house), 'viewpoint')} and {counted(len(start_E), 'edge')}"
    if len(start_E):
        graph += f" of {np.linalg.norm(house.position_N3[start_E] - house.position_N3[end_E], axis=1).mean():.1f} m"
    train, held_out = added.episodes
    typed = sum(not episode.generated for episode in (*train, *held_out))
    return [
        f"Added {house.scan}, with {record.up} up{levelled}: {graph} on {added.floor_m2:,.0f} m2 of clear floor.",
        f"Episodes: {len(train):,} in {house.scan}_train and {len(held_out):,} in {house.scan}_val; "
        f"{typed:,} typed, the rest generated from templates.",
        *added.remarks,
    ]
