"""Every kind of method through the deployment's server and client code, with Flower's transport left out."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from habitat_sdb.api.settings import config_of
from habitat_sdb.deployment.environment import prepare_flower
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.federated.trainer import FederatedTrainer
from tests.helpers import stored_weights
from tests.small_runs import write_data

pytest.importorskip("flwr")

HOUSES = ["demo00", "demo01"]
SETTINGS = ["federated.rounds=3", "federated.participation=1", "federated.local_epochs=0.4", "train.batch_size=2"]
SETTINGS += ["federated.ala_max_passes=2", "federated.ala_sample=0.2", "policy.max_steps=2", "train.video=false"]
SETTINGS += ["benchmark.validation_splits=[]", f"federated.clients=[{','.join(HOUSES)}]"]


class DirectGrid:
    """Hands each message straight to its client."""

    def __init__(self, clients):
        self.clients = clients
        self.replies = []

    def get_nodes(self):
        return [SimpleNamespace(name=house, node_id=n, last_activated_at="") for n, house in enumerate(HOUSES)]

    def push_messages(self, messages):
        from habitat_sdb.deployment.messages import Request, unpack

        (message,) = messages
        content = self.clients[message.node_id].train(*unpack(message.content, Request))
        self.replies.append(SimpleNamespace(content=content, has_error=lambda: False))
        return [len(self.replies) - 1]

    def pull_messages(self, ids):
        return [self.replies[index] for index in ids]


@pytest.mark.parametrize("method", ["fedprox", "fedper", "ditto", "fedala"])
def test_a_deployed_method_gives_the_simulations_weights_and_sends_only_shared_ones(method, tmp_path, monkeypatch):
    prepare_flower()
    from habitat_sdb.deployment import server_app
    from habitat_sdb.deployment.client_app import Client
    from habitat_sdb.deployment.credentials import CLIENTS_FOLDER, make_credentials

    # Flower addresses a message only within a live run.
    monkeypatch.setattr(server_app, "Message", lambda c, node, *_, **__: SimpleNamespace(content=c, node_id=node))
    data = write_data(tmp_path / "data", 0, HOUSES)
    config = config_of("demo_pfednavi", [*SETTINGS, f"federated.method={method}"], data)
    make_credentials(tmp_path / "keys", "127.0.0.1:9092", HOUSES)
    folders = [tmp_path / "keys" / CLIENTS_FOLDER / house for house in HOUSES]
    grid = DirectGrid([Client(folder, {"data": {"roots": [str(data)]}}) for folder in folders])
    FederatedTrainer(config, RunFolder(tmp_path / "apart"), partial(server_app.RemoteClients, grid)).train()
    FederatedTrainer(config, RunFolder(tmp_path / "together")).train()

    expected = stored_weights(tmp_path / "together")
    found = stored_weights(tmp_path / "apart")
    for house, folder in zip(HOUSES, folders, strict=True):
        (state,) = folder.glob("runs/*/states/3.safetensors")
        found[f"{house}.3.safetensors"] = load_file(state)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    withheld = ("candidate_scoring", "critic") if method == "fedper" else ()
    names = {name.removeprefix("policy/") for name in expected["latest.safetensors"]}
    for reply in grid.replies:
        assert set(reply.content) == {"header", "weights"}
        assert set(reply.content["weights"]) == {name for name in names if not name.startswith(withheld)}
