"""The settings under which a trained agent can walk in other houses than its own."""

from collections.abc import Sequence

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import open_data
from habitat_sdb.vision.sources.factory import resolve_source


def config_for_scans(config: Config, scans: Sequence[str]) -> Config:
    """Returns a run's config for these houses. An added house is drawn from its mesh, by the run's own camera."""
    data = open_data(config.data, config.benchmark.name)
    vision = config.vision
    added = [scan for scan in scans if data.added(scan)]
    if added and vision.objects:
        raise UserError(
            f"This agent looks for {config.benchmark.name}'s objects, which nobody has outlined in {added[0]}. "
            "Use an agent that follows routes, such as one trained on R2R."
        )
    if added and vision.source != "mesh":
        width, height, _ = vision.camera
        vision = vision.with_changes({"source": "mesh", "width": width, "height": height, "checksum": None})
    return config.with_changes({"vision": resolve_source(vision, data, scans)})
