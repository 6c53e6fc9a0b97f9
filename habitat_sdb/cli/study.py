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
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.outputs import Provenance, check_writable
from habitat_sdb.configs.loading import flatten, parse_overrides
from habitat_sdb.studies.design import Study, arm_config, check_arms, check_arms_stay_apart, load_study
from habitat_sdb.studies.jobs import run_side_by_side
from habitat_sdb.studies.statistics import figures
from habitat_sdb.studies.tables import table_slot, write_tables
from habitat_sdb.studies.trials import Trial


def run(arguments: Namespace) -> None:
    study = load_study(arguments.name)
    name = Path(arguments.name).stem
    out = arguments.out or Path("runs", name)
    check_writable("--out", [out])
    seeds = range(arguments.seeds) if arguments.seed is None else [arguments.seed]
    trials = _trials(study, seeds, out, arguments)
    if arguments.arm is not None or arguments.seed is not None:
        _finish(study, trials, out, arguments)
        return

    made = Provenance(
        request={"study": json.loads(msgspec.json.encode(study))},
        source={"trials": [trial.folder.name for trial in trials.values()], "seeds": len(seeds)},
        notes={"scale": arguments.scale, "settings": arguments.overrides},
    )
    slot = table_slot(out, name, made)
    # Before the trials, so that a study which is stopped leaves no table to be taken for its own.
    slot.clear_for(made)
    _finish(study, trials, out, arguments)
    outcomes = [
        [outcome for seed in seeds if (outcome := trials[number, seed].outcome())] for number in range(len(study.arms))
    ]
    if any(len(own) < len(seeds) for own in outcomes):
        raise UserError("The data changed while the study ran. Run it again.")
    every = [outcome for own in outcomes for outcome in own]
    settings = " ".join(dict.fromkeys([*(f"protocol={outcome.protocol}" for outcome in every), *arguments.overrides]))
    pictures = "; ".join(dict.fromkeys(outcome.pictures for outcome in every))
    about = f"{study.about} Pictures: {pictures}. Seeds: {len(seeds)}. Settings: {settings}."
    page = write_tables(slot, about, list(figures(study, outcomes)))
    slot.record(made)
    print(f"{page}\nWrote {slot.path}, .csv and .tex")


def _trials(study: Study, seeds: Sequence[int], out: Path, arguments: Namespace) -> dict[tuple[int, int], Trial]:
    """By the arm's number and the seed."""
    given = flatten(parse_overrides(arguments.overrides))
    if "seed" in given:
        raise UserError("A study sets each run's seed. Use --seeds N, or --seed S for one.")
    if arguments.arm is not None and arguments.arm >= len(study.arms):
        raise UserError(f"--arm must be 0 to {len(study.arms) - 1}: {', '.join(arm.name for arm in study.arms)}.")
    check_arms_stay_apart(study, arguments.scale, arguments.overrides)
    trials = {}
    for seed in seeds:
        configs = [
            located(arm_config(study, arm, arguments.scale, seed, arguments.overrides), arguments) for arm in study.arms
        ]
        check_arms(study, configs, given)
        for number, config in enumerate(configs):
            if arguments.arm in (None, number):
                trials[number, seed] = Trial.within(out, config, given.get("eval.episodes"))
    return trials


def _finish(study: Study, trials: Mapping[tuple[int, int], Trial], out: Path, arguments: Namespace) -> None:
    to_do = list({trial.folder: key for key, trial in trials.items() if not trial.outcome()}.values())
    if min(jobs := arguments.jobs or torch.cuda.device_count(), len(to_do)) > 1:
        again = [sys.executable, "-m", "habitat_sdb", "study", arguments.name, *arguments.overrides, f"--out={out}"]
        again += [f"--scale={arguments.scale}", *(f"--data={root}" for root in arguments.data or ())]
        run_side_by_side([[*again, f"--arm={number}", f"--seed={seed}"] for number, seed in to_do], jobs)
        return
    # A signal that comes as one trial ends must still stop the next.
    with preemption.deferred():
        for number, seed in to_do:
            if preemption.requested():
                raise preemption.Preempted
            print(f"{study.arms[number].name}, seed {seed}: {trials[number, seed].folder}", file=sys.stderr)
            trials[number, seed].run(arguments.scale)
