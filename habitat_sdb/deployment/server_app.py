"""The ServerApp: the in-process trainer's round loop, with its clients behind Flower."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp

from habitat_sdb.common import preemption
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.loading import from_settings, to_settings
from habitat_sdb.configs.schema import Config
from habitat_sdb.deployment.wire import Report, Request, pack, unpack
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.clients import Weights
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.federated import server
from habitat_sdb.trainers.federated.homes import Homes, Reply
from habitat_sdb.trainers.federated.methods import Plan
from habitat_sdb.trainers.federated.trainer import FederatedTrainer
from habitat_sdb.trainers.setup import open_splits
from habitat_sdb.vision.encoders import build_encoder

_POLL_S = 0.2
_FAREWELL_S = 20
_MOST_VOID_ROUNDS = 20

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = from_settings(json.loads(str(context.run_config["settings"])))
    FederatedTrainer(config, RunFolder(str(context.run_config["out"])), partial(RemoteHomes, grid)).train()
    farewells = [Message(RecordDict(), node, MessageType.QUERY) for node in grid.get_node_ids()]
    grid.send_and_receive(farewells, timeout=_FAREWELL_S)


class RemoteHomes(Homes):
    """A house is the name under which its node's key was registered, so no home can speak for another."""

    kind = "deployed"
    saves_every_round = True

    def __init__(self, grid: Grid, config: Config) -> None:
        self._grid = grid
        self.houses = config.federated.clients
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

    def start(self, model: Model, plan: Plan, run: RunFolder, progress: Progress) -> None:
        self._tokenizer = model.tokenizer.definition
        self._void_rounds = 0
        self._tuning = False
        self._record = progress.deployment or {"federation": secrets.token_hex(8), "accepted": {}}
        self._patience = time.monotonic() + self.config.federated.wait_s

    def train(self, houses: Sequence[str], weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        # Homes get time to connect after the server starts. With none at all, rounds would only be wasted.
        while not (online := self._online()) or (
            time.monotonic() < self._patience and online.keys() < {*online, *houses}
        ):
            self._pause()
        settings = to_settings(self.config)
        deadline = time.monotonic() + self.config.federated.timeout_s
        del settings["data"], settings["federated"]["clients"]
        waiting = set(houses)
        asked = dict[str, tuple[str, Any]]()
        while waiting:
            online = self._online()
            for house in sorted(waiting):
                if house not in online or time.monotonic() > deadline:
                    waiting.remove(house)
                    yield Reply(
                        house, None, {"house": house}, "it is late" if house in online else "it is not connected"
                    )
                elif (house, session := online[house].last_activated_at) not in asked.values():
                    # A home that has come back has lost the message, and is asked again.
                    accepted = self._record["accepted"].get(house, 0)
                    request = Request(
                        self._record["federation"], settings, self._tokenizer, round, epochs, accepted, self._tuning
                    )
                    left_s = max(deadline - time.monotonic(), 1)
                    message = Message(
                        pack(request, weights),
                        online[house].node_id,
                        MessageType.TRAIN,
                        ttl=left_s,
                        group_id=str(round),
                    )
                    asked = {number: own for number, own in asked.items() if own[0] != house}
                    asked |= dict.fromkeys(self._grid.push_messages([message]), (house, session))
            # One at a time, so that the server holds one update however many arrive together.
            for number, (house, _) in asked.items():
                for predicted_object in self._grid.pull_messages([number]) if house in waiting else ():
                    waiting.remove(house)
                    yield _reply(house, predicted_object)
            if waiting:
                self._pause()

    def fine_tune(self, weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        self._tuning = True
        return self.train(self.houses, weights, round + 1, epochs)

    def commit(self, accepted: Sequence[str], round: int) -> None:
        if not self._tuning:
            self._record["accepted"] |= dict.fromkeys(accepted, round)
        self._void_rounds = 0 if accepted else self._void_rounds + 1
        if self._void_rounds >= _MOST_VOID_ROUNDS:
            raise UserError(f"No update has counted for {_MOST_VOID_ROUNDS} rounds. The homes' own output says why.")

    def record(self) -> dict[str, Any]:
        return {"deployment": self._record}

    def _online(self) -> dict[str, Any]:
        return {node.name: node for node in self._grid.get_nodes() if node.name in self.houses}

    def _pause(self) -> None:
        if preemption.requested():
            raise preemption.Preempted
        time.sleep(_POLL_S)


def _reply(house: str, predicted_object: Message) -> Reply:
    if predicted_object.has_error():
        return Reply(house, None, {"house": house}, "it could not train, or went away")
    try:
        report, weights = unpack(predicted_object.content, Report)
    except UserError:
        return Reply(house, None, {"house": house}, "its message cannot be read")
    logged = {} if report.loss is None else {"loss": report.loss, "iterations": report.iterations}
    return Reply(house, server.Message(weights, report.examples), {"house": house, **logged})
