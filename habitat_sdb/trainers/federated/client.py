"""A client's local round: it starts from the global model, trains on its own episodes and uploads the result."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.runs.checkpoint import all_finite, load_optimiser, optimiser_tensors
from habitat_sdb.runs.clients import ClientState, Weights, cloned
from habitat_sdb.trainers.federated.server import Message
from habitat_sdb.trainers.federated.strategy import LocalRound, Strategy
from habitat_sdb.trainers.learner import Learner

# Why a client whose training diverged sends no update.
NOT_FINITE = "the loss was not finite"


class ClientUpdate(NamedTuple):
    """The result of a local round."""

    state: ClientState  # What the client keeps.
    message: Message | None  # What it uploads, or None if training diverged.
    report: dict[str, Any]  # Its entry in the round's log.


def client_update(
    learner: Learner,
    strategy: Strategy,
    global_weights: Weights,
    state: ClientState,
    episodes: Sequence[Episode],
    round: int,
    epochs: float,
    fine_tune: bool = False,
) -> ClientUpdate:
    """Runs one client's local round. With `fine_tune`, the new state holds the trained model under any strategy.

    The learner's weights and optimiser state are overwritten first, so one learner can serve every client in turn.
    """
    config = learner.model.config
    policy = learner.model.policy
    scan = episodes[0].scan
    seed = zlib.crc32(f"{config.seed} {scan} {round}".encode())
    steps = math.ceil(epochs * len(episodes) / config.train.batch_size)
    report = {"house": scan, "examples": len(episodes), "iterations": steps}
    lr_factor = strategy.config.finetune_lr_factor if fine_tune else 1.0
    local = LocalRound(learner, global_weights, state, episodes, seed, dict(report), lr_factor)

    # Start from the global model. pFedNavi and FedALA blend in the client's own layers here.
    strategy.initialise(local)

    # Train on the client's episodes, with the client's own optimiser state.
    with local.stopwatch.section("train"):
        policy.train()
        load_optimiser(learner.optimiser, policy, state.optimiser)
        strategy.train(local, steps)
        means = learner.take_means()
    if not (all(map(math.isfinite, means.values())) and all_finite(policy.state_dict())):
        return ClientUpdate(state, None, report | {"seconds": local.stopwatch.take()})
    trained = strategy.snapshot(policy)
    optimiser = cloned(optimiser_tensors(learner.optimiser, policy))

    # Work out the model that serves in this house. Ditto trains its second one here.
    personal: Weights = {}
    if fine_tune:
        personal = trained
    elif strategy.keeps_personal_model:
        # Private tensors have no other home, so they are kept whatever the strategy returns.
        personal = {name: tensor for name, tensor in trained.items() if name in strategy.private}
        with local.stopwatch.section("train"):
            personal |= _checked(strategy.personalise(local, trained, steps), strategy, "personalise must return")
        # Losses from here must not count among the next client's.
        learner.take_means()
    seconds = local.stopwatch.take()
    if personal and not all_finite(personal):
        return ClientUpdate(state, None, report | {"seconds": seconds})

    # Keep the new state, and upload the shared weights.
    _checked(local.state.extra, strategy, "state.extra must be")
    new_state = local.state._replace(participations=state.participations + 1, weights=personal, optimiser=optimiser)
    message = Message(strategy.shared(trained), len(episodes))
    return ClientUpdate(new_state, message, local.report | {"seconds": seconds, "loss": means["teacher_loss"]})


def _checked(tensors: Weights, strategy: Strategy, demand: str) -> Weights:
    """Returns what a strategy gave, unless a client's file could not hold it."""
    if not (isinstance(tensors, dict) and all(isinstance(tensor, Tensor) for tensor in tensors.values())):
        raise UserError(f"In {type(strategy).__name__}, {demand} a dict of tensors by name.")
    return tensors


def expected_iterations(config: Config, examples: int) -> int:
    """Returns how many local steps a whole federation takes, on average, for this many episodes."""
    federated = config.federated
    epochs = federated.rounds * federated.participation * federated.local_epochs
    return math.ceil(epochs * examples / config.train.batch_size)
