"""The settings that Flower reads from environment variables."""

import os
from importlib.util import find_spec

from habitat_sdb.common.errors import UserError

# With these, Flower contacts nobody but the federation's server, and installs nothing.
FLOWER_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def prepare_flower() -> None:
    """Checks that Flower is installed and keeps it offline. Call it before Flower is imported, which reads these."""
    if not find_spec("flwr"):
        raise UserError(
            "A federation across computers needs Flower. "
            "Install this package with its `flower` extra, on Python 3.11 or later."
        )
    os.environ.update(FLOWER_OFFLINE)
