"""Running a model greedily over a split, with either runner, and scoring it."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from habitat_sdb.common import preemption, ranks
from habitat_sdb.common.randomness import seeds_from_texts
from habitat_sdb.common.tensors import resolve_device
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.benchmarks.splits import load_split
from habitat_sdb.data.episodes import Answer, Episode, has_goals, spread_sample
from habitat_sdb.data.folder import DataFolder, open_data
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.envs.metrics import Scores, mean_scores, score_predictions, summarise_by_house
from habitat_sdb.envs.stage import open_stage
from habitat_sdb.envs.world import World
from habitat_sdb.policies.decisions import Decision
from habitat_sdb.policies.model import Model
from habitat_sdb.trainers.rollout import greedy, rollout


class Evaluation(NamedTuple):
    data: DataFolder
    episodes: Sequence[Episode]
    predictions: Predictions
    scores: Scores  # means over episodes; empty on a test split
    by_house: dict[str, Any]
    traces: dict[str, list[Decision]]


class _Walked(NamedTuple):
    """One rank's episodes."""

    trails: dict[str, Sequence[int]]
    answers: dict[str, Answer]
    traces: dict[str, list[Decision]]
    own_measures: list[Scores]  # a user's, for each episode


def open_world(config: Config, data: DataFolder, episodes: Sequence[Episode], runner: str = "batched") -> World:
    stage = open_stage(config.vision, data, (episode.scan for episode in episodes), resolve_device(config.device))
    if runner == "batched":
        return World(stage)
    from habitat_sdb.envs.lab.world import HabitatWorld

    return HabitatWorld(stage, config, episodes)


def _batches(model: Model, episodes: Sequence[Episode]) -> Iterator[list[Episode]]:
    """Neighbours in house keep few scenes in memory, and neighbours in length waste least on padding."""
    ordered, size = sorted(episodes, key=lambda e: (e.scan, len(e.instruction))), model.config.eval.batch_size
    for _, group in groupby(ordered, lambda episode: model.personal and model.personal.owner(episode.scan)):
        served_alike = list(group)
        yield from (served_alike[start : start + size] for start in range(0, len(served_alike), size))


def _scored(config: Config, data: DataFolder, episodes: Sequence[Episode], own: _Walked) -> Evaluation:
    walked = _Walked({}, {}, {}, [])
    for part in ranks.gathered(own):
        walked.trails.update(part.trails)
        walked.answers.update(part.answers)
        walked.traces.update(part.traces)
        walked.own_measures.extend(part.own_measures)
    predictions = Predictions(walked.trails, walked.answers)
    if not has_goals(episodes):
        return Evaluation(data, episodes, predictions, {}, {}, walked.traces)
    rows = score_predictions(data, episodes, predictions, config.rules)
    scores = mean_scores(list(rows.values())) | mean_scores(walked.own_measures)
    return Evaluation(data, episodes, predictions, scores, summarise_by_house(episodes, rows), walked.traces)


@torch.no_grad()
def evaluate(model: Model, world: World, episodes: Sequence[Episode]) -> Evaluation:
    """Ranks share out the very batches that one would run, so their number cannot show in the scores."""
    config, walked, batches = model.config, _Walked({}, {}, {}, []), ranks.share(list(_batches(model, episodes)))
    model.check_width(world.stage.panoramas.width)
    model.policy.eval()
    with tqdm(
        total=sum(map(len, batches)), desc="Evaluating", unit="episode", leave=False, disable=ranks.quiet()
    ) as bar:
        for batch, coming in pairwise([*batches, []]):
            if preemption.requested():
                break
            world.expect([*batch, *coming])
            model.enter(batch[0].scan)
            seed_B = seeds_from_texts([episode.instruction for episode in batch], config.seed, world.atlas.device)
            for choice in rollout(model, world, batch, seed_B, greedy, config.eval.thoughts):
                for row, decision in zip(choice.rows.tolist(), choice.decisions(), strict=True):
                    walked.traces.setdefault(batch[row].instr_id, []).append(decision)
            walked.trails.update(world.trails())
            walked.answers.update(world.answers())
            walked.own_measures.extend(world.own_measures())
            bar.update(len(batch))
    if ranks.anyone(preemption.requested()):
        raise preemption.Preempted
    return _scored(config, world.stage.data, episodes, walked)


def evaluate_split(model: Model, split: str, runner: str = "batched") -> Evaluation:
    config = model.config
    data = open_data(config.data, config.benchmark.name)
    episodes = spread_sample(load_split(data, config.benchmark, split), config.eval.episodes)
    if runner == "batched":
        return evaluate(model, open_world(config, data, episodes), episodes)

    from habitat_sdb.envs.lab.benchmark import run_benchmark
    from habitat_sdb.runs.agent import CheckpointAgent

    recorded, means = run_benchmark(CheckpointAgent(model), config, split)
    walked = _Walked(recorded.trails, recorded.answers, recorded.traces, [means] * len(recorded.trails))
    return _scored(config, data, episodes, walked)
