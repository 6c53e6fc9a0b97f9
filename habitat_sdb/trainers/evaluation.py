"""Running a model greedily over a split, with either runner, and scoring it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.metrics import Scores, mean_scores, score_predictions, summarise_by_house
from habitat_sdb.envs.scene_assets import open_assets
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.decisions import Decision
from habitat_sdb.trainers.feedback import Feedback, argmax
from habitat_sdb.trainers.prediction import predict
from habitat_sdb.trainers.rollout import enable_compiling

_EPISODES_THAT_REPAY_COMPILING = 200_000


class Evaluation(NamedTuple):
    """A model's predictions on some episodes, and their scores."""

    data: DataFolder
    episodes: Sequence[Episode]
    predictions: Predictions
    scores: Scores  # means over episodes; empty on a test split
    by_house: dict[str, Any]
    traces: Mapping[str, list[Decision]]
    episode_scores: dict[str, Scores]


def open_env(config: Config, data: DataFolder, episodes: Sequence[Episode], runner: str = "batched") -> BatchedEnv:
    """Opens the environment that holds these episodes' houses, under the batched or the Habitat runner."""
    assets = open_assets(config.vision, data, (episode.scan for episode in episodes), resolve_device(config.device))
    if runner == "batched":
        return BatchedEnv(assets)
    from habitat_sdb.envs.habitat.runner import HabitatEnvs

    return HabitatEnvs(assets, config, episodes)


def evaluate(model: Model, env: BatchedEnv, episodes: Sequence[Episode], feedback: Feedback = argmax) -> Evaluation:
    """Runs a model on the episodes, and scores it if they have goals."""
    model.check_width(env.assets.panoramas.width)
    enable_compiling(model, env, repays=len(episodes) >= _EPISODES_THAT_REPAY_COMPILING)
    predicted = predict(model, env, episodes, feedback, model.config.eval.thoughts)
    data = env.assets.data
    predictions = Predictions(predicted.trajectories, predicted.predicted_objects)
    if not has_goals(episodes):
        return Evaluation(data, episodes, predictions, {}, {}, predicted.traces, {})
    rows = score_predictions(data, episodes, predictions, model.config.metric_options)
    scores = mean_scores(list(rows.values())) | mean_scores(list(predicted.own_measures.values()))
    with_measures = {instr_id: row | predicted.own_measures.get(instr_id, {}) for instr_id, row in rows.items()}
    return Evaluation(
        data, episodes, predictions, scores, summarise_by_house(episodes, rows), predicted.traces, with_measures
    )


def evaluate_split(model: Model, split: str, runner: str = "batched") -> Evaluation:
    """Reads a split of the model's benchmark, and evaluates the model on it."""
    config = model.config
    if config.compile and config.sdb.confident is not None:
        raise UserError("compile=true needs fixed shapes, which sdb.confident does not keep to. Leave one out.")
    data = open_data(config.data, config.benchmark.name)
    episodes = spread_sample(load_split(data, config.benchmark, split), config.eval.episodes)
    return evaluate(model, open_env(config, data, episodes, runner), episodes)
