"""`habitat_sdb.evaluate`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from habitat_sdb.agents.loading import AgentSource, is_agent
from habitat_sdb.api.results import Result, Video, episode_rows
from habitat_sdb.api.settings import DataFolders, changes_to_run
from habitat_sdb.common import distributed
from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.common.errors import UserError, counted, name_a_few
from habitat_sdb.common.files import PathLike
from habitat_sdb.configs.loading import Overrides
from habitat_sdb.data.benchmarks.splits import split_caveats
from habitat_sdb.data.episodes import Episode, spread_sample
from habitat_sdb.data.submissions import how_to_submit, split_problems
from habitat_sdb.policies.model import Model
from habitat_sdb.reports.plan_change import plan_change
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.evaluation import Evaluation
from habitat_sdb.trainers.results import EvaluationJob


def evaluate(
    run: PathLike | AgentSource,
    overrides: Overrides = (),
    *,
    split: str | None = None,
    checkpoint: PathLike = "best",
    runner: str | None = None,
    videos: int = 0,
    out: PathLike | None = None,
    data: DataFolders = None,
    experiment: PathLike | None = None,
    jobs: int = 1,
) -> Result:
    """Runs a checkpoint or any habitat.Agent on a split, writes its predictions, and films `videos` of its episodes.

    An agent, or a class or function that makes one, needs the `experiment` whose benchmark it runs on. It takes `jobs`
    episodes at a time, and resumes in `out`.
    """
    if not (isinstance(videos, int) and videos >= 0):
        raise UserError(f"videos must be a whole number of episodes, not {videos!r}.")
    if isinstance(run, str | os.PathLike):
        if experiment or jobs != 1:
            option = "experiment" if experiment else "jobs"
            raise UserError(f"{option} has no effect on a run, only on an agent (--agent). Leave it out.")
        return _evaluate_run(run, overrides, split, checkpoint, runner, videos, out, data)
    if not (is_agent(run) or callable(run)):
        raise UserError(f"Give a run, a path or a habitat.Agent to evaluate, not a {type(run).__name__}.")
    if not experiment:
        raise UserError('An agent needs the experiment whose benchmark it runs on, such as experiment="duet_r2r".')
    if checkpoint != "best" or runner not in (None, "habitat"):
        raise UserError("checkpoint and runner have no effect on an agent. Leave them out.")
    from habitat_sdb.api.agents import evaluate_agent

    name = getattr(run, "__name__", type(run).__name__).strip("<>")
    folder = out or Path("runs", f"{name}-{Path(experiment).stem}")
    return evaluate_agent(run, experiment, overrides, out=folder, split=split, jobs=jobs, videos=videos, data=data)


def _evaluate_run(
    run: PathLike,
    overrides: Overrides,
    split: str | None,
    checkpoint: PathLike,
    runner: str | None,
    videos: int,
    out: PathLike | None,
    data: DataFolders,
) -> Result:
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
        predictions=job.output.path,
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
        "predictions": str(job.output.path),
        "annotations": str(job.annotations),
        "changes": job.origin.changes,
        "unfinished": job.origin.unfinished,
        "checkpoint": {
            "path": str(job.checkpoint.path),
            "step": job.checkpoint.progress.step,
            "chosen_by": msgspec.to_builtins(job.checkpoint.progress.chosen_by),
        },
        "personal_houses": sorted(scans.intersection(model.personal.houses if model.personal else ())),
        "caveats": split_caveats(evaluation.data, config.benchmark.name, job.split),
        "adapted_to": sorted(scans.intersection(config.adapted_to)),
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
    notes += details["caveats"]
    if job.checkpoint.progress.is_federation:
        houses = counted(len({episode.scan for episode in evaluation.episodes}), "house")
        notes.append(f"Personal models in {len(details['personal_houses'])} of {houses}; the global one elsewhere")
    if details["adapted_to"]:
        notes.append(f"The agent was adapted to {name_a_few(details['adapted_to'])}, so these are not unseen houses.")
    if "spcr" in details:
        spcr = details["spcr"]
        by_step = " ".join(f"{rate:.2f}" for rate in spcr["by_step"])
        notes.append(f"SPCR {spcr.get('mean', 0):.2f} (std {spcr.get('std', 0):.2f}); by step: {by_step}")
    if not evaluation.scores:
        flaw = _why_no_submission(job, evaluation.episodes)
        if details["adapted_to"]:
            flaw = "the agent has seen its houses"
        advice = (
            f"Wrote {job.output.path}, which is not for a leaderboard: {flaw}." if flaw else f"Submit {job.output.path}"
        )
        notes.append(f"{job.split} has no public goals. {advice}")
        instructions = how_to_submit(job.config.benchmark.name)
        if instructions and not flaw:
            notes.append(instructions)
    return notes


def _why_no_submission(job: EvaluationJob, episodes: Sequence[Episode]) -> str | None:
    benchmark = job.config.benchmark
    problems = split_problems(benchmark.name, job.annotations, episodes)
    if problems:
        return "; ".join(problems)
    if len(episodes) < job.split_size or benchmark.languages:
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
    if best and checkpoint.settings.get("adapted_to") and best.step == checkpoint.settings["train"]["iterations"]:
        text += ", the last"
    elif best:
        text += f", the best by {best.split} {best.metric.upper()} ({best.value:.1%})"
    return f"{text}. The run is {unfinished}." if unfinished else text
