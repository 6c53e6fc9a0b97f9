"""A real SuperLink, nginx and SuperNodes, each a process on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest
import requests
import torch

from habitat_sdb.runs.checkpoint import Checkpoint
from habitat_sdb.runs.log import read_log
from tests.helpers import command, stored_weights

pytest.importorskip("flwr")
pytestmark = pytest.mark.skipif(
    not shutil.which("nginx", path="/usr/sbin:/usr/bin:/usr/local/bin"), reason="needs nginx"
)

HOUSES = ["demo00", "demo01", "demo02"]
SETTINGS = ["demo_pfednavi", "federated.participation=1", "federated.local_epochs=0.3", "federated.w_max_steps=3"]
SETTINGS += ["federated.rounds=3", "eval.episodes=8", "benchmark.validation_splits=[val_unseen]"]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def started(*arguments):
            with (tmp_path / f"{arguments[1].name}.log").open("a") as log:
                process = subprocess.Popen(command("federation", *arguments), stdout=log, stderr=log)
            stack.callback(lambda: (process.kill(), process.wait()))
            return process

        yield started


def test_a_federation_survives_kills_refuses_strangers_and_gives_the_in_process_weights(start, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    keys = tmp_path / "keys"
    run = tmp_path / "run"
    cli("federation", "init", keys, "--address", address, "--house", *HOUSES, "stranger")
    (keys / "server" / "homes" / "stranger.pub").unlink()
    serve = ["serve", keys / "server", *SETTINGS, "--out", run]
    stranger = start("join", keys / "homes" / "stranger")
    server = start(*serve)
    clients = {house: start("join", keys / "homes" / house) for house in HOUSES}

    wait_until(lambda: "Serving" in (tmp_path / "server.log").read_text())
    for path in ("/v1/control/list-nodes", "/v1/runtime/acquire-task", "/v1/fleet/%2e%2e/control/list-nodes"):
        assert (
            requests.post(f"https://{address}{path}", verify=keys / "server" / "ca.crt", timeout=30).status_code == 403
        )

    # Another user of the server's machine can find the SuperLink's own port, and gets nothing there either.
    (link,) = (child.cmdline() for child in psutil.Process(server.pid).children() if "--port" in child.cmdline())
    for path in ("control/list-nodes", "control/register-node", "control/start-run", "runtime/acquire-task"):
        for token in ({}, {"authorization": "Bearer guess"}):
            response = requests.post(
                f"https://127.0.0.1:{link[link.index('--port') + 1]}/v1/{path}",
                headers={"content-type": "application/protobuf", **token},
                verify=keys / "server" / "ca.crt",
                timeout=30,
            )
            assert response.status_code == 401

    # A client has finished the second round, which the server has not: both die, and come back.
    wait_until(lambda: any(keys.glob("homes/*/runs/*/states/[23].safetensors")))
    for process in (server, clients["demo01"]):
        process.kill()
        process.wait()
    assert Checkpoint.open(run / "checkpoints" / "latest.safetensors").progress.step >= 1
    server = start(*serve)
    clients["demo01"] = start("join", keys / "homes" / "demo01")
    wait_until(lambda: "does not know this client's key" in (tmp_path / "stranger.log").read_text())
    stranger.kill()
    assert not (keys / "homes" / "stranger" / "runs").exists()
    assert [process.wait(300) for process in (server, *clients.values())] == [0] * 4

    cli("train", *SETTINGS, f"federated.clients=[{','.join(HOUSES)}]", "--out", tmp_path / "together")
    expected = stored_weights(tmp_path / "together")
    torch.testing.assert_close(
        stored_weights(run), {"latest.safetensors": expected["latest.safetensors"]}, atol=0, rtol=0
    )
    assert [row["step"] for row in read_log(run) if row["kind"] == "round"] == [1, 2, 3]
    for house in HOUSES:
        (own,) = keys.glob(f"homes/{house}/runs/*")
        personal = Checkpoint.open(own / "checkpoints" / "latest.safetensors").tensors("policy/")
        assert all(
            torch.equal(tensor, expected[f"{house}.3.safetensors"][f"weights/{name}"])
            for name, tensor in personal.items()
        )
    assert json.loads(cli("eval", own, "eval.episodes=8", "--split", "val_seen", "--json")[1])["episodes"] == 8
