"""`habitat-sdb data fetch`, `check` and `stand-ins`."""

import sys
from argparse import Namespace

from habitat_sdb.cli.options import data_folders, experiment_config, leading_experiment
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.folder import DataFolder, scene_file


def run(arguments: Namespace) -> None:
    {"fetch": _fetch, "check": _check, "stand-ins": _stand_ins}[arguments.task](arguments)


def _fetch(arguments: Namespace) -> None:
    from habitat_sdb.data.fetching import catalogue, fetch

    known = catalogue()
    words = [word for word in arguments.overrides if "=" not in word] or ["r2r"]
    arguments.overrides = [word for word in arguments.overrides if "=" in word]
    # The data folder need not exist yet.
    configs = [load_config(word, arguments.overrides) for word in words if word not in known]
    names = [
        *(word for word in words if word in known),
        *(c.benchmark.name for c in configs if c.benchmark.name in known),
    ]
    for config in configs:
        names += {"stand_ins": ["labels"], "matterport3d": ["pictures"]}.get(config.vision.houses, [])
    wanted = {name: known[name] for name in ["graphs", *names]} if names else {}
    root = DataFolder(DataConfig(roots=arguments.data or [])).roots[-1]

    for name, collection in wanted.items():
        print(f"{name}: {collection.terms}")
    if (
        wanted
        and not arguments.accept_terms
        and not (sys.stdin.isatty() and input("Accept these terms? [y/N] ").lower() == "y")
    ):
        raise UserError("Nothing was downloaded. To accept the terms above, add --accept-terms.")
    problems = []
    for name, collection in wanted.items():
        fetched = []
        for download in collection.files:
            try:
                fetched.append(fetch(download, root, arguments.mirror))
            except UserError as error:
                problems.append(error)
                if not (root / download.path).exists():
                    break
        if fetched:
            print(f"{name}: {sum(fetched)} files downloaded to {root}, {fetched.count(False)} already there")
        if collection.by_hand:
            print(f"{name}: {collection.by_hand.format(root=root)}")
    for config in configs:
        from habitat_sdb.trainers.data_check import fetch_models

        print(f"Models in the Hugging Face cache: {', '.join(fetch_models(config)) or 'none are needed'}")
    if problems:
        raise UserError("\nerror: ".join(map(str, problems)))


def _check(arguments: Namespace) -> None:
    config = experiment_config(leading_experiment(arguments), arguments)
    from habitat_sdb.reports.tables import picture_label
    from habitat_sdb.trainers.data_check import DataCheck

    found = DataCheck(config)
    print(*found.problems, sep="\n", end="\n" * bool(found.problems))
    if found.problems:
        raise UserError(f"Problems found: {len(found.problems)}. `habitat-sdb data fetch` downloads the public files.")
    print(f"Ready: {found.episodes:,} episodes in {len(found.houses)} houses; {picture_label(found.vision)}.")


def _stand_ins(arguments: Namespace) -> None:
    from habitat_sdb.data.generated.stand_ins import write_stand_ins

    # With no --out, the last folder is written to, and need not exist yet.
    data = DataFolder(DataConfig(roots=data_folders(arguments) if arguments.out else arguments.data or []))
    root = arguments.out or data.roots[-1]
    count, with_objects = write_stand_ins(data, root)
    also = ", each also with REVERIE's objects," if with_objects else ""
    print(f"Wrote {count} stand-in houses{also} to {root / scene_file('stand_ins', 'any').parents[1]}.")
    print("Use them with vision.houses=stand_ins" + ("." if root in data.roots else f" and a further --data {root}."))
