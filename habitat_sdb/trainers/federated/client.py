"""One house's part in a round. With server.aggregate, this is the whole algorithm."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from habitat_sdb.common import preemption
from habitat_sdb.common.timing import Stopwatch
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.policies.layers.dropout import dropout_off
from habitat_sdb.runs.checkpoint import load_optimiser, optimiser_tensors
from habitat_sdb.runs.clients import ClientState, Weights
from habitat_sdb.trainers.federated.methods import Plan
from habitat_sdb.trainers.federated.personalise import fit_alpha, fit_fusion
from habitat_sdb.trainers.federated.server import Message, all_finite
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.objectives import imitation_loss


class Update(NamedTuple):
    state: ClientState  # stays in the house
    message: Message | None  # all that leaves it; None if training diverged
    report: dict[str, Any]  # for the experimenter's log


def expected_iterations(config: Config, examples: int) -> int:
    """Returns how many local steps a whole federation takes, on average, for this many episodes."""
    settings = config.federated
    epochs = settings.rounds * settings.participation * settings.local_epochs
    return math.ceil(epochs * examples / config.train.batch_size)


def _copied(tensors: Weights) -> Weights:
    """The copies stay on the device, where the next visit needs them."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def client_update(
    learner: Learner,
    plan: Plan,
    global_weights: Weights,
    state: ClientState,
    episodes: Sequence[Episode],
    round: int,
    epochs: float,
) -> Update:
    """Depends on its arguments alone: `learner` is a workspace, whose weights and optimiser are replaced."""
    model = learner.model
    device = learner.env.graphs.device
    clock = Stopwatch("alpha", "fusion", "train")
    config = model.config
    policy = model.policy
    seed = zlib.crc32(f"{config.seed} {episodes[0].scan} {round}".encode())
    parameters = dict(policy.named_parameters())
    own = {name: t.to(device) for name, t in state.weights.items()}
    report: dict[str, Any] = {"house": episodes[0].scan, "examples": len(episodes)}

    def batch_loss(number: int) -> Tensor:
        batch, seed_B = learner.draw(episodes, config.train.batch_size, seed + 1, number)
        with learner.forward_pass():
            return imitation_loss(model, learner.env, batch, seed_B).total

    # Eqs. 3-4. On its first visit a client has no model of its own, and takes the global one whole.
    policy.load_state_dict(global_weights | {name: own[name] for name in plan.private if name in own})
    policy.train()
    fusion: Weights = {}
    if own and (plan.selectable or plan.always_fused):
        with dropout_off(policy), clock.section("alpha"):
            report["alpha"] = fit_alpha(parameters, plan.selectable, global_weights, own, batch_loss, config.federated)
        chosen = [group for group, alpha in report["alpha"].items() if alpha >= config.federated.alpha_threshold]
        fused = plan.always_fused | {group: plan.selectable[group] for group in chosen}
        with dropout_off(policy), clock.section("fusion"):
            names = [name for group in fused.values() for name in group]
            long_fit = state.participations == 1
            fusion, report["fusion_steps"] = fit_fusion(
                parameters, names, global_weights, own, state.fusion, batch_loss, config.federated, long_fit
            )
        report["fused"] = list(fused)

    with clock.section("train"):
        load_optimiser(learner.optimiser, policy, state.optimiser)
        report["iterations"] = math.ceil(epochs * len(episodes) / config.train.batch_size)
        for step in range(report["iterations"]):
            if preemption.requested():
                raise preemption.Preempted
            learner.step(episodes, seed, step)
        means = learner.take_means()
    report["seconds"] = clock.take()
    if not (all(map(math.isfinite, means.values())) and all_finite(policy.state_dict())):
        return Update(state, None, {key: report[key] for key in ("house", "examples", "iterations", "seconds")})

    weights = _copied({name: t for name, t in policy.state_dict().items() if name not in plan.frozen})
    after = ClientState(
        state.participations + 1,
        weights if plan.keeps_own_model else {},
        state.fusion | fusion,
        _copied(optimiser_tensors(learner.optimiser, policy)),
    )
    message = Message(plan.sent(weights), len(episodes))
    return Update(after, message, report | {"loss": means["teacher_loss"]})
