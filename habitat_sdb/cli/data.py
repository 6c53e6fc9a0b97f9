"""`habitat-sdb data fetch`, `check` and `stand-ins`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from habitat_sdb.cli.options import data_folders, experiment_config, leading_experiment
from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.paths import pin_paths
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder, scene_file

if TYPE_CHECKING:
    from habitat_sdb.data.fetching import Collection

# A server that has failed this often in a row is not asked for the rest of a collection.
_MOST_FAILURES = 3


def run(arguments: Namespace) -> None:
    """Runs the task that the arguments name."""
    {"fetch": _fetch, "check": _check, "stand-ins": _stand_ins}[arguments.task](arguments)


def _fetch(arguments: Namespace) -> None:
    from habitat_sdb.data.fetching import catalogue

    known = catalogue()
    words = [word for word in arguments.overrides if "=" not in word] or ["r2r"]
    settings = [word for word in arguments.overrides if "=" in word]
    # The data folder need not exist yet.
    roots = DataFolder(DataConfig(roots=arguments.data or [])).roots
    located = {"data.roots": list(map(str, roots))}
    configs = [pin_paths(load_config(word, settings).with_changes(located)) for word in words if word not in known]
    names = [word for word in words if word in known]
    for config in configs:
        names += _collections_for(config)
    names = [name for name in names if name in known]
    wanted = {name: known[name] for name in ["graphs", *names]} if names else {}

    for name, collection in wanted.items():
        print(f"{name}: {collection.terms}")
    if wanted and not (arguments.accept_terms or _accepts_terms()):
        raise UserError("Nothing was downloaded. To accept the terms above, add --accept-terms.")
    problems = []
    for name, collection in wanted.items():
        problems += _fetch_collection(name, collection, roots[-1], arguments.mirror)
    for config in configs:
        from habitat_sdb.trainers.data_check import fetch_models

        try:
            print(f"Models in the Hugging Face cache: {', '.join(fetch_models(config)) or 'none are needed'}")
        except UserError as error:
            problems.append(error)
    if problems:
        raise UserError("\nerror: ".join(map(str, problems)))


def _collections_for(config: Config) -> list[str]:
    """Returns the names of what an experiment needs from the catalogue."""
    names = [config.benchmark.name]
    names += {"stand_ins": ["labels"], "matterport3d": ["pictures"]}.get(config.vision.houses, [])
    for training_set in config.benchmark.mix.values():
        if training_set.dataset:
            names.append(training_set.dataset)
        if training_set.houses in ("hm3d", "gibson", "mixed"):
            names.append("scalevln")
    if config.trainer == "pretrain" and config.vision.houses != "demo":
        names.append("pretraining")
    return names


def _accepts_terms() -> bool:
    return sys.stdin.isatty() and input("Accept these terms? [y/N] ").lower() == "y"


def _fetch_collection(name: str, collection: "Collection", root: Path, mirror: str | None) -> list[UserError]:
    """Downloads all of a collection that can be had, and returns what went wrong."""
    from habitat_sdb.data.fetching import fetch

    problems = []
    fetched = []
    failures = 0
    for download in collection.files:
        try:
            fetched.append(fetch(download, root, mirror))
            failures = 0
        except UserError as error:
            problems.append(error)
            # A file that is there but differs is no fault of the server's.
            if not (root / download.path).exists():
                failures += 1
        if failures == _MOST_FAILURES:
            break
    if fetched:
        print(f"{name}: {sum(fetched)} files downloaded to {root}, {fetched.count(False)} already there")
    if collection.by_hand:
        print(f"{name}: {collection.by_hand.format(root=root)}")
    return problems


def _check(arguments: Namespace) -> None:
    config = experiment_config(leading_experiment(arguments), arguments)
    from habitat_sdb.reports.tables import picture_label
    from habitat_sdb.trainers.data_check import DataCheck

    found = DataCheck(config)
    if found.problems:
        print(*found.problems, sep="\n")
        raise UserError(f"Problems found: {len(found.problems)}. `habitat-sdb data fetch` downloads the public files.")
    amounts = f"{counted(found.episodes, 'episode')} in {counted(len(found.houses), 'house')}"
    print(f"Ready: {amounts}; {picture_label(found.vision)}.")


def _stand_ins(arguments: Namespace) -> None:
    from habitat_sdb.data.generated.stand_ins import write_stand_ins

    # With no --out, the last folder is written to, and need not exist yet.
    data = DataFolder(DataConfig(roots=data_folders(arguments) if arguments.out else arguments.data or []))
    root = arguments.out or data.roots[-1]
    count, with_objects = write_stand_ins(data, root)
    also = ", each also with REVERIE's objects," if with_objects else ""
    print(f"Wrote {count} stand-in houses{also} to {root / scene_file('stand_ins', 'any').parents[1]}.")
    print("Use them with vision.houses=stand_ins" + ("." if root in data.roots else f" and a further --data {root}."))
