"""The ClientApp: one house, whose model and optimiser stay on its own disk."""

import sys
from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from habitat_sdb.common.errors import Damaged, UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.loading import from_settings, refuse_interpolation
from habitat_sdb.deployment.credentials import read_card
from habitat_sdb.deployment.wire import Report, Request, pack, unpack
from habitat_sdb.policies.model import build_model
from habitat_sdb.runs.clients import NEW_CLIENT, ClientState, Weights, read_client, write_client
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.client import client_update, expected_iterations
from habitat_sdb.trainers.federated.homes import NOT_FINITE
from habitat_sdb.trainers.federated.methods import plan_for
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.setup import open_splits

# What a server has no say in.
_LOCAL = {
    "device": "auto",
    "plugins": [],
    "benchmark": {"validation_splits": []},
    "train": {"init": None, "runner": "batched"},
}

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    try:
        return Message(
            home_in(str(context.node_config["home"])).train(*unpack(message.content, Request)), reply_to=message
        )
    except (UserError, OSError, RuntimeError) as error:
        # The reason may name the home's files, so it stays here.
        print(f"error: {error}", file=sys.stderr)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "The home could not train."), reply_to=message)


@app.query()
def finish(message: Message, context: Context) -> Message:
    home_in(str(context.node_config["home"])).finished = True
    return Message(RecordDict(), reply_to=message)


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.house = read_card(folder, of_home=True).house
        self.finished = False
        self.own_settings: dict[str, Any] = {}
        self._opened_for: tuple | None = None

    def train(self, request: Request, weights: Weights) -> RecordDict:
        self._open(request)
        model = self._learner.model
        run = RunFolder(self.folder / "runs" / request.federation)
        plan = plan_for(model.config.federated.method, model.policy)
        plan = plan._replace(keeps_own_model=plan.keeps_own_model or request.fine_tune)
        states = run.path / "states"
        weights = {name: t.to(self._learner.env.graphs.device) for name, t in weights.items()}
        before = _state_as_of(states, request.accepted)
        state, message, report = client_update(
            self._learner, plan, weights, before, self._episodes, request.round, request.epochs
        )
        if message:
            if not request.fine_tune:
                write_client(states / f"{request.round}.safetensors", state)
            model.policy.load_state_dict(weights | state.weights)
            run.write_configs(model.config)
            run.save("latest", model, Progress("exported", request.round, house=self.house))
            print(f"Round {request.round}: loss {report['loss']:.3f}. This house's model is in {run.path}", flush=True)
        if request.fine_tune:
            return pack(Report(1), {})
        if model.config.privacy.mode == "local":
            self._spend()
            message = privacy.locally_private(message, plan.sent(weights), model.config.privacy)
        if not message:
            raise UserError(f"In round {request.round}, {NOT_FINITE}.")
        told = (
            Report(message.examples, report["loss"], report["iterations"])
            if model.config.privacy.mode == "none"
            else Report(1)
        )
        return pack(told, message.weights)

    def _open(self, request: Request) -> None:
        if self._opened_for == (key := (request.settings, request.tokenizer)):
            return
        refuse_interpolation(repr(request.settings), "The server's config")
        offered = {name: value for name, value in request.settings.items() if name not in ("data", "habitat")}
        config = from_settings(offered, _LOCAL, self.own_settings)
        config = config.with_changes({"federated.clients": [self.house]})
        config, (self._episodes,), _, env = open_splits(config, self.house)
        model = build_model(config, env.assets.panoramas.width, request.tokenizer)
        model.policy.to(env.graphs.device)
        self._learner = Learner(model, env, iterations=expected_iterations(config, len(self._episodes)))
        self._opened_for = key

    def _spend(self) -> None:
        """The ledger counts every update that ever left, whichever federation asked and whether it counted."""
        settings = self._learner.model.config.privacy
        ledger = self.folder / "releases.json"
        noises = [*(read_json(ledger, list[float]) if ledger.exists() else []), settings.noise]
        spent = privacy.epsilon(noises, settings.delta)
        if settings.max_epsilon is not None and spent > settings.max_epsilon:
            raise UserError(f"Nothing was sent: it would bring epsilon to {spent:.3g}, past privacy.max_epsilon.")
        write_json(ledger, noises)
        print(f"Epsilon so far: {spent:.3g} at delta {settings.delta:g}", flush=True)


@cache
def home_in(folder: str) -> Home:
    return Home(Path(folder))


def _state_as_of(states: Path, accepted: int) -> ClientState:
    """Later states are of rounds that never counted. One earlier state is kept, for a server that steps back."""
    rounds = sorted((int(path.stem) for path in states.glob("*.safetensors") if path.stem.isdecimal()), reverse=True)
    kept = [round for round in rounds if round <= accepted][:2]
    for round in set(rounds) - set(kept):
        (states / f"{round}.safetensors").unlink()
    for round in kept:
        try:
            return read_client(states, f"{round}.safetensors")
        except Damaged:
            print(f"The state of round {round} is damaged, so an earlier one is used.", file=sys.stderr)
    return NEW_CLIENT
