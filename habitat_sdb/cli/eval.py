"""`habitat-sdb eval`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from habitat_sdb.cli.options import evaluation_changes
from habitat_sdb.common import ranks
from habitat_sdb.data.episodes import spread_sample
from habitat_sdb.reports.plan_change import plan_change
from habitat_sdb.reports.tables import picture_label, print_scores, split_rows
from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.results import default_split, evaluate_run


def run(arguments: Namespace) -> None:
    with ranks.joined():
        _evaluate(arguments)


def _evaluate(arguments: Namespace) -> None:
    folder, split = RunFolder.to_evaluate(arguments.run), arguments.split
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        checkpoint, model, result = evaluate_run(
            folder, split, arguments.checkpoint, arguments.runner, evaluation_changes(arguments)
        )
        split = split or default_split(model.config)
        config, predictions = model.config, folder.predictions_path(model.config, split)
        print(describe(checkpoint))
        print(f"{len(result.episodes):,} episodes in {picture_label(config.vision)}; protocol={config.protocol}")
        scans = {episode.scan for episode in result.episodes}
        personal = sorted(scans.intersection(model.personal.houses if model.personal else ()))
        if "clients" in checkpoint.progress:
            print(f"Personal models in {len(personal)} houses, the global model in {len(scans) - len(personal)}")
        if result.scores:
            print_scores(split_rows(split, result.scores, result.by_house))
        print(f"Wrote {predictions}" if result.scores else f"{split} has no public goals. Submit {predictions}")
        spcr = {}
        if config.eval.thoughts:
            thoughts = ([step.thought or "" for step in steps] for steps in result.traces.values())
            spcr = plan_change(thoughts, config.eval.boilerplate)
            print(
                f"SPCR {spcr.get('mean', 0):.2f} (std {spcr.get('std', 0):.2f}); by step:",
                *(f"{x:.2f}" for x in spcr["by_step"]),
            )
        if arguments.videos and ranks.leads():
            from habitat_sdb.reports.video.recording import record_model

            for episode in spread_sample(result.episodes, arguments.videos):
                print(f"Wrote {record_model(model, result.data, episode, folder)}")
    if arguments.json:
        about = {"split": split, "episodes": len(result.episodes), "houses": config.vision.houses}
        about |= {"pictures": config.vision.identity} | ({"spcr": spcr} if spcr else {})
        about |= {"protocol": config.protocol, "runner": arguments.runner, "predictions": str(predictions)}
        about["checkpoint"] = {
            "path": str(checkpoint.path),
            "step": checkpoint.progress["step"],
            "chosen_by": _choice(checkpoint),
        }
        print(json.dumps(result.scores | about | {"personal_houses": personal} | result.by_house))


def _choice(checkpoint: Checkpoint) -> dict | None:
    best = checkpoint.progress.get("best")
    return best if best and best["step"] == checkpoint.progress["step"] else None


def describe(checkpoint: Checkpoint) -> str:
    best = _choice(checkpoint)
    reason = f", the best by {best['split']} {best['metric'].upper()} ({best['value']:.1%})" if best else ""
    if "clients" in checkpoint.progress:
        return f"Checkpoint of round {checkpoint.progress['step']:,}{', the last' * (checkpoint.path.stem == 'latest')}"
    kind = "Released checkpoint" if "released" in checkpoint.progress else "Checkpoint"
    return f"{kind} of step {checkpoint.progress['step']:,}{reason}"
