"""Everything that is wrong with an experiment's files, found before any training starts."""

from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.benchmarks.splits import load_split, read_split_records
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import House
from habitat_sdb.policies.model import build_policy
from habitat_sdb.policies.tokenizer import InstructionTokenizer, tokenizer_definition
from habitat_sdb.vision.encoders import build_encoder
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.objects import StoredObjects
from habitat_sdb.vision.sources.factory import open_source, resolve_source
from habitat_sdb.vision.sources.skybox import check_photograph
from habitat_sdb.vision.stored import StoredFeatures

_CPU = torch.device("cpu")


def fetch_models(config: Config) -> list[str]:
    """Puts the experiment's pretrained models in the Hugging Face cache, and names them."""
    tokenizer_definition(config.policy.tokenizer)
    if config.policy.pretrained_models:
        build_policy(config, InstructionTokenizer(config.policy), 1).load_pretrained()
    encoder = None if config.vision.stored or config.vision.pixels else config.vision.encoder
    if encoder:
        build_encoder(config.vision, _CPU)
    names = dict.fromkeys([config.policy.tokenizer, *config.policy.pretrained_models, encoder])
    return [name for name in names if name and name not in ("demo", "colours")]


class DataCheck:
    def __init__(self, config: Config) -> None:
        self.problems: dict[str, None] = {}
        benchmark = config.benchmark
        data = open_data(config.data, config.benchmark.name)
        splits = [benchmark.train_split, *filter(None, [benchmark.augmented]), *benchmark.validation_splits]
        scans = {r.scan for split in splits for r in self._try(read_split_records, data, benchmark.name, split) or ()}
        self.houses = [house for scan in sorted(scans) if (house := self._try(data.house, scan))]
        self.episodes = sum(len(self._try(load_split, data, benchmark, split) or ()) for split in splits)
        self.vision = resolve_source(config.vision, data, scans)
        if self.houses:
            self._check_pictures(self.vision, data)

    def _try(self, check: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return check(*arguments)
        except UserError as error:
            self.problems[str(error)] = None

    def _check_pictures(self, vision: VisionConfig, data: DataFolder) -> None:
        if vision.stored_objects:
            self._try(StoredObjects, vision, data, self.houses, _CPU)
        elif vision.objects:
            self._try(data.boxes, vision.objects, self.houses[0].scan)
        if vision.stored:
            stored = self._try(StoredFeatures, vision, data, self.houses, torch.device("meta"))
            for node in tqdm(range(sum(map(len, self.houses)) if stored else 0), "Checking", disable=None):
                self._try(stored.read, [node])
            return
        source = open_source(vision, data, _CPU)
        house: House
        for house in tqdm(self.houses, "Checking", unit="house", disable=None):
            files = self._try(source.files, house) or []
            if vision.source == "skybox":
                for file in files:
                    self._try(check_photograph, file, file.name.endswith("_small.jpg"))
            elif files and (mesh := self._try(read_mesh, files[0])):
                for texture in {id(surface.texture): surface.texture for surface in mesh.surfaces}.values():
                    self._try(texture.decoded)
