"""Which agent a result comes from: its weights, and the settings in which it departs from its run."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from habitat_sdb.common.disk_cache import digest
from habitat_sdb.common.errors import name_a_few
from habitat_sdb.common.outputs import tag_of
from habitat_sdb.configs.loading import changed_keys, flatten, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.changes import PICTURE_KEYS, machine_keys, trained_config
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder

# These choose the episodes or read the result, and leave the agent as it is.
_NOT_THE_AGENTS = (
    "eval.episodes",
    "eval.boilerplate",
    "eval.other_pictures",
    "benchmark.languages",
    "benchmark.mix",
    "train.best_by",
)
# Each of these has a word of its own in a file's name.
_CONTROLS = ("benchmark.shuffle_instructions", "vision.blank", "sdb.confident")


class Origin(NamedTuple):
    """The agent behind a result."""

    config: Config
    weights: str  # their digest
    step: int
    changes: Mapping[str, Any] = MappingProxyType({})
    chosen: bool = False  # whether the user chose other weights than the run's default ones
    unfinished: str | None = None
    elsewhere: str | None = None  # the run, if its results go to another folder
    resampled: bool = False  # whether other episodes of a split are chosen than in training

    @classmethod
    def of(cls, run: RunFolder, checkpoint: Checkpoint, config: Config, name: str = "best") -> "Origin":
        """Compares an evaluation's config with its run's. `name` is what the checkpoint was asked for by."""
        trained = trained_config(checkpoint)
        weights = checkpoint.weights_digest
        before, now = (flatten(to_settings(own)) for own in (trained, config))
        # `protocol` stands for the switches under `paper`.
        ignored = (*machine_keys(config), *PICTURE_KEYS, *_NOT_THE_AGENTS, "paper")
        changes = {key: now.get(key) for key in changed_keys(before, now, ignored)}
        before, now = (flatten({"vision": own.vision.identity}) for own in (trained, config))
        changes |= {key: now.get(key) for key in changed_keys(before, now)}
        chosen = name != "best" and weights != run.default_weights()
        elsewhere = None if run.results.resolve() == run.path.resolve() else str(run.path.resolve())
        resampled = len({(own.eval.episodes, *own.benchmark.languages) for own in (trained, config)}) > 1
        step = checkpoint.progress.step
        return cls(config, weights, step, changes, chosen, checkpoint.unfinished, elsewhere, resampled)

    @property
    def request(self) -> dict[str, Any]:
        return {"changes": dict(self.changes), "weights": self.weights if self.chosen else None, "run": self.elsewhere}

    @property
    def source(self) -> dict[str, Any]:
        """What may change under the same request: the weights, their step and the plug-ins' code."""
        files = {name: getattr(sys.modules.get(name), "__file__", None) for name in self.config.plugins}
        code = {name: digest(Path(file).read_bytes()) for name, file in files.items() if file}
        return {"weights": self.weights, "step": self.step, "plugins": code}

    @property
    def tags(self) -> list[str]:
        """The words that go into a result's file name. The run's own agent, with no control, has none."""
        config = self.config
        controls = {
            "shuffled": config.benchmark.shuffle_instructions,
            "blank": config.vision.blank,
            f"confident{config.sdb.confident}": config.sdb.confident is not None,
            "other_pictures": config.eval.other_pictures,
        }
        others = {key: value for key, value in self.changes.items() if key not in _CONTROLS}
        words = [_word_for(key, value) for key, value in others.items()]
        words = list(dict.fromkeys(words))[:3]
        if self.chosen:
            words.insert(0, f"step{self.step}")
        hashed = [tag_of(others, self.request["weights"])] if words else []
        return [*(tag for tag, on in controls.items() if on), *words, *hashed]

    @property
    def caveats(self) -> list[str]:
        """What a reader must know so as not to take the result for the run's own."""
        caveats = [f"step {self.step:,}"] if self.chosen else []
        caveats += [f"{key}={value}" for key, value in self.changes.items()]
        if self.config.adapted_to:
            caveats.append(f"has seen {name_a_few(self.config.adapted_to)}")
        return [*caveats, self.unfinished] if self.unfinished else caveats


def _word_for(key: str, value: Any) -> str:
    """Returns the word that stands for a changed setting in a file's name."""
    if key == "benchmark.name":
        return str(value)
    return "habitat" if key.startswith("habitat.") else key.rpartition(".")[2]


def titled(name: str, caveats: list[str]) -> str:
    return f"{name} ({'; '.join(caveats)})" if caveats else name
