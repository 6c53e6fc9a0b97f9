"""`habitat-sdb report`."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from habitat_sdb.cli.options import evaluation_changes
from habitat_sdb.cli.sources import check_alike, is_predictions, run_of, shared_config, split_holding
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_records
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import open_data
from habitat_sdb.data.predictions import Prediction
from habitat_sdb.reports.page.agents import read_agent
from habitat_sdb.reports.page.writing import Report
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.results import evaluate_run

_MOST_SOURCES = 8


def run(arguments: Namespace) -> None:
    sources = [Path(word) for word in arguments.overrides if "=" not in word or Path(word).exists()]
    arguments.overrides = [word for word in arguments.overrides if Path(word) not in sources]
    if not 0 < len(sources) <= _MOST_SOURCES:
        raise UserError(f"Give 1 to {_MOST_SOURCES} runs or predictions files.")
    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not '{arguments.out.suffix}'.")
    config = shared_config(sources, arguments)
    data = open_data(config.data, config.benchmark.name)
    wanted = [p.episode_id for file in filter(is_predictions, sources) for p in read_records(file, Prediction)]
    split, episodes = split_holding(wanted, config, data, arguments.split)

    names, agents = [source.resolve().name for source in sources], []
    for source, name in zip(sources, names, strict=True):
        home = run_of(source)
        file = source if is_predictions(source) or not home else _predictions_of(home, config, split, arguments)
        title = name if Counter(names)[name] == 1 else str(source)
        agents.append(read_agent(title, file, home, episodes, data, config.rules))
    report = Report(agents, episodes, split, config, data, arguments.pictures, arguments.episode)
    report.write(arguments.out, arguments.figures)
    print(f"Wrote {arguments.out}" + (f" and {arguments.figures}" if arguments.figures else ""))


def _predictions_of(home: RunFolder, config: Config, split: str, arguments: Namespace) -> Path:
    """Those that the run has, unless settings are given. Otherwise it is evaluated now."""
    own = home.open("best", changes := evaluation_changes(arguments))[1]
    check_alike(home.path, own, config)
    file = home.predictions_path(own, split)
    if arguments.overrides or not (file.exists() and home.traces_path(file).exists()):
        evaluate_run(home, split, changes=changes)
    return file
