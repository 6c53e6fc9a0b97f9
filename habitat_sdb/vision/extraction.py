"""Writes a feature file from any source, so that an interrupted job carries on where it stopped."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import atomic_path
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.houses import House
from habitat_sdb.vision.feature_files import Row, open_feature_file, write_feature_file
from habitat_sdb.vision.features import FeatureSource
from habitat_sdb.vision.panoramas import Panoramas

_VIEWPOINTS_PER_STEP = 16


def extract(
    path: Path, vision: VisionConfig, houses: Sequence[House], source: FeatureSource, device: torch.device
) -> bool:
    """Writes the file, or returns False if it was already complete. Finished houses wait in a folder beside it."""
    keys = [source.key(h) if isinstance(source, Panoramas) else digest(source.checksum, h.scan) for h in houses]
    provenance = vision.identity | {"checksum": source.checksum, "contents": digest(keys)}
    if path.exists():
        if open_feature_file(path).provenance != provenance:
            raise UserError(f"{path} exists, and holds other features than these. Choose another --out, or delete it.")
        return False
    folder = path.with_name(f"{path.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    parts = [folder / f"{key}.npy" for key in keys]

    def rows() -> Iterator[Row]:
        for house, part in zip(houses, parts, strict=True):
            yield from ((house.scan, *row) for row in zip(house.viewpoints, np.load(part), strict=True))

    try:
        with FileLock(folder / "lock", blocking=False):
            _write_parts(parts, houses, source, device)
            write_feature_file(path, rows(), vision.camera, provenance)
    except Timeout as error:
        raise UserError(f"Another process is writing {path}.") from error
    # The folder may hold files of the user's too.
    for written in (*parts, folder / "lock", *folder.glob(".partial-*")):
        written.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
    return True


def _write_parts(parts: Sequence[Path], houses: Sequence[House], source: FeatureSource, device: torch.device) -> None:
    nodes_of = torch.arange(sum(map(len, houses)), device=device).split([len(house) for house in houses])
    pending = [index for index, part in enumerate(parts) if not part.exists()]
    progress = partial(tqdm, desc="Encoding", unit="viewpoint", disable=None)
    with progress(total=sum(len(houses[index]) for index in pending)) as bar:
        for place, index in enumerate(pending):
            source.prefetch([houses[coming].scan for coming in pending[place : place + 2]])
            features = []
            for nodes in nodes_of[index].split(_VIEWPOINTS_PER_STEP):
                features.append(source.features(nodes).cpu())
                bar.update(len(nodes))
            with atomic_path(parts[index]) as scratch:
                np.save(scratch, torch.cat(features).numpy())
