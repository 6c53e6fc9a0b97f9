"""`habitat_sdb.evaluate`."""

from typing import Any

import msgspec

from habitat_sdb.api.results import Result, Video, episode_rows
from habitat_sdb.api.settings import DataFolders, changes_to_run
from habitat_sdb.common import distributed
from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.files import PathLike
from habitat_sdb.configs.loading import Overrides
from habitat_sdb.data.episodes import spread_sample
from habitat_sdb.policies.model import Model
from habitat_sdb.reports.plan_change import plan_change
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.evaluation import Evaluation
from habitat_sdb.trainers.results import EvaluationJob


def evaluate(
    run: PathLike,
    overrides: Overrides = (),
    *,
    split: str | None = None,
    checkpoint: PathLike = "best",
    runner: str | None = None,
    videos: int = 0,
    out: PathLike | None = None,
    data: DataFolders = None,
) -> Result:
    """Runs a checkpoint on a split, writes its predictions, and films `videos` of its episodes."""
    if runner not in (None, "batched", "habitat"):
        raise UserError(f"runner must be batched or habitat, not {runner!r}.")
    with distributed.process_group(), keeping_freed_memory():
        folder = RunFolder.to_evaluate(run, out)
        job = EvaluationJob(folder, split, str(checkpoint), runner, changes_to_run(overrides, data))
        model, evaluation = job.run()
        films = []
        if videos and distributed.is_main():
            from habitat_sdb.reports.recording import record_model

            for episode in spread_sample(evaluation.episodes, videos):
                films.append(Video(record_model(model, job.origin, evaluation.data, episode, folder)))
    details = _details(job, model, evaluation)
    return Result(
        split=job.split,
        scores=evaluation.scores,
        predictions=job.slot.path,
        episodes=episode_rows(evaluation.episodes, evaluation.predictions, evaluation.episode_scores, evaluation.data),
        by_house=evaluation.by_house,
        videos=films,
        notes=_notes(job, evaluation, details),
        details=details,
    )


def _details(job: EvaluationJob, model: Model, evaluation: Evaluation) -> dict[str, Any]:
    config = job.config
    scans = {episode.scan for episode in evaluation.episodes}
    details = {
        "split": job.split,
        "episodes": len(evaluation.episodes),
        "houses": config.vision.houses,
        "pictures": config.vision.identity,
        "protocol": config.protocol,
        "runner": job.runner,
        "predictions": str(job.slot.path),
        "annotations": str(job.annotations),
        "changes": job.origin.changes,
        "unfinished": job.origin.unfinished,
        "checkpoint": {
            "path": str(job.checkpoint.path),
            "step": job.checkpoint.progress.step,
            "chosen_by": msgspec.to_builtins(job.checkpoint.progress.chosen_by),
        },
        "personal_houses": sorted(scans.intersection(model.personal.houses if model.personal else ())),
    }
    if config.eval.thoughts:
        thoughts = ([step.thought or "" for step in steps] for steps in evaluation.traces.values())
        details["spcr"] = plan_change(thoughts, config.eval.boilerplate)
    return details


def _notes(job: EvaluationJob, evaluation: Evaluation, details: dict[str, Any]) -> list[str]:
    """Returns the lines that say which agent was run on which episodes."""
    amount = counted(job.split_size, "episode")
    if len(evaluation.episodes) < job.split_size:
        amount = f"A sample of {len(evaluation.episodes):,} of the {amount}"
    settings = {"protocol": job.config.protocol, **job.origin.changes}
    notes = [
        describe(job.checkpoint),
        f"{amount} of {job.annotations}",
        f"In {picture_label(job.config.vision)}; {' '.join(f'{key}={value}' for key, value in settings.items())}",
    ]
    if job.checkpoint.progress.is_federation:
        houses = counted(len({episode.scan for episode in evaluation.episodes}), "house")
        notes.append(f"Personal models in {len(details['personal_houses'])} of {houses}; the global one elsewhere")
    if "spcr" in details:
        spcr = details["spcr"]
        by_step = " ".join(f"{rate:.2f}" for rate in spcr["by_step"])
        notes.append(f"SPCR {spcr.get('mean', 0):.2f} (std {spcr.get('std', 0):.2f}); by step: {by_step}")
    if not evaluation.scores:
        flaw = _why_no_submission(job, len(evaluation.episodes))
        advice = (
            f"Wrote {job.slot.path}, which is not for a leaderboard: {flaw}." if flaw else f"Submit {job.slot.path}"
        )
        notes.append(f"{job.split} has no public goals. {advice}")
    return notes


def _why_no_submission(job: EvaluationJob, episodes: int) -> str | None:
    benchmark = job.config.benchmark
    if episodes < job.split_size or benchmark.languages:
        return "it covers only part of the split"
    if benchmark.shuffle_instructions or job.config.vision.blank:
        return "it is a control"
    return job.origin.unfinished and f"the run is {job.origin.unfinished}"


def describe(checkpoint: Checkpoint) -> str:
    """Returns a line that says which checkpoint this is, and what chose it."""
    progress = checkpoint.progress
    unfinished = checkpoint.unfinished
    if progress.is_federation:
        text = f"Checkpoint of round {progress.step:,}"
        if checkpoint.path.stem == "latest" and not unfinished:
            text += ", the last"
    else:
        text = f"{'Released checkpoint' if progress.kind == 'released' else 'Checkpoint'} of step {progress.step:,}"
    best = progress.chosen_by
    if best:
        text += f", the best by {best.split} {best.metric.upper()} ({best.value:.1%})"
    return f"{text}. The run is {unfinished}." if unfinished else text
