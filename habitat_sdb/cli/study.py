"""`habitat-sdb study`."""

import json
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import torch

from habitat_sdb.cli.options import located
from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.common.outputs import Provenance, check_writable
from habitat_sdb.configs.loading import flatten, parse_overrides
from habitat_sdb.configs.schema import Config
from habitat_sdb.studies.design import (
    Study,
    arm_config,
    backbone_config,
    check_arms,
    check_arms_stay_apart,
    check_backbone_settings,
    load_study,
    with_fine_tuning,
)
from habitat_sdb.studies.jobs import run_in_parallel
from habitat_sdb.studies.statistics import estimates, named_clients
from habitat_sdb.studies.tables import table_files, write_tables
from habitat_sdb.studies.trials import Outcome, Trial

# A study's trials, by the arm's number and the seed.
Trials = Mapping[tuple[int, int], Trial]


def run(arguments: Namespace) -> None:
    """Runs a study's unfinished trials and writes its tables. With --arm or --seed it only runs those trials."""
    study = with_fine_tuning(load_study(arguments.name), arguments.scale, arguments.overrides)
    name = Path(arguments.name).stem
    out = arguments.out or Path("runs", name)
    check_writable("--out", [out])
    seeds = range(arguments.seeds) if arguments.seed is None else [arguments.seed]
    trials = _plan_trials(study, seeds, out, arguments)
    if arguments.arm is not None or arguments.seed is not None:
        _run_trials(study, trials, out, arguments)
        return

    provenance = Provenance(
        request={"study": json.loads(msgspec.json.encode(study))},
        source={"trials": [trial.folder.name for trial in trials.values()], "seeds": len(seeds)},
        notes={"scale": arguments.scale, "settings": arguments.overrides},
    )
    output = table_files(out, name, provenance)
    # This comes before the trials, so that a study which is stopped leaves no table to be taken for its own.
    output.clear_for(provenance)
    _run_trials(study, trials, out, arguments)
    outcomes_by_arm = [[_outcome(trials[number, seed]) for seed in seeds] for number in range(len(study.arms))]
    caption = _caption(study, [trial.config for trial in trials.values()], outcomes_by_arm, arguments.overrides)
    page = write_tables(output, caption, list(estimates(study, outcomes_by_arm)))
    output.record(provenance)
    print(f"{page}\nWrote {output.path}, .csv and .tex")


def _plan_trials(study: Study, seeds: Sequence[int], out: Path, arguments: Namespace) -> Trials:
    """Returns the trials that the arguments ask for, having checked every arm's settings."""
    given = flatten(parse_overrides(arguments.overrides))
    if "seed" in given:
        raise UserError("A study sets each run's seed. Use --seeds N, or --seed S for one.")
    if arguments.arm is not None and arguments.arm >= len(study.arms):
        raise UserError(f"--arm must be 0 to {len(study.arms) - 1}: {', '.join(arm.name for arm in study.arms)}.")
    check_arms_stay_apart(study, arguments.scale, arguments.overrides)
    check_backbone_settings(study, arguments.scale, arguments.overrides)
    trials = {}
    # Arms share backbones, and planning one reads all its data.
    backbones: dict[str, Trial] = {}
    for seed in seeds:
        configs = [
            located(arm_config(study, arm, arguments.scale, seed, arguments.overrides), arguments) for arm in study.arms
        ]
        check_arms(study, configs, given)
        for number, config in enumerate(configs):
            if arguments.arm not in (None, number):
                continue
            start = backbone_config(study, study.arms[number], arguments.scale, seed, arguments.overrides)
            if start and repr(start) not in backbones:
                backbones[repr(start)] = Trial.within(out, located(start, arguments))
            trials[number, seed] = Trial.within(out, config, given.get("eval.episodes"), backbones.get(repr(start)))
    return trials


def _run_trials(study: Study, trials: Trials, out: Path, arguments: Namespace) -> None:
    """Runs the unfinished trials, in this process or in several. Trials that share a folder run once."""
    key_by_folder = {trial.folder: key for key, trial in trials.items() if not trial.outcome()}
    unfinished = list(key_by_folder.values())
    jobs = arguments.jobs or torch.cuda.device_count()
    if jobs > 1 and len(unfinished) > 1:
        command = [sys.executable, "-m", "habitat_sdb", "study", arguments.name, *arguments.overrides]
        command += [f"--out={out}", f"--scale={arguments.scale}"]
        command += [f"--data={root}" for root in arguments.data or ()]
        # In this order, jobs that run together have different seeds, and so seldom wait for one backbone.
        run_in_parallel([[*command, f"--arm={number}", f"--seed={seed}"] for number, seed in sorted(unfinished)], jobs)
        return
    # A signal that comes as one trial ends must still stop the next.
    with preemption.deferred():
        for number, seed in unfinished:
            if preemption.requested():
                raise preemption.Preempted
            trial = trials[number, seed]
            print(f"{study.arms[number].name}, seed {seed}: {trial.folder}", file=sys.stderr)
            trial.run(arguments.scale)


def _outcome(trial: Trial) -> Outcome:
    outcome = trial.outcome()
    if outcome is None:
        # The trial's own process found other data, and so wrote to another folder.
        raise UserError("The data changed while the study ran. Run it again.")
    return outcome


def _caption(
    study: Study, configs: Sequence[Config], outcomes_by_arm: Sequence[Sequence[Outcome]], overrides: Sequence[str]
) -> str:
    """Returns the study's description, with the pictures, seeds and settings that made its tables."""
    outcomes = [outcome for of_arm in outcomes_by_arm for outcome in of_arm]
    protocols = [f"protocol={outcome.protocol}" for outcome in outcomes]
    settings = " ".join(dict.fromkeys([*protocols, *overrides]))
    pictures = "; ".join(dict.fromkeys(outcome.pictures for outcome in outcomes))
    caption = f"{study.about} Pictures: {pictures}. Seeds: {len(outcomes_by_arm[0])}. Settings: {settings}."
    clients = named_clients(outcomes)
    if clients:
        caption += f" The tables of houses and of controls cover only the {counted(len(clients), 'client')}."
    targets = dict.fromkeys(f"{config.federated.target_loss:g}" for config in configs if config.is_federated)
    if targets:
        caption += f" The target loss is {' or '.join(targets)}."
    return caption
