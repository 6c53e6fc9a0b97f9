"""Evaluating a stored checkpoint, and keeping the result with a record of what made it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import write_json
from habitat_sdb.common.outputs import Provenance, ResultFiles, check_writable, tag_of
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.datasets import layout_of, names_a_file
from habitat_sdb.configs.loading import flatten, is_under, to_settings
from habitat_sdb.configs.paths import absolute_split
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.files import is_habitats
from habitat_sdb.data.benchmarks.splits import load_split, split_caveats
from habitat_sdb.data.episodes import Episode, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import write_predictions
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.changes import trained_config
from habitat_sdb.runs.checkpoint import Checkpoint, with_personal_models
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.inputs import episodes_digest, split_digests
from habitat_sdb.runs.origin import Origin
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.tensor_files import tensors_digest
from habitat_sdb.scans.visiting import config_for_scans
from habitat_sdb.trainers.evaluation import Evaluation, evaluate_split


def default_split(config: Config) -> str:
    if config.vision.houses == "added" and config.benchmark.validation_splits:
        return config.benchmark.validation_splits[-1]
    return "val_unseen_house" if layout_of(config.benchmark.name) == "soon" else "val_unseen"


class EvaluationJob:
    """An evaluation of a stored checkpoint, worked out far enough to know its files and whether they exist."""

    def __init__(
        self,
        run: RunFolder,
        split: str | None,
        checkpoint: str = "best",
        runner: str | None = None,
        changes: Mapping[str, Any] = {},
    ) -> None:
        self.checkpoint, config = run.open(checkpoint, changes)
        self.split = absolute_split(split or default_split(config))
        self.runner = _runner(config, runner, changes)
        # Training's sample is for its own validation. Any other split is whole, as a submission must be.
        if self.split not in config.benchmark.validation_splits and "episodes" not in changes.get("eval", {}):
            config = config.with_changes({"eval.episodes": None})
        origin = Origin.of(run, self.checkpoint, config, checkpoint)
        config = config.with_changes({"policy": config.policy.for_split(config, self.split)})
        data = open_data(config.data, config.benchmark.name)
        self.annotations = data.annotations(config.benchmark.name, self.split)
        whole = load_split(data, config.benchmark, self.split)
        # The pictures, and so the captions, follow the houses: an added one has only its mesh.
        scans = sorted({episode.scan for episode in whole})
        if config.vision.houses == "added" or config.vision.added or any(map(data.added, scans)):
            config = config_for_scans(config, scans)
        self.config = config
        self.origin = origin._replace(config=config)
        self.split_size = len(whole)
        self.provenance = _provenance(self.origin, self.split, spread_sample(whole, config.eval.episodes), data)
        self.provenance.notes |= {"checkpoint": str(self.checkpoint.path.absolute()), "runner": self.runner}
        other_data = _is_other_data(trained_config(self.checkpoint), config, self.split, whole, data)
        self.output = _result_files(run, self.origin, self.split, self.provenance, other_data)

    @property
    def done(self) -> bool:
        return self.output.holds(self.provenance) and all(file.exists() for file in self.output.files)

    def run(self) -> tuple[Model, Evaluation]:
        check_writable("--out", (file.parent for file in self.output.files))
        model = self.checkpoint.model(self.config, resolve_device(self.config.device))
        result = evaluate_split(model, self.split, self.runner)
        distributed.on_main(lambda: _save(result, self.config, self.output, self.provenance))
        return model, result


def evaluate_run(
    run: RunFolder,
    split: str | None,
    checkpoint: str = "best",
    runner: str | None = None,
    changes: Mapping[str, Any] = {},
) -> tuple[Checkpoint, Model, Evaluation]:
    """Evaluates a stored checkpoint and writes its predictions into the run's folder."""
    job = EvaluationJob(run, split, checkpoint, runner, changes)
    return job.checkpoint, *job.run()


