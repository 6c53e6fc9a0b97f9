"""Training one model on all houses, with validation and checkpoints."""

import math
import time
from typing import NoReturn

from tqdm import tqdm

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.errors import UserError, counted, name_a_few
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import Config
from habitat_sdb.configs.trainers import resolve
from habitat_sdb.data.episode_table import scans_of
from habitat_sdb.runs.checkpoint import OPTIMISER, load_optimiser, optimiser_tensors
from habitat_sdb.runs.folder import RunFolder, check_weights
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.progress import Best, Progress
from habitat_sdb.runs.tensor_files import prefixed
from habitat_sdb.trainers.leaks import find_leaks
from habitat_sdb.trainers.learner import Learner, lr_factor
from habitat_sdb.trainers.mixing import MixSchedule
from habitat_sdb.trainers.pretrained import starting_model
from habitat_sdb.trainers.setup import open_splits, open_training_envs
from habitat_sdb.trainers.startup import Trained, announce, is_finished
from habitat_sdb.trainers.task import TrainingTask

_LACKS_PRETRAINING = (
    "The published scores start from a pretrained agent, and this run does not. "
    "For those, give train.init= a pretraining run or a released pretraining checkpoint."
)


class CentralTrainer:
    """The loop of every trainer but the federated one. What it trains is the `TrainingTask` that the config names."""

    def __init__(self, config: Config, run: RunFolder) -> None:
        self.config = config
        self.run = run

    def train(self) -> Trained:
        """Trains, or resumes, up to `train.iterations`."""
        setup = open_splits(self.config)
        task: TrainingTask = resolve(self.config.trainer_entry.task)(setup)
        self._task = task
        self._envs = open_training_envs(task.config, task.training, task.env)
        ratios = [training_set.ratio for training_set in task.config.benchmark.training_sets.values()]
        self._schedule = MixSchedule(ratios, list(map(len, task.training)))
        with self.run.training(task.config) as (self.config, resumed):
            self._progress = resumed.progress if resumed else Progress("central")
            if is_finished(self.run, resumed, "train.iterations", self.config.train.iterations):
                return Trained(self.config, self._progress)
            self._model = starting_model(self.config, task.env.assets.panoramas.width, resumed)
            self._learner = Learner(self._model, task.env, task.objective())
            if resumed:
                load_optimiser(self._learner.optimiser, self._model.policy, resumed.tensors(OPTIMISER))
            self.run.write_configs(self.config)
            with RunLog(self.run.path, self._progress.step) as self._log:
                amounts = {
                    "training episode": sum(map(len, task.training)),
                    "house": len({scan for episodes in task.training for scan in scans_of(episodes)}),
                }
                announce(self._log, self._model, self._progress.step, amounts)
                if len(task.training) > 1:
                    self._describe_mix()
                leaks = find_leaks(setup.config, setup.training, setup.validation, setup.env.assets.data)
                for leak, houses in leaks.items():
                    self._log.say(f"WARNING: {leak} ({name_a_few(houses)}).")
                if self._lacks_pretraining():
                    self._log.say(_LACKS_PRETRAINING)
                self._loop()
        return Trained(self.config, self._progress)

    def _describe_mix(self) -> None:
        turns = self._schedule.turns
        sets = self.config.benchmark.training_sets.values()
        for training_set, episodes, env, count in zip(sets, self._task.training, self._envs, turns, strict=True):
            vision = env.assets.vision
            self._log.say(
                f"{count / sum(turns):.1%} of iterations: {counted(len(episodes), 'episode')} of "
                f"{training_set.split}; {vision.houses} pictures from {vision.source}"
            )

    def _lacks_pretraining(self) -> bool:
        """Returns whether this run fine-tunes, in the papers' houses, a policy that the papers pretrain first."""
        config = self.config
        is_fine_tuning = config.trainer == "central" and "pretrain" in config.policy.trainers
        return is_fine_tuning and config.vision.houses == "matterport3d" and not config.train.init

    def _loop(self) -> None:
        train = self.config.train
        training_sets = self._task.training
        first = self._progress.step
        if self._progress.unvalidated or first == train.iterations:
            self._validate_and_save(first)
        self._restart_clock()
        steps = range(first, train.iterations)
        bar = tqdm(steps, "Training", train.iterations, initial=first, disable=distributed.quiet())
        for step in bar:
            self._task.before_step(self._model, step)
            index, turn = self._schedule.at(step)
            self._learner.env = self._envs[index]
            self._learner.step(training_sets[index], self.config.seed + index, turn, lr_factor(train, step))
            done = step + 1
            stops = distributed.any_rank(preemption.requested())
            validates = done % train.validate_every == 0 or done == train.iterations
            loss = None
            if stops or validates or done % train.log_every == 0:
                loss = self._log_training(done)
                bar.set_postfix(loss=loss)
            self._log.progress("Iteration", done, train.iterations, loss)
            if stops:
                self._stop(done, validates)
            if validates:
                self._validate_and_save(done)
                self._restart_clock()

    def _stop(self, step: int, unvalidated: bool) -> NoReturn:
        self._progress.step = step
        self._progress.unvalidated = unvalidated
        self._save("latest")
        raise preemption.Preempted(
            f"Stopped on request, and saved unfinished at iteration {step:,}. Run it again to resume."
        )

    def _save(self, name: str) -> None:
        state = optimiser_tensors(self._learner.optimiser, self._model.policy) if name == "latest" else {}
        self.run.save(name, self._model, self._progress, prefixed(OPTIMISER, state))

    def _restart_clock(self) -> None:
        stopwatch.take()
        self._since = time.perf_counter()
        self._learner.decisions = 0

    def _log_training(self, step: int) -> float:
        means = self._learner.take_means()
        if not all(map(math.isfinite, means.values())):
            raise UserError(f"The loss was not finite by iteration {step}. Lower train.lr; no checkpoint holds it.")
        speed = sum(distributed.all_gather_object(self._learner.decisions)) / (time.perf_counter() - self._since)
        values = {
            **means,
            **self._model.policy.logged_scalars(),
            "lr": self.config.train.lr * lr_factor(self.config.train, step - 1),
            "decisions_per_second": speed,
            "seconds": stopwatch.take(),
        }
        self._log.write(step, "train", values)
        self._restart_clock()
        return means["loss"]

    def _validate_and_save(self, step: int) -> None:
        check_weights(self._model.policy.state_dict(), step)
        try:
            scores = {split: self._task.validate(self._model, split) for split in self._task.validation}
        except preemption.Preempted:
            self._stop(step, unvalidated=True)
        metric = self._task.metric
        for split, values in scores.items():
            self._log.write(step, split, {**values, "houses": self.config.vision.houses})
            self._log.say(f"Iteration {step:,}: {split} {metric.upper()} {values[metric]:.1%}")

        # The last validation split selects the best checkpoint. With none, the latest is the best.
        selection_split = next(reversed(scores), None)
        best = self._progress.best
        improved = True
        if selection_split:
            value = scores[selection_split][metric]
            improved = best is None or value > best.value
            if improved:
                best = Best(step, selection_split, metric, value)
        self._progress = Progress("central", step, scores, best)
        if not improved:
            self._save("latest")
            return
        self._task.save_predictions(self._model, self.run, self._progress)
        self._task.log_video(self._log, step)
        # `latest` records which step is best, so `best` is written first. But a run with no `latest` cannot be resumed.
        resumable = distributed.on_main(self.run.checkpoint_path("latest").exists)
        for name in ("best", "latest") if resumable else ("latest", "best"):
            self._save(name)
