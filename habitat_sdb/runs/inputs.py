"""Digests of the episodes and pictures that a run or a result was made from."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from habitat_sdb.common.disk_cache import content_digest, digest
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.sources.factory import open_source, resolve_source


def split_digests(split: str, episodes: Sequence[Episode], vision: VisionConfig, data: DataFolder) -> dict[str, str]:
    """They follow what the files hold, so data may move, and annotations may be compressed or laid out anew."""
    houses = _houses(episodes, data)
    return {
        f"episodes of {split}": episodes_digest(episodes, data),
        f"pictures of {split}": _pictures(resolve_source(vision, data, [house.scan for house in houses]), data, houses),
    }


def episodes_digest(episodes: Sequence[Episode], data: DataFolder) -> str:
    """With their houses' graphs, which decide every score."""
    graphs = [(own.viewpoints, own.position_N3.tolist(), own.joined_NN.tobytes()) for own in _houses(episodes, data)]
    rows = [(e.instr_id, e.scan, e.instruction, e.heading, e.path, e.target) for e in episodes]
    return digest(msgspec.json.encode([graphs, rows], enc_hook=lambda number: number.item()))


def _houses(episodes: Sequence[Episode], data: DataFolder) -> list[House]:
    return [data.house(scan) for scan in sorted({episode.scan for episode in episodes})]


def _pictures(vision: VisionConfig, data: DataFolder, houses: Sequence[House]) -> str:
    files: list[list[Path]] = []
    if vision.stored:
        files.append([data.features(vision.source)])
    elif vision.houses != "demo":
        # The demo's scenes are our own, and their bytes differ with each machine's image library.
        source = open_source(dataclasses.replace(vision, renderer="builtin"), data, torch.device("cpu"))
        files += map(source.files, houses)
    if not vision.stored and Path(vision.encoder).is_absolute():
        files.append(sorted(filter(Path.is_file, Path(vision.encoder).glob("*"))))
    boxes = []
    if vision.stored_objects:
        files.append([data.features(str(vision.objects))])
    elif vision.objects:
        boxes = [data.boxes(vision.objects, house.scan) for house in houses]
    return digest([content_digest(group) for group in files if group], msgspec.json.encode(boxes))
