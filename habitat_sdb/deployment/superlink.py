"""Flower's SuperLink with a password on its Control API, and our client for that API.

The stock program lets anyone who can reach its port, and so every user of the machine, register nodes and start runs.
It has no option for a password, and the `flwr` command cannot send one. Run as a program, this module takes the stock
one's arguments.
"""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key
from flwr.cli.build import build_fab_from_disk
from flwr.common.constant import ACCESS_TOKEN_KEY
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.control import ControlHttpClient
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin

from habitat_sdb.common.errors import UserError

_PLACEHOLDER_PROJECT = """
[project]
name = "habitat-sdb"
version = "1.0.0"

[tool.flwr.app]
publisher = "habitat-sdb"
components = { serverapp = "unused:app", clientapp = "unused:app" }
"""


def _password() -> str:
    """Returns the password that `flower_home` wrote, in a folder that only this user can read."""
    return Path(os.environ["FLWR_HOME"], "password").read_text()


class _RequirePassword(NoOpControlAuthnPlugin):
    def validate_tokens_in_metadata(self, metadata: Sequence[tuple[str, str]]) -> tuple[bool, Any]:
        if not hmac.compare_digest(dict(metadata).get(ACCESS_TOKEN_KEY, "").encode(), _password().encode()):
            return False, None
        return super().validate_tokens_in_metadata(metadata)


class _SendPassword:
    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        context.request.headers["authorization"] = f"Bearer {_password()}"
        return call_next(context)


def start_run(address: str, authority: bytes, keys: Mapping[str, Path], scratch: Path) -> None:
    """Registers each client's public key under the client's name, and then starts a run."""
    bundle = _placeholder_bundle(scratch / "habitat-sdb")
    try:
        with closing(ControlHttpClient.from_server_address(address, False, authority, [_SendPassword()])) as control:
            for client, key in keys.items():
                control.RegisterNode(RegisterNodeRequest(public_key=_as_pem(key), name=client))
            control.StartRun(StartRunRequest(fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)))
    except httpx.HTTPError as error:
        raise UserError(f"The SuperLink refused to start the run. superlink.log says why ({error!r:.200}).") from error


def _placeholder_bundle(folder: Path) -> bytes:
    """Returns a Flower app bundle (FAB) with no code. A run must have one, but our executor never opens it."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text(_PLACEHOLDER_PROJECT)
    return build_fab_from_disk(folder)


def _as_pem(key: Path) -> bytes:
    try:
        return load_ssh_public_key(key.read_bytes()).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    except ValueError as error:
        raise UserError(f"{key} is not a public key. Delete it, and run `federation init` for that client.") from error


if __name__ == "__main__":
    from flwr.superlink.cli.flower_superlink import _parse_superlink_lifespan_config, _run_superlink_http_api

    settings = _parse_superlink_lifespan_config()
    settings.authn_plugin = _RequirePassword()
    _run_superlink_http_api(settings)
