"""Flower's SuperLink with a password on its Control API, and our client for that API.

The stock program lets anyone who can reach its port, and so every user of the machine, register nodes and start runs.
Run as a program, this takes the stock one's arguments.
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


def _password() -> str:
    """It lies in Flower's folder, which `workplace` makes private."""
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


def start_run(address: str, authority: bytes, keys: Mapping[str, Path], app: Path) -> None:
    """Registers each house's public key under the house's name, and then starts the app."""
    bundle = build_fab_from_disk(app)
    try:
        with closing(ControlHttpClient.from_server_address(address, False, authority, [_SendPassword()])) as control:
            for house, key in keys.items():
                control.RegisterNode(RegisterNodeRequest(public_key=_as_pem(key), name=house))
            control.StartRun(StartRunRequest(fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)))
    except httpx.HTTPError as error:
        raise UserError(f"The SuperLink refused to start the run. superlink.log says why ({error!r:.200}).") from error


def _as_pem(key: Path) -> bytes:
    try:
        return load_ssh_public_key(key.read_bytes()).public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    except ValueError as error:
        raise UserError(f"{key} is not a public key. Delete it, and run `federation init` for that house.") from error


if __name__ == "__main__":
    from flwr.superlink.cli.flower_superlink import _parse_superlink_lifespan_config, _run_superlink_http_api

    settings = _parse_superlink_lifespan_config()
    settings.authn_plugin = _RequirePassword()
    _run_superlink_http_api(settings)
