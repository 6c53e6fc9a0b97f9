"""Everything that is wrong with an experiment's files, found before any training starts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.hub import weights_file
from habitat_sdb.configs.data import TrainingSet
from habitat_sdb.configs.paths import WEIGHT_SUFFIXES
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.benchmarks.splits import load_split, read_split_records
from habitat_sdb.data.episode_table import scans_of
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.houses import House
from habitat_sdb.policies.model import build_policy
from habitat_sdb.policies.tokenizer import InstructionTokenizer, tokenizer_definition
from habitat_sdb.trainers.mixing import data_of_set, naming_set, vision_of_set
from habitat_sdb.trainers.setup import read_training_set
from habitat_sdb.vision.encoders import build_encoder
from habitat_sdb.vision.meshes.formats import read_mesh
from habitat_sdb.vision.objects import StoredObjects
from habitat_sdb.vision.sources.factory import open_source, resolve_source
from habitat_sdb.vision.sources.skybox import check_photograph
from habitat_sdb.vision.stored import stored_source

_CPU = torch.device("cpu")


def fetch_models(config: Config) -> list[str]:
    """Puts the experiment's pretrained models in the Hugging Face cache, and returns their names."""
    tokenizer_definition(config.policy.tokenizer)
    if config.policy.pretrained_models:
        build_policy(config, InstructionTokenizer(config.policy), 1).load_pretrained()
    encoder = None if config.vision.stored or config.vision.pixels else config.vision.encoder
    if encoder:
        build_encoder(config.vision, _CPU)
    names = dict.fromkeys([config.policy.tokenizer, *config.policy.pretrained_models, encoder])
    return [name for name in names if name and name not in ("demo", "colours")]


class DataCheck:
    """Reads all of an experiment's files, and collects what is wrong with them in `problems`."""

    def __init__(self, config: Config) -> None:
        self.problems: dict[str, None] = {}
        self.episodes = 0
        self._set_key = ""  # of the training set whose pictures are being checked
        benchmark = config.benchmark
        data = open_data(config.data, benchmark.name)
        scans: dict[str, set[str]] = {}
        for split in benchmark.validation_splits:
            episodes = self._try(load_split, data, benchmark, split)
            scans[split] = self._count(episodes, data, benchmark.name, split)
        sets = benchmark.training_sets
        for key, training_set in sets.items():
            episodes = self._try(read_training_set, key, config, data)
            own_data = data_of_set(training_set, config, data)
            scans[key] = self._count(episodes, own_data, training_set.dataset or benchmark.name, training_set.split)
        self.vision = resolve_source(config.vision, data, set().union(*scans.values()))

        for name in config.policy.pretrained_models:
            if name.endswith(WEIGHT_SUFFIXES) and not config.train.init:
                self._try(weights_file, name)

        # Sets that have the same pictures are checked together.
        groups: dict[str, tuple[VisionConfig, DataFolder, set[str], str]] = {}
        for key, own_scans in scans.items():
            training_set = sets.get(key, TrainingSet(key))
            vision = vision_of_set(key, training_set, self.vision)
            group = groups.setdefault(repr(vision), (vision, data_of_set(training_set, config, data), set(), key))
            group[2].update(own_scans)
        self.houses: set[str] = set()
        for vision, own_data, own_scans, key in groups.values():
            self._set_key = key
            houses = list(filter(None, (self._try(own_data.house, scan) for scan in sorted(own_scans))))
            self.houses.update(house.scan for house in houses)
            if houses:
                self._check_pictures(vision, own_data, houses)

    def _count(self, episodes: Sequence[Episode] | None, data: DataFolder, dataset: str, split: str | None) -> set[str]:
        """Counts a split's episodes and returns its houses. Those of a faulty split come from its records."""
        if episodes:
            self.episodes += len(episodes)
            return set(scans_of(episodes))
        with suppress(UserError):
            return {record.scan for record in read_split_records(data, dataset, str(split))}
        return set()

    def _try(self, check: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with naming_set(self._set_key):
                return check(*arguments)
        except UserError as error:
            self.problems[str(error)] = None

    def _check_pictures(self, vision: VisionConfig, data: DataFolder, houses: list[House]) -> None:
        if vision.stored_objects:
            self._try(StoredObjects, vision, data, houses, _CPU)
        elif vision.objects:
            self._try(data.boxes, vision.objects, houses[0].scan)
        if vision.stored:
            stored = self._try(stored_source(vision), vision, data, houses, torch.device("meta"))
            for node in tqdm(range(sum(map(len, houses)) if stored else 0), "Checking", disable=None):
                self._try(stored.read, [node])
            return
        source = open_source(vision, data, _CPU)
        for house in tqdm(houses, "Checking", unit="house", disable=None):
            files = self._try(source.files, house) or []
            if vision.source == "skybox":
                for file in files:
                    self._try(check_photograph, file, file.name.endswith("_small.jpg"))
            elif files:
                mesh = self._try(read_mesh, files[0])
                textures = {id(surface.texture): surface.texture for surface in mesh.surfaces} if mesh else {}
                for texture in textures.values():
                    self._try(texture.decoded)
