"""Starting a federation's server or one of its clients, with the programs that each needs."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import Any

from habitat_sdb.common.errors import UserError, counted
from habitat_sdb.configs.schema import Config
from habitat_sdb.deployment import superlink, supernode
from habitat_sdb.deployment.client_app import Client, build_client_app
from habitat_sdb.deployment.credentials import LOOPBACK, read_server_config, registered_clients, split_address
from habitat_sdb.deployment.executor import Executor
from habitat_sdb.deployment.processes import ChildProcess, flower_home, free_port, is_listening
from habitat_sdb.deployment.server_app import build_server_app
from habitat_sdb.runs.folder import RunFolder

_POLL_S = 0.2
_RETRY_S = 3
_RECONNECT_S = 10
_REFUSAL = "The server does not know this client's key, or counts the client as connected already."


def serve(folder: Path, config: Config, out: Path, listen: str | None = None) -> None:
    """Runs the server of the credentials in `folder` until the run in `out` has finished its rounds.

    The SuperLink listens on loopback alone. Clients reach nginx, which passes on only the Fleet API.
    """
    folder = folder.resolve()
    host, port = split_address(listen or read_server_config(folder).address)
    nginx = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    if not nginx:
        raise UserError("A server needs nginx, which keeps clients from Flower's Control API. Install it.")
    if not config.is_federated or config.protocol == "paper":
        raise UserError("A server needs trainer=federated, and protocol=corrected: clients cannot share an optimiser.")
    keys = _client_keys(folder, config)
    # The episodes of val_seen lie with the clients.
    splits = [split for split in config.benchmark.validation_splits if not split.startswith("val_seen")]
    config = config.with_changes({"federated.clients": list(keys), "benchmark.validation_splits": splits})

    with flower_home(folder) as scratch:
        link_port = free_port()
        with _start_superlink(folder, scratch, link_port) as link:
            link.wait_until_listening(link_port)
            authority = (folder / "ca.crt").read_bytes()
            superlink.start_run(f"{LOOPBACK}:{link_port}", authority, keys, scratch)
            with _reverse_proxy(nginx, folder, scratch, f"{host}:{port}", link_port):
                print(f"Serving {counted(len(keys), 'client')} on {host}:{port}", file=sys.stderr, flush=True)
                executor = Executor(link_port, scratch / "secret", authority)
                executor.run_server_app(build_server_app(config, RunFolder(out)))


def join(folder: Path, own_settings: dict[str, Any]) -> None:
    """Runs the client of the credentials in `folder` until the rounds are over. It waits for a server that is away."""
    client = Client(folder.resolve(), own_settings)
    with flower_home(client.folder) as scratch:
        refused_since = None
        while not client.finished:
            _wait_for_server(client.node_config.address)
            exit_status = _run_supernode(client, scratch)
            # A client that was killed is refused like a stranger, but only until its heartbeat has run out.
            if exit_status != supernode.REFUSED:
                refused_since = None
            elif refused_since is None:
                refused_since = time.monotonic()
                print(f"{_REFUSAL} Trying again for {supernode.HEARTBEAT_TIMEOUT_S} s.", file=sys.stderr, flush=True)
            elif time.monotonic() - refused_since > supernode.HEARTBEAT_TIMEOUT_S:
                raise UserError(_REFUSAL)


def _client_keys(folder: Path, config: Config) -> dict[str, Path]:
    """Returns the public key's file of each client in `federated.clients`, or of every registered one."""
    registered = registered_clients(folder)
    unknown = set(config.federated.clients) - set(registered)
    if unknown:
        raise UserError(f"{min(unknown)} has no key in {folder}. Add it with `federation init`.")
    return {client: registered[client] for client in sorted(config.federated.clients or registered)}


def _local_api_options(scratch: Path, port: int) -> list[str]:
    """Returns the options that keep a Flower program's APIs on loopback, and leave its tasks to our executor."""
    options = ["--host", LOOPBACK, "--port", str(port)]
    options += ["--isolation", "process"]
    options += ["--superexec-auth-secret-file", str(scratch / "secret")]
    return options


def _start_superlink(folder: Path, scratch: Path, port: int) -> ChildProcess:
    command = [sys.executable, "-m", superlink.__name__, *_local_api_options(scratch, port), "--enable-supernode-auth"]
    # nginx finds these copies too.
    command += ["--ssl-ca-certfile", shutil.copy(folder / "ca.crt", str(scratch))]
    command += ["--ssl-certfile", shutil.copy(folder / "server.crt", str(scratch))]
    command += ["--ssl-keyfile", shutil.copy(folder / "server.key", str(scratch))]
    return ChildProcess(command, folder / "superlink.log")


@contextmanager
def _reverse_proxy(nginx: str, folder: Path, scratch: Path, address: str, link_port: int) -> Iterator[None]:
    """Runs nginx on `address` in front of the SuperLink. The block begins once nginx has started."""
    template = Template(Path(__file__).with_name("nginx.conf").read_text())
    (scratch / "nginx.conf").write_text(template.substitute(listen=address, link_port=link_port))
    with ChildProcess([nginx, "-p", scratch, "-c", "nginx.conf", "-e", "stderr"], folder / "nginx.log") as proxy:
        while not (scratch / "nginx.pid").exists():
            proxy.check_running()
            time.sleep(_POLL_S)
        yield


def _wait_for_server(address: str) -> None:
    host, port = split_address(address)
    if not is_listening(host, port):
        print(f"Waiting for the server at {address}", file=sys.stderr, flush=True)
    while not is_listening(host, port):
        time.sleep(_RETRY_S)


def _run_supernode(client: Client, scratch: Path) -> int | None:
    """Answers the server's messages until the rounds are over or the SuperNode exits. Returns its exit status."""
    port = free_port()
    command = [sys.executable, "-m", supernode.__name__, *_local_api_options(scratch, port)]
    command += ["--superlink", client.node_config.address]
    command += ["--max-wait-time", str(_RECONNECT_S)]
    command += ["--root-certificates", str(client.folder / "ca.crt")]
    command += ["--auth-supernode-private-key", str(client.folder / "key")]
    app = build_client_app(client)
    with ChildProcess(command, client.folder / "supernode.log") as node:
        executor = Executor(port, scratch / "secret")
        while node.exit_status is None and not client.finished:
            executor.run_client_app(app)
            time.sleep(_POLL_S)
        # This gives the last reply time to leave, or a server time to come back.
        time.sleep(_RETRY_S)
    return node.exit_status
