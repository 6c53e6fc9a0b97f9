"""Flower's ClientApp: one client, whose personal model and optimiser state stay on its own disk."""

import sys
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from habitat_sdb.common.errors import Damaged, UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.loading import from_settings, refuse_interpolation
from habitat_sdb.deployment.credentials import read_client_config
from habitat_sdb.deployment.messages import Report, Request, pack, unpack
from habitat_sdb.policies.model import build_model
from habitat_sdb.runs.clients import NEW_CLIENT, ClientState, Weights, read_client, write_client
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.client import NOT_FINITE, ClientUpdate, client_update, expected_iterations
from habitat_sdb.trainers.federated.factory import build_strategy
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.setup import open_splits

# These replace the server's values, because a server must not choose a client's device, code or files.
_CLIENT_SETTINGS = {
    "device": "auto",
    "plugins": [],
    "benchmark": {"validation_splits": []},
    "train": {"init": None, "runner": "batched"},
}
# This is the error code that Flower gives to an exception in a ClientApp.
_APP_FAILED = 2


class Client:
    """Trains on one house for a remote server. Its data and model stay in memory between rounds."""

    def __init__(self, folder: Path, own_settings: dict[str, Any]) -> None:
        """`folder` holds the client's credentials and runs. `own_settings` override the server's."""
        self.folder = folder
        self.node_config = read_client_config(folder)
        # Whether the server has said that the rounds are over.
        self.finished = False
        self._own_settings = own_settings
        self._prepared_for: tuple[dict[str, Any], str] | None = None

    def train(self, request: Request, global_weights: Weights) -> RecordDict:
        """Runs a local round, saves the result, and returns the content of the reply."""
        self._prepare(request)
        run = RunFolder(self.folder / "runs" / request.federation)
        states = run.path / "states"
        device = self._learner.env.graphs.device
        global_weights = {name: tensor.to(device) for name, tensor in global_weights.items()}
        update = client_update(
            self._learner,
            self._strategy,
            global_weights,
            _roll_back_to(states, request.accepted),
            self._episodes,
            request.round,
            request.epochs,
            request.fine_tune,
        )
        if update.message:
            if not request.fine_tune:
                write_client(states / f"{request.round}.safetensors", update.state)
            self._save_model(run, global_weights | update.state.weights, request.round)
            loss = update.report["loss"]
            print(f"Round {request.round}: loss {loss:.3f}. This house's model is in {run.path}", flush=True)
        if request.fine_tune:
            return pack(Report(examples=1), {})
        return self._reply(update, global_weights, request.round)

    def _prepare(self, request: Request) -> None:
        """Opens the house's episodes and builds the model, unless that was done for the same settings."""
        wanted = (request.settings, request.tokenizer)
        if self._prepared_for == wanted:
            return
        refuse_interpolation(repr(request.settings), "The server's config")
        from_server = {name: value for name, value in request.settings.items() if name not in ("data", "habitat")}
        scan = self.node_config.house
        config = from_settings(from_server, _CLIENT_SETTINGS, self._own_settings)
        config = config.with_changes({"federated.clients": [scan]})
        if config.privacy.mode == "local":
            privacy.require_accountant()
        config, (self._episodes,), _, env = open_splits(config, scan)
        model = build_model(config, env.assets.panoramas.width, request.tokenizer)
        model.policy.to(env.graphs.device)
        self._learner = Learner(model, env, iterations=expected_iterations(config, len(self._episodes)))
        self._strategy = build_strategy(model)
        self._prepared_for = wanted

    def _save_model(self, run: RunFolder, weights: Weights, round: int) -> None:
        """Saves the model that serves in this house, as a run that `eval` opens."""
        model = self._learner.model
        model.policy.load_state_dict(weights)
        run.write_configs(model.config)
        run.save("latest", model, Progress("exported", round, house=self.node_config.house))

    def _reply(self, update: ClientUpdate, global_weights: Weights, round: int) -> RecordDict:
        """Returns as much of the update as `privacy.mode` lets the server see."""
        config = self._learner.model.config.privacy
        message = update.message
        if config.mode == "local":
            self._charge_privacy_budget()
            message = privacy.privatise_update(message, self._strategy.shared(global_weights), config)
        if not message:
            raise UserError(f"In round {round}, {NOT_FINITE}.")
        if config.mode != "none":
            return pack(Report(examples=1), message.weights)
        return pack(Report(message.examples, update.report["loss"], update.report["iterations"]), message.weights)

    def _charge_privacy_budget(self) -> None:
        """Adds a release to the client's ledger, or refuses one that would pass `privacy.max_epsilon`.

        The ledger counts every update that ever left, whichever federation asked and whether or not it was accepted.
        """
        config = self._learner.model.config.privacy
        ledger = self.folder / "releases.json"
        noise_multipliers = read_json(ledger, list[float]) if ledger.exists() else []
        noise_multipliers.append(config.noise)
        epsilon = privacy.epsilon(noise_multipliers, config.delta)
        if config.max_epsilon is not None and epsilon > config.max_epsilon:
            raise UserError(f"Nothing was sent: it would bring epsilon to {epsilon:.3g}, past privacy.max_epsilon.")
        write_json(ledger, noise_multipliers)
        print(f"Epsilon so far: {epsilon:.3g} at delta {config.delta:g}", flush=True)


def build_client_app(client: Client) -> ClientApp:
    """Returns the app that answers the server's messages with this client."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        try:
            request, global_weights = unpack(message.content, Request)
            return Message(client.train(request, global_weights), reply_to=message)
        except (UserError, OSError, RuntimeError) as error:
            # The reason may name the client's files, so the server is not told it.
            print(f"error: {error}", file=sys.stderr)
            return Message(Error(_APP_FAILED, "The client could not train."), reply_to=message)

    @app.query()
    def finish(message: Message, context: Context) -> Message:
        client.finished = True
        return Message(RecordDict(), reply_to=message)

    return app


def _roll_back_to(states: Path, accepted_round: int) -> ClientState:
    """Returns the state after the last accepted round, and deletes those of later rounds, which never counted.

    One earlier state is kept too, for a server that resumes from an older checkpoint.
    """
    rounds = [int(path.stem) for path in states.glob("*.safetensors") if path.stem.isdecimal()]
    kept = sorted((round for round in rounds if round <= accepted_round), reverse=True)[:2]
    for round in set(rounds) - set(kept):
        (states / f"{round}.safetensors").unlink()
    for round in kept:
        try:
            return read_client(states, f"{round}.safetensors")
        except Damaged:
            print(f"The state of round {round} is damaged, so an earlier one is used.", file=sys.stderr)
    return NEW_CLIENT
