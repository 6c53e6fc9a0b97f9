"""`habitat-sdb eval`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

import msgspec

from habitat_sdb.cli.options import evaluation_changes
from habitat_sdb.common import distributed
from habitat_sdb.common.errors import counted
from habitat_sdb.data.episodes import spread_sample
from habitat_sdb.reports.plan_change import plan_change
from habitat_sdb.reports.tables import picture_label, print_scores, split_rows
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.results import EvaluationJob


def run(arguments: Namespace) -> None:
    with distributed.process_group():
        _evaluate(arguments)


def _evaluate(arguments: Namespace) -> None:
    folder = RunFolder.to_evaluate(arguments.run, arguments.out)
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        job = EvaluationJob(
            folder, arguments.split, arguments.checkpoint, arguments.runner, evaluation_changes(arguments)
        )
        model, result = job.run()
        checkpoint = job.checkpoint
        config = job.config
        print(describe(checkpoint))
        amount = counted(job.split_size, "episode")
        if len(result.episodes) < job.split_size:
            amount = f"A sample of {len(result.episodes):,} of the {amount}"
        print(f"{amount} of {job.annotations}")
        settings = {"protocol": config.protocol, **job.origin.changes}
        print(f"In {picture_label(config.vision)};", *(f"{key}={value}" for key, value in settings.items()))
        scans = {episode.scan for episode in result.episodes}
        personal = sorted(scans.intersection(model.personal.houses if model.personal else ()))
        if checkpoint.progress.is_federation:
            print(f"Personal models in {len(personal)} of {counted(len(scans), 'house')}; the global one elsewhere")
        if result.scores:
            print_scores(split_rows(job.split, result.scores, result.by_house))
            print(f"Wrote {job.slot.path}")
        elif flaw := _why_no_submission(job, len(result.episodes)):
            print(f"{job.split} has no public goals. Wrote {job.slot.path}, which is not for a leaderboard: {flaw}.")
        else:
            print(f"{job.split} has no public goals. Submit {job.slot.path}")
        spcr = {}
        if config.eval.thoughts:
            thoughts = ([step.thought or "" for step in steps] for steps in result.traces.values())
            spcr = plan_change(thoughts, config.eval.boilerplate)
            print(
                f"SPCR {spcr.get('mean', 0):.2f} (std {spcr.get('std', 0):.2f}); by step:",
                *(f"{x:.2f}" for x in spcr["by_step"]),
            )
        if arguments.videos and distributed.is_main():
            from habitat_sdb.reports.recording import record_model

            for episode in spread_sample(result.episodes, arguments.videos):
                print(f"Wrote {record_model(model, job.origin, result.data, episode, folder)}")
    if arguments.json:
        about = {"split": job.split, "episodes": len(result.episodes), "houses": config.vision.houses}
        about |= {"pictures": config.vision.identity} | ({"spcr": spcr} if spcr else {})
        about |= {"protocol": config.protocol, "runner": job.runner, "predictions": str(job.slot.path)}
        about |= {
            "annotations": str(job.annotations),
            "changes": job.origin.changes,
            "unfinished": job.origin.unfinished,
        }
        about["checkpoint"] = {
            "path": str(checkpoint.path),
            "step": checkpoint.progress.step,
            "chosen_by": msgspec.to_builtins(checkpoint.progress.chosen_by),
        }
        print(json.dumps(result.scores | about | {"personal_houses": personal} | result.by_house))


def _why_no_submission(job: EvaluationJob, episodes: int) -> str | None:
    benchmark = job.config.benchmark
    if episodes < job.split_size or benchmark.languages:
        return "it covers only part of the split"
    if benchmark.shuffle_instructions or job.config.vision.blank:
        return "it is a control"
    return job.origin.unfinished and f"the run is {job.origin.unfinished}"


def describe(checkpoint: Checkpoint) -> str:
    step = checkpoint.progress.step
    unfinished = checkpoint.unfinished
    if checkpoint.progress.is_federation:
        text = f"Checkpoint of round {step:,}" + ", the last" * (checkpoint.path.stem == "latest" and not unfinished)
    else:
        text = f"{'Released checkpoint' if checkpoint.progress.kind == 'released' else 'Checkpoint'} of step {step:,}"
    if best := checkpoint.progress.chosen_by:
        text += f", the best by {best.split} {best.metric.upper()} ({best.value:.1%})"
    return f"{text}. The run is {unfinished}." if unfinished else text
