"""The settings under which a trained agent can walk in other houses than its own."""

from collections.abc import Sequence
from typing import Any

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.datasets import is_demo
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.vision.sources.factory import resolve_source

# The entry of benchmark.mix in which an adapted run keeps its earlier training data and pictures.
EARLIER_SET = "earlier"


def config_for_scans(config: Config, scans: Sequence[str]) -> Config:
    """Returns a run's config for these houses. An added house is drawn from its mesh, by the run's own camera."""
    config = _reaching(config, scans)
    data = open_data(config.data, config.benchmark.name)
    vision = config.vision
    added = [scan for scan in scans if data.added(scan)]
    if vision.houses == "added" and len(added) < len(set(scans)):
        vision = vision.with_changes(_earlier_pictures(config))
    if added and vision.objects:
        raise UserError(
            f"This agent looks for {config.benchmark.name}'s objects, which nobody has outlined in {added[0]}. "
            "Use an agent that follows routes, such as one trained on R2R."
        )
    if added and vision.source != "mesh":
        width, height, _ = vision.camera
        vision = vision.with_changes({"source": "mesh", "width": width, "height": height, "checksum": None})
    return config.with_changes({"vision": resolve_source(vision, data, scans)})


def _reaching(config: Config, scans: Sequence[str]) -> Config:
    """Adds the default data folder, where `data add-scan` writes unless told otherwise, if it has one of the houses."""
    data = open_data(config.data, config.benchmark.name)
    default = DataFolder(DataConfig())
    found = (default.added(scan) for scan in scans if not data.added(scan))
    roots = [str(folder.parents[2].absolute()) for folder in found if folder]
    return config.with_changes({"data.roots": list(dict.fromkeys([*config.data.roots, *roots]))}) if roots else config


def _earlier_pictures(config: Config) -> dict[str, Any]:
    """Returns the pictures of the benchmark's own houses, for a run that was last trained in added ones."""
    earlier = config.benchmark.mix.get(EARLIER_SET)
    if earlier and earlier.houses and earlier.source:
        kept = config.vision.checksum if earlier.source == config.vision.source else None
        return {"houses": earlier.houses, "source": earlier.source, "checksum": kept}
    return {"houses": "demo"} if is_demo(config.benchmark.name) else {}
