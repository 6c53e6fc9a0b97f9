"""Digests of the episodes and pictures that a run or a result was made from."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from habitat_sdb.common.disk_cache import content_digest, digest
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.episode_table import graphs_json, json_pieces, scans_of
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.sources.factory import open_source, resolve_source


def split_digests(split: str, episodes: Sequence[Episode], vision: VisionConfig, data: DataFolder) -> dict[str, str]:
    """Returns digests of a split's episodes and pictures.

    They follow what the files hold, so data may move, and annotations may be compressed or laid out anew.
    """
    scans = scans_of(episodes)
    houses = [data.house(scan) for scan in scans]
    return {
        f"episodes of {split}": episodes_digest(episodes, data),
        f"pictures of {split}": _pictures(resolve_source(vision, data, scans), data, houses),
    }


def episodes_digest(episodes: Sequence[Episode], data: DataFolder) -> str:
    """Returns a digest of the episodes and of their houses' graphs, which decide every score."""
    # Stored runs hold `digest` of the JSON [graphs, episodes]. This is the same, without that text in one piece.
    content = hashlib.sha256()
    for piece in (b"[", graphs_json(data, scans_of(episodes)), b",", *json_pieces(episodes), b"]"):
        content.update(piece)
    return hashlib.sha256(content.digest()).hexdigest()[:32]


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
