"""Starting a server or a home."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from string import Template
from typing import Any

import tomli_w
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE
from flwr.supercore.error import ApiErrorCode

from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.configs.loading import to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.deployment import client_app, server_app, superlink
from habitat_sdb.deployment.credentials import LOOPBACK, read_card, registered_houses, split_address
from habitat_sdb.deployment.processes import Child, flower_program, free_port, listens, workplace
from habitat_sdb.deployment.tasks import Runtime

_POLL_S = 0.2
_RETRY_S = 3
_RECONNECT_S = 10
# A SuperNode that has lost its SuperLink says so, but does not always exit.
_LOST = "ERROR"
# Flower refuses a stranger and a killed home alike, the latter until its heartbeat has run out.
_REFUSED = f"[code: {ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED.value}]"
_REFUSAL = "The server does not know this home's key, or counts the home as connected already."
_FORGOTTEN_S = (HEARTBEAT_PATIENCE + 1) * HEARTBEAT_DEFAULT_INTERVAL


def serve(folder: Path, config: Config, out: Path, listen: str | None = None) -> None:
    """The SuperLink listens on loopback alone. Homes reach nginx, which passes on only the Fleet API."""
    folder, houses = folder.resolve(), registered_houses(folder.resolve())
    host, port = split_address(listen or read_card(folder, of_home=False).address)
    if not (nginx := shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")):
        raise UserError("A server needs nginx, which keeps homes from Flower's Control API. Install it.")
    if not config.is_federated or config.protocol == "paper":
        raise UserError("A server needs trainer=federated, and protocol=corrected: homes cannot share an optimiser.")
    if unknown := set(config.federated.clients) - set(houses):
        raise UserError(f"{min(unknown)} has no key in {folder}. Add it with `federation init`.")
    clients = sorted(config.federated.clients or houses)
    # Those episodes lie in the homes.
    splits = [split for split in config.benchmark.validation_splits if not split.startswith("val_seen")]
    config = config.with_changes({"federated.clients": clients, "benchmark.validation_splits": splits})

    with workplace(folder) as scratch:
        inner = free_port()
        command = [sys.executable, "-m", superlink.__name__, "--host", LOOPBACK, "--port", str(inner)]
        command += ["--enable-supernode-auth"]
        command += ["--isolation", "process", "--superexec-auth-secret-file", str(scratch / "secret")]
        for option, name in (("ca-certfile", "ca.crt"), ("certfile", "server.crt"), ("keyfile", "server.key")):
            command += [f"--ssl-{option}", shutil.copy(folder / name, str(scratch))]
        with Child(command, folder / "superlink.log") as link:
            link.wait_for(inner)
            authority = (folder / "ca.crt").read_bytes()
            keys = {house: houses[house] for house in config.federated.clients}
            superlink.start_run(f"{LOOPBACK}:{inner}", authority, keys, _app_folder(scratch))
            template = Template(Path(__file__).with_name("nginx.conf").read_text())
            (scratch / "nginx.conf").write_text(template.substitute(listen=f"{host}:{port}", inner=inner))
            with Child([nginx, "-p", scratch, "-c", "nginx.conf", "-e", "stderr"], folder / "nginx.log") as proxy:
                while not (scratch / "nginx.pid").exists():
                    proxy.check()
                    time.sleep(_POLL_S)
                print(f"Serving {counted(len(keys), 'home')} on {host}:{port}", file=sys.stderr, flush=True)
                runtime = Runtime(inner, scratch / "secret", authority)
                runtime.run_server(server_app.app, settings=json.dumps(to_settings(config)), out=str(out))


def _app_folder(scratch: Path) -> Path:
    """A Flower app that holds no code, only the names of ours."""
    app = {
        "publisher": "habitat-sdb",
        "components": {"serverapp": f"{server_app.__name__}:app", "clientapp": f"{client_app.__name__}:app"},
    }
    project = {"project": {"name": "habitat-sdb", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (folder := scratch / "habitat-sdb").mkdir()
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project))
    return folder


def join(folder: Path, settings: dict[str, Any]) -> None:
    """Until the server says that the rounds are over. A server that goes away is waited for."""
    folder = folder.resolve()
    home = client_app.home_in(str(folder))
    address = read_card(folder, of_home=True).address
    home.own_settings = settings
    with workplace(folder) as scratch:
        (scratch / "node.toml").write_text(tomli_w.dumps({"home": str(folder)}))
        refused_since = None
        while not home.finished:
            if not listens(*split_address(address)):
                print(f"Waiting for the server at {address}", file=sys.stderr, flush=True)
            while not listens(*split_address(address)):
                time.sleep(_RETRY_S)
            port = free_port()
            command: list = [
                flower_program("flower-supernode"),
                "--superlink",
                address,
                "--host",
                LOOPBACK,
                "--port",
                str(port),
            ]
            command += ["--max-wait-time", str(_RECONNECT_S)]
            command += ["--root-certificates", folder / "ca.crt", "--auth-supernode-private-key", folder / "key"]
            command += ["--isolation", "process", "--superexec-auth-secret-file", scratch / "secret"]
            with Child([*command, "--node-config", scratch / "node.toml"], folder / "supernode.log") as node:
                runtime = Runtime(port, scratch / "secret")
                while node.alive and not (home.finished or node.has_said(_LOST)):
                    runtime.run_client(client_app.app)
                    time.sleep(_POLL_S)
                # Time for the last reply to leave, or for a server to come back.
                time.sleep(_RETRY_S)
            if not node.has_said(_REFUSED):
                refused_since = None
            elif refused_since is None:
                refused_since = time.monotonic()
                print(f"{_REFUSAL} Trying again for {_FORGOTTEN_S} s.", file=sys.stderr, flush=True)
            elif time.monotonic() - refused_since > _FORGOTTEN_S:
                raise UserError(_REFUSAL)
