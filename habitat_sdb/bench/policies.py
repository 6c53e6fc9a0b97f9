"""How fast policies train and act, on real R2R val_unseen episodes with features already in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from habitat_sdb.bench.measuring import Result, median_rate, rate
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.episodes import Episode
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.scene_assets import SceneAssets
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.runs.clients import NEW_CLIENT
from habitat_sdb.trainers.evaluation import evaluate
from habitat_sdb.trainers.federated.client import client_update
from habitat_sdb.trainers.federated.factory import STRATEGIES
from habitat_sdb.trainers.federated.server import Message, aggregate
from habitat_sdb.trainers.feedback import teacher
from habitat_sdb.trainers.learner import EpisodeSampler, Learner
from habitat_sdb.trainers.rollout import enable_compiling, runs_statically
from habitat_sdb.vision.features import FeatureSource

_UNIT = "decisions/s"
# Enough for the usual shapes to have been compiled and checked.
_COMPILING_ROUNDS = 60
# With static shapes, an evaluation's batches follow one another through the same places.
STATIC_BATCHES = 8
_CLIENTS = 12
# The paper's five would take five times as long, and hide more of what personalising costs.
_LOCAL_EPOCHS = 1


def _setting(
    config: Config, device: torch.device, width: int, split: str = "val_unseen"
) -> tuple[Model, BatchedEnv, list[Episode]]:
    """Returns a model, an environment and episodes. Weights and features are random, so no scene is needed."""
    torch.manual_seed(0)
    data = DataFolder(config.data)
    episodes = read_episodes(data, "r2r", split)
    graphs = NavGraphs([data.house(scan) for scan in sorted({episode.scan for episode in episodes})], device)
    features = FeatureSource(torch.randn(len(graphs.viewpoint_N), 36, width, device=device))
    model = build_model(config, width)
    model.policy.to(device)
    return model, BatchedEnv(SceneAssets(data, graphs, features)), episodes


def _experiment(config: Config, name: str, overrides: Sequence[str]) -> Config:
    return load_config(name, overrides).with_changes({"data": config.data, "compile": config.compile})


class Workload(NamedTuple):
    """A model, and the work to time with it."""

    model: Model
    work: Callable[[int], int]  # does the round of that number, and returns its decisions


def training(config: Config, device: torch.device, experiment: str, overrides: Sequence[str], width: int) -> Workload:
    """Returns a workload whose round is one training iteration."""
    model, env, episodes = _setting(_experiment(config, experiment, overrides), device, width)
    learner = Learner(model, env)

    def work(round: int) -> int:
        learner.decisions = 0
        learner.step(episodes, 0, round)
        return learner.decisions

    return Workload(model, work)


def evaluating(
    config: Config,
    device: torch.device,
    experiment: str,
    width: int,
    overrides: Sequence[str] = (),
    repeat: bool = False,
) -> Workload:
    """Returns a workload whose round is `evaluate` on some episodes, which with `repeat` are the same each time.

    The network runs at every step but the teacher moves, so that the work does not depend on the weights.
    """
    model, env, episodes = _setting(_experiment(config, experiment, overrides), device, width)
    enable_compiling(model, env, repays=True)
    count = model.config.eval.batch_size * (STATIC_BATCHES if runs_statically(model, env) else 1)

    def work(round: int) -> int:
        chosen = list(dict.fromkeys(EpisodeSampler(episodes, 0).at(count, 0 if repeat else round)))
        evaluate(model, env, chosen, teacher)
        return sum(min(len(episode.path), model.config.policy.max_steps) for episode in chosen)

    return Workload(model, work)


def decision_rate(config: Config, device: torch.device, workload: Callable[[Config, torch.device], Workload]) -> Result:
    """Returns a workload's decisions a second, once any compiling is over."""
    model, work = workload(config, device)
    for round in range(_COMPILING_ROUNDS if model.compiler.enabled else 0):
        work(round)
    return Result(median_rate(work, device), _UNIT)


def federated_round(config: Config, device: torch.device, method: str) -> Result:
    """Returns the local iterations a second of 12 clients that each have a model, W and optimiser state already."""
    model, env, episodes = _setting(_experiment(config, "pfednavi_r2r", []), device, 2048, "train")
    learner = Learner(model, env)
    strategy = STRATEGIES[method](model.config.federated, model.policy)
    settings = model.config.federated
    global_weights = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    by_house = sorted(([e for e in episodes if e.scan == house.scan] for house in env.graphs.houses), key=len)
    # Evenly through the range of sizes, so that the round is as long as an average one.
    clients = [by_house[(2 * index + 1) * len(by_house) // (2 * _CLIENTS)] for index in range(_CLIENTS)]
    state = NEW_CLIENT
    for round in range(2):
        state = client_update(
            learner, strategy, global_weights, state._replace(participations=2), clients[0], round, 1e-6
        ).state
    iterations = []

    def messages() -> Iterator[Message]:
        for own in clients:
            update = client_update(learner, strategy, global_weights, state, own, 2, _LOCAL_EPOCHS)
            iterations.append(update.report["iterations"])
            yield from [update.message] if update.message else []

    def work() -> int:
        aggregate(global_weights, messages(), settings.server_lr)
        return sum(iterations)

    return Result(rate(work, device), "iterations/s")
