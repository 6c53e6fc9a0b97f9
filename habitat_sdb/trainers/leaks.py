"""Finding validation episodes, and houses that should be unseen, in what a run trains on."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from habitat_sdb.common.errors import counted
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episode_table import along, scans_of
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder


def find_leaks(
    config: Config, training: Sequence[Sequence[Episode]], validation: Mapping[str, Sequence[Episode]], data: DataFolder
) -> dict[str, list[str]]:
    """Returns a sentence for each way in which a training set spoils a validation split, with the houses concerned."""
    if config.eval.episodes:
        # Training validates on a sample, but the whole split is reported later.
        validation = {name: load_split(data, config.benchmark, name) for name in validation}
    paths = {(episode.scan, episode.path) for episodes in validation.values() for episode in episodes}
    leaks = {}
    for key, episodes in zip(config.benchmark.training_sets, training, strict=False):
        trained = set(map(_content, along(episodes, paths)))
        houses = set(scans_of(episodes)).difference(config.adapted_to)
        for name, held_out in validation.items():
            repeated = [episode for episode in held_out if _content(episode) in trained] if trained else []
            if repeated:
                amount = counted(len(repeated), "episode")
                leaks[f"{key} holds {amount} of {name}, so its scores are not held out"] = scans_of(repeated)
            seen = sorted(houses.intersection(scans_of(held_out)))
            # SOON's val_unseen_instrs is in the training houses by design.
            if seen and re.search("unseen(?!_instr(s|uctions)?$)", Path(name).name):
                leaks[f"{key} holds {counted(len(seen), 'house')} of {name}, so they are not unseen"] = seen
    return leaks


def _content(episode: Episode) -> tuple[str, tuple[int, ...], str]:
    """Returns what makes two episodes the same. Ids differ between files, and tokenizers change case and spacing."""
    return episode.scan, episode.path, "".join(episode.instruction.lower().split())
