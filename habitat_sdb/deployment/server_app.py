"""Flower's ServerApp: the same round loop as in a simulation, with a pool of remote clients."""

import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.deployment.messages import Report, Request, pack, unpack
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.clients import Weights
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.federated import server
from habitat_sdb.trainers.federated.pool import ClientPool, Reply
from habitat_sdb.trainers.federated.strategy import Strategy
from habitat_sdb.trainers.federated.trainer import FederatedTrainer
from habitat_sdb.trainers.setup import open_splits
from habitat_sdb.vision.encoders import build_encoder

_POLL_S = 0.2
_FINISH_TIMEOUT_S = 20
_MAX_EMPTY_ROUNDS = 20


def build_server_app(config: Config, run: RunFolder) -> ServerApp:
    """Returns the app that trains or resumes this run, and then tells the clients that the rounds are over."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        FederatedTrainer(config, run, partial(RemoteClients, grid)).train()
        finish = [Message(RecordDict(), node_id, MessageType.QUERY) for node_id in grid.get_node_ids()]
        grid.send_and_receive(finish, timeout=_FINISH_TIMEOUT_S)

    return app


class _SentRequest(NamedTuple):
    message_ids: list[str]
    connected_at: str  # When the client's node had last connected, which changes if it restarts.


class RemoteClients(ClientPool):
    """Clients on Flower's nodes. A client's name is that of its node's registered key, so none can pose as another."""

    kind = "deployed"
    saves_every_round = True
    always_reports_loss = False

    def __init__(self, grid: Grid, config: Config) -> None:
        self._grid = grid
        self.clients = config.federated.clients
        self.validation = {}
        if config.benchmark.validation_splits:
            config, _, self.validation, self.env = open_splits(config, trains=False)
            self.feature_width = self.env.assets.panoramas.width
        elif config.vision.stored or config.vision.objects:
            raise UserError(
                "With stored features or objects, the server needs a validation split to learn their widths."
            )
        else:
            encoder = build_encoder(config.vision, resolve_device(config.device))
            self.feature_width = encoder.width
            config = config.with_changes({"vision.checksum": encoder.checksum})
        self.config = config

    def start(self, model: Model, strategy: Strategy, run: RunFolder, progress: Progress) -> None:
        """Takes up the federation that `progress` records or begins one, and starts the wait for its clients."""
        stored = progress.deployment or {"federation": secrets.token_hex(8), "accepted": {}}
        self._federation_id: str = stored["federation"]
        self._last_accepted_round: dict[str, int] = dict(stored["accepted"])
        self._tokenizer = model.tokenizer.definition
        self._empty_rounds = 0
        self._fine_tuning = False
        self._connect_deadline = time.monotonic() + self.config.federated.wait_s

    def train(self, clients: Sequence[str], global_weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Asks each client for a local round, and yields replies as they come. A late or absent client is left out."""
        self._wait_for_connections(clients)
        deadline = time.monotonic() + self.config.federated.timeout_s
        settings = to_settings(self.config)
        del settings["data"]
        del settings["federated"]["clients"]
        waiting = set(clients)
        sent: dict[str, _SentRequest] = {}
        while waiting:
            nodes = self._connected_nodes()
            for client in sorted(waiting):
                node = nodes.get(client)
                if node is None or time.monotonic() > deadline:
                    waiting.remove(client)
                    yield _no_update(client, "it is not connected" if node is None else "it is late")
                elif client not in sent or sent[client].connected_at != node.last_activated_at:
                    # A client that has reconnected has lost the request, and is asked again.
                    content = pack(self._request(client, settings, round, epochs), global_weights)
                    ttl = max(deadline - time.monotonic(), 1)
                    message = Message(content, node.node_id, MessageType.TRAIN, ttl=ttl, group_id=str(round))
                    sent[client] = _SentRequest(list(self._grid.push_messages([message])), node.last_activated_at)
            # Replies are pulled one at a time, so that the server holds one update however many arrive together.
            for client in sorted(waiting):
                if not sent[client].message_ids:
                    continue
                for answer in self._grid.pull_messages(sent[client].message_ids):
                    waiting.remove(client)
                    yield _read_reply(client, answer)
            if waiting:
                _pause()

    def fine_tune(self, global_weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Asks every client to fine-tune the global model. The results stay with the clients."""
        self._fine_tuning = True
        return self.train(self.clients, global_weights, round + 1, epochs)

    def commit(self, accepted: Sequence[str], round: int) -> None:
        """Notes whose updates were accepted, which their next requests tell them. Gives up after many empty rounds."""
        if not self._fine_tuning:
            self._last_accepted_round |= dict.fromkeys(accepted, round)
        self._empty_rounds = 0 if accepted else self._empty_rounds + 1
        if self._empty_rounds >= _MAX_EMPTY_ROUNDS:
            raise UserError(f"No update has counted for {_MAX_EMPTY_ROUNDS} rounds. The clients' own output says why.")

    def prepare_checkpoint(self) -> dict[str, Any]:
        """Returns the federation's id and each client's last accepted round."""
        return {"deployment": {"federation": self._federation_id, "accepted": dict(self._last_accepted_round)}}

    def _request(self, client: str, settings: dict[str, Any], round: int, epochs: float) -> Request:
        accepted = self._last_accepted_round.get(client, 0)
        return Request(self._federation_id, settings, self._tokenizer, round, epochs, accepted, self._fine_tuning)

    def _wait_for_connections(self, clients: Sequence[str]) -> None:
        """Waits for these clients until `federated.wait_s` after the start, and without limit while there is none."""
        while True:
            connected = self._connected_nodes().keys()
            if connected and (connected >= set(clients) or time.monotonic() >= self._connect_deadline):
                return
            _pause()

    def _connected_nodes(self) -> dict[str, Any]:
        """Returns Flower's record of each connected node, by its client's name."""
        return {node.name: node for node in self._grid.get_nodes() if node.name in self.clients}


def _pause() -> None:
    if preemption.requested():
        raise preemption.Preempted
    time.sleep(_POLL_S)


def _no_update(client: str, problem: str) -> Reply:
    return Reply(client, None, {"house": client}, problem)


def _read_reply(client: str, answer: Message) -> Reply:
    if answer.has_error():
        return _no_update(client, "it could not train, or went away")
    try:
        report, weights = unpack(answer.content, Report)
    except UserError:
        return _no_update(client, "its message cannot be read")
    logged: dict[str, Any] = {"house": client}
    if report.loss is not None:
        logged |= {"loss": report.loss, "iterations": report.iterations}
    return Reply(client, server.Message(weights, report.examples), logged)