def save_validation(
    results: Mapping[str, Evaluation],
    run: RunFolder,
    config: Config,
    weights: Mapping[str, Tensor],
    progress: Progress,
) -> None:
    """Writes a validation's predictions, for a trainer that is about to make these weights its default ones."""

    def save() -> None:
        held = with_personal_models(tensors_digest(weights), run.checkpoint_path("latest"), progress)
        origin = Origin(config, held, progress.step)
        for split, result in results.items():
            provenance = _provenance(origin, split, result.episodes, result.data)
            provenance.interim = True
            _save(result, config, _result_files(run, origin, split, provenance), provenance)

    if results:
        distributed.on_main(save)


def _runner(config: Config, asked: str | None, changes: Mapping[str, Any]) -> str:
    """Returns the runner to use. A run's own measures only watch, so the batched runner may leave them out."""
    needed = [key for key in flatten(config.habitat) if not is_under(key, ["task.measurements"])]
    needed += flatten(changes.get("habitat", {}))
    if asked == "batched" and needed:
        raise UserError(f"habitat.{needed[0]} has no effect under --runner batched. Use --runner habitat.")
    return asked or config.runner


def _provenance(origin: Origin, split: str, episodes: Sequence[Episode], data: DataFolder) -> Provenance:
    config = origin.config
    notes = {
        "caveats": [*origin.caveats, *split_caveats(data, config.benchmark.name, split)],
        "split": split,
        "episodes": len(episodes),
        "annotations": str(data.annotations(config.benchmark.name, split)),
        "device": resolve_device(config.device).type,
        "config": to_settings(config),
    }
    request = origin.request | {"inputs": split_digests(split, episodes, config.vision, data)}
    return Provenance(request=request, source=origin.source, notes=notes)


def _is_other_data(trained: Config, config: Config, split: str, episodes: Sequence[Episode], data: DataFolder) -> bool:
    """Returns whether a split of which the run holds no digest differs from the one in the run's own data folders."""
    name = config.benchmark.name
    if f"episodes of {split}" in trained.inputs or name != trained.benchmark.name or names_a_file(split):
        return False
    own = open_data(trained.data, name)
    with suppress(UserError):
        own.annotations(name, split)
        if config.data.with_changes({"roots": config.data.roots[: len(trained.data.roots)]}) == trained.data:
            return False
        if episodes_digest(load_split(own, config.benchmark, split), own) != episodes_digest(episodes, data):
            return True
        return split_digests(split, episodes, config.vision, own) != split_digests(split, episodes, config.vision, data)
    # The run's data has moved, or lacks this split. VLN-CE's episodes are still never R2R's own.
    return name == "r2r" and is_habitats(data.annotations(name, split))


def _result_files(
    run: RunFolder, origin: Origin, split: str, provenance: Provenance, other_data: bool = False
) -> ResultFiles:
    """Names a result's files.

    Only the run's own agent, on the whole of the data that it knows by that name, gets the split's bare name.
    """
    config = origin.config
    inputs = provenance.request["inputs"]
    sampled = f"sample{config.eval.episodes}" if config.eval.episodes else ""
    words = [re.sub(r"(?i)\.jsonl?(\.gz)?$", "", Path(split).name), "_".join(config.benchmark.languages)]
    output = run.predictions(".".join(filter(None, [*words, *origin.tags, sampled])))
    if origin.elsewhere and (run.results / "checkpoints").is_dir():
        # The bare names there belong to another run.
        return output.tagged(tag_of(provenance.request))
    if names_a_file(split):
        return output.tagged(tag_of(split)).for_request(provenance)
    if other_data:
        return output.tagged(tag_of(provenance.request))
    if inputs.items() <= config.inputs.items():
        return output.for_request(provenance) if origin.elsewhere else output
    if inputs.keys() <= config.inputs.keys() and not (origin.changes or origin.chosen or origin.resampled):
        # The split has the name of one that training used, and other content.
        return output.tagged(tag_of(provenance.request))
    return output.for_request(provenance)


def _save(result: Evaluation, config: Config, output: ResultFiles, provenance: Provenance) -> None:
    output.clear_for(provenance)
    write_json(output.files[1], dict(result.traces))
    write_predictions(output.path, config.benchmark.name, result.predictions, result.episodes, result.data)
    output.record(provenance)
