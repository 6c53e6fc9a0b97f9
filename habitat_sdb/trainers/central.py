"""Training one model on all houses, with validation and checkpoints."""

import math
import sys
import time
from contextlib import closing
from typing import Any

import torch
from tqdm import tqdm

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode, has_goals, load_split, spread_sample
from habitat_sdb.data.folder import open_data
from habitat_sdb.data.predictions import write_trails
from habitat_sdb.envs.world import World
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.runs.checkpoint import (
    OPTIMISER,
    Checkpoint,
    load_optimiser,
    optimiser_tensors,
    prefixed,
    save_checkpoint,
)
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import RunLog
from habitat_sdb.trainers.evaluation import evaluate, open_world
from habitat_sdb.trainers.learner import Learner, rate_factor


def open_splits(config: Config) -> tuple[list[Episode], dict[str, list[Episode]], World]:
    """The training episodes, each validation split, and a world that holds all their houses."""
    benchmark = config.benchmark
    data = open_data(config.data, benchmark.name)
    splits = {name: load_split(data, benchmark, name) for name in (benchmark.train_split, *benchmark.validation_splits)}
    for name, episodes in splits.items():
        if not has_goals(episodes):
            raise UserError(f"The split {name} has no goals, so it can neither train nor validate.")
    training = splits[benchmark.train_split]
    validation = {name: spread_sample(splits[name], config.eval.episodes) for name in benchmark.validation_splits}
    everything = [episode for episodes in (training, *validation.values()) for episode in episodes]
    return training, validation, open_world(config, data, everything, config.train.runner)


def starting_model(config: Config, world: World, resumed: Checkpoint | None) -> Model:
    if resumed:
        return resumed.model(config, world.atlas.device)
    torch.manual_seed(config.seed)
    model = build_model(config, world.stage.panoramas.width)
    model.policy.load_pretrained()
    model.policy.to(world.atlas.device)
    return model


class CentralTrainer:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self.config, self.run = config, run

    def train(self) -> dict[str, Any]:
        """Trains, or resumes, up to `train.iterations`. Returns the latest checkpoint's progress record."""
        self._episodes, self._validation, self._world = open_splits(self.config)
        with self.run.training(self.config) as resumed:
            self._progress = resumed.progress if resumed else {"step": 0, "scores": {}, "best": None}
            if self._progress["step"] >= self.config.train.iterations:
                tqdm.write(f"{self.run.path} already has {self._progress['step']:,} iterations.", sys.stderr)
                return self._progress
            self._model = starting_model(self.config, self._world, resumed)
            self._learner = Learner(self._model, self._world)
            if resumed:
                load_optimiser(self._learner.optimiser, self._model.policy, resumed.tensors(OPTIMISER))
            self.run.write_configs(self.config)
            with closing(RunLog(self.run.path, self._progress["step"])) as self._log:
                self._loop()
        return self._progress

    def _loop(self) -> None:
        train, first = self.config.train, self._progress["step"]
        self._restart_clock()
        bar = tqdm(range(first, train.iterations), "Training", train.iterations, initial=first, disable=None)
        for step in bar:
            self._learner.step(self._episodes, self.config.seed, step, rate_factor(train, step))
            done = step + 1
            validates = done % train.validate_every == 0 or done == train.iterations
            if validates or done % train.log_every == 0:
                bar.set_postfix(loss=self._log_training(done))
            if validates:
                self._validate_and_save(done)
                self._restart_clock()

    def _restart_clock(self) -> None:
        stopwatch.take()
        self._since, self._learner.decisions = time.perf_counter(), 0

    def _log_training(self, step: int) -> float:
        means = self._learner.take_means()
        if not all(map(math.isfinite, means.values())):
            raise UserError(
                f"The loss stopped being finite by iteration {step}. Lower train.lr; checkpoints are intact."
            )
        speed = self._learner.decisions / (time.perf_counter() - self._since)
        values = {
            **means,
            **self._model.policy.gauges(),
            "decisions_per_second": speed,
            "seconds": stopwatch.take(),
        }
        self._log.write(step, "train", values)
        self._restart_clock()
        return means["loss"]

    def _validate_and_save(self, step: int) -> None:
        results = {split: evaluate(self._model, self._world, episodes) for split, episodes in self._validation.items()}
        for split, result in results.items():
            self._log.write(step, split, result.scores | {"houses": self.config.vision.houses})
        if results:
            summary = (f"{split} SR {r.scores['sr']:.1%} SPL {r.scores['spl']:.1%}" for split, r in results.items())
            tqdm.write(f"Iteration {step:,}: {', '.join(summary)}", sys.stderr)

        # DUET's protocol: the best SPL on the last validation split. With none, the latest is the best.
        best, judge = self._progress["best"], next(reversed(results), None)
        improved = not (judge and best) or results[judge].scores["spl"] > best["value"]
        if judge and improved:
            best = {"step": step, "split": judge, "metric": "spl", "value": results[judge].scores["spl"]}
        self._progress = {
            "step": step,
            "scores": {split: r.scores for split, r in results.items()},
            "best": best,
        }
        state = prefixed(OPTIMISER, optimiser_tensors(self._learner.optimiser, self._model.policy))
        if improved:
            save_checkpoint(self.run.checkpoint_path("best"), self._model, self._progress)
            for split, result in results.items():
                path = self.run.predictions_path(self.config, split)
                write_trails(path, result.trails, result.episodes, result.data)
        save_checkpoint(self.run.checkpoint_path("latest"), self._model, self._progress, state)
