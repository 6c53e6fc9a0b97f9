"""`habitat-sdb report`."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from habitat_sdb.api.sources import (
    caveats_of,
    check_alike,
    check_fits,
    is_predictions,
    run_of,
    shared_config,
    split_holding,
)
from habitat_sdb.cli.options import evaluation_changes
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_records
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import open_data
from habitat_sdb.data.predictions import Prediction
from habitat_sdb.reports.page.agents import read_agent
from habitat_sdb.reports.page.writing import Report, check_outputs
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.origin import titled
from habitat_sdb.trainers.results import EvaluationJob

_MOST_SOURCES = 8


def run(arguments: Namespace) -> None:
    named = [word for word in arguments.overrides if "=" not in word or Path(word).exists()]
    arguments.overrides = [word for word in arguments.overrides if word not in named]
    sources = [Path(word).expanduser() for word in named]
    if not 0 < len(sources) <= _MOST_SOURCES:
        raise UserError(f"Give 1 to {_MOST_SOURCES} runs or predictions files.")
    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not '{arguments.out.suffix}'.")
    check_outputs(arguments.out, arguments.figures)
    config = shared_config(sources, arguments.overrides, arguments.data)
    data = open_data(config.data, config.benchmark.name)
    wanted = [p.episode_id for file in filter(is_predictions, sources) for p in read_records(file, Prediction)]
    split, episodes = split_holding(wanted, config, data, arguments.split)

    names = [source.resolve().name for source in sources]
    agents = []
    for source, name in zip(sources, names, strict=True):
        run_folder = run_of(source)
        title = name if Counter(names)[name] == 1 else str(source)
        if run_folder and not is_predictions(source):
            job = _evaluated(run_folder, config, split, arguments)
            file = job.slot.path
            # The page's heading names the first run's pictures.
            caveats = [*job.origin.caveats, *{picture_label(job.config.vision)} - {picture_label(config.vision)}]
        else:
            file = source
            caveats = caveats_of(file)
        check_fits(file, episodes, data, config.benchmark.shuffle_instructions)
        agents.append(read_agent(titled(title, caveats), file, run_folder, episodes, data, config.metric_options))
    report = Report(agents, episodes, split, config, data, arguments.pictures, arguments.episode)
    report.write(arguments.out, arguments.figures)
    print(f"Wrote {arguments.out}" + (f" and {arguments.figures}" if arguments.figures else ""))


def _evaluated(run_folder: RunFolder, config: Config, split: str, arguments: Namespace) -> EvaluationJob:
    """Evaluates the run, unless it has predictions that these very weights, settings and data made."""
    job = EvaluationJob(run_folder, split, changes=evaluation_changes(arguments))
    check_alike(run_folder.path, job.config, config)
    if not job.done:
        job.run()
    return job
