"""`habitat-sdb features`."""

from argparse import Namespace

from habitat_sdb.cli.options import experiment_config, leading_experiment
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.vision import FEATURE_SUFFIXES
from habitat_sdb.data.folder import open_data
from habitat_sdb.envs.scene_assets import open_assets
from habitat_sdb.reports.tables import picture_label
from habitat_sdb.vision.extraction import extract


def run(arguments: Namespace) -> None:
    if arguments.out.suffix.lower() not in FEATURE_SUFFIXES:
        raise UserError(f"--out must end in {', '.join(FEATURE_SUFFIXES)}, not '{arguments.out.suffix}'.")
    config = experiment_config(leading_experiment(arguments), arguments)
    vision = config.vision.with_changes({"tune": 0, "pixels": False})
    data = open_data(config.data, config.benchmark.name)
    device = resolve_device(config.device)
    # The demo has pictures of its own houses only.
    own = open_data(DataConfig(), "demo") if config.vision.houses == "demo" else data
    assets = open_assets(vision, data, arguments.scan or own.scans(), device)
    wrote = extract(arguments.out, assets.vision, assets.graphs.houses, assets.panoramas, device)
    contents = f"{len(assets.graphs.viewpoint_N):,} viewpoints, 36 x {assets.panoramas.width} each"
    print(
        f"{'Wrote' if wrote else 'Already complete:'} {arguments.out}: {contents}, from {picture_label(assets.vision)}"
    )
