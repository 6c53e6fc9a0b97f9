"""Training one model on all houses, with validation and checkpoints."""

import math
import time
from typing import Any, NoReturn

from tqdm import tqdm

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.disk_cache import content_digest
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import spread_sample
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.runs.checkpoint import OPTIMISER, load_optimiser, optimiser_tensors
from habitat_sdb.runs.folder import RunFolder, check_weights
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.tensor_files import prefixed
from habitat_sdb.trainers.dictionaries import tend_dictionaries
from habitat_sdb.trainers.evaluation import evaluate
from habitat_sdb.trainers.learner import Learner, lr_factor
from habitat_sdb.trainers.objectives import Objective
from habitat_sdb.trainers.pretraining import pretraining_loss, validate
from habitat_sdb.trainers.reasoning import Reasoning
from habitat_sdb.trainers.results import save_validation
from habitat_sdb.trainers.setup import open_splits, open_trained, starting_model
from habitat_sdb.trainers.speaker import BackTranslation, bleu, speaker_loss
from habitat_sdb.trainers.startup import announce, is_finished


class CentralTrainer:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self.config = config
        self.run = run
        self._metric = config.train.best_by

    def train(self) -> dict[str, Any]:
        """Trains, or resumes, up to `train.iterations`. Returns the latest checkpoint's progress record."""
        self._open()
        with self.run.training(self.config) as resumed:
            self._progress = resumed.progress if resumed else {"step": 0, "scores": {}, "best": None}
            if is_finished(self.run, resumed, "train.iterations", self.config.train.iterations):
                return self._progress
            self._model = starting_model(self.config, self._env.assets.panoramas.width, resumed)
            self._learner = Learner(self._model, self._env, self._objective())
            if resumed:
                load_optimiser(self._learner.optimiser, self._model.policy, resumed.tensors(OPTIMISER))
            self.run.write_configs(self.config)
            with RunLog(self.run.path, self._progress["step"]) as self._log:
                amounts = {"training episode": sum(map(len, self._sources))}
                amounts["house"] = len({episode.scan for source in self._sources for episode in source})
                announce(self._log, self._model, self._progress["step"], amounts)
                self._loop()
        return self._progress

    def _open(self) -> None:
        self._sources, self._validation, self._env = open_splits(self.config)

    def _objective(self) -> Objective | None:
        if not (source := self.config.back_translation.speaker):
            return None
        speaker = open_trained("back_translation.speaker", source, self.config, self._env.graphs.device)
        return BackTranslation(speaker, [episode for split in self._validation.values() for episode in split])

    def _validate(self) -> dict[str, Scores]:
        self._results = {name: evaluate(self._model, self._env, split) for name, split in self._validation.items()}
        return {name: result.scores for name, result in self._results.items()}

    def _keep_predictions(self) -> None:
        save_validation(self._results, self.run, self.config, self._model.policy.state_dict(), self._progress)

    def _loop(self) -> None:
        train = self.config.train
        first = self._progress["step"]
        if self._progress.get("unvalidated") or first == train.iterations:
            self._validate_and_save(first)
        self._restart_clock()
        bar = tqdm(
            range(first, train.iterations), "Training", train.iterations, initial=first, disable=distributed.quiet()
        )
        for step in bar:
            tend_dictionaries(self._model, self._env, self._sources[0], step)
            # Real and augmented iterations alternate.
            turn, source = divmod(step, len(self._sources))
            self._learner.step(self._sources[source], self.config.seed + source, turn, lr_factor(train, step))
            done = step + 1
            stops = distributed.any_rank(preemption.requested())
            validates = done % train.validate_every == 0 or done == train.iterations
            loss = None
            if stops or validates or done % train.log_every == 0:
                bar.set_postfix(loss=(loss := self._log_training(done)))
            self._log.progress("Iteration", done, train.iterations, loss)
            if stops:
                self._stop(done, validates)
            if validates:
                self._validate_and_save(done)
                self._restart_clock()

    def _stop(self, step: int, unvalidated: bool) -> NoReturn:
        self._progress |= {"step": step, "unvalidated": unvalidated}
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
            "decisions_per_second": speed,
            "seconds": stopwatch.take(),
        }
        self._log.write(step, "train", values)
        self._restart_clock()
        return means["loss"]

    def _validate_and_save(self, step: int) -> None:
        check_weights(self._model.policy.state_dict(), step)
        try:
            scores = self._validate()
            metric = self._metric
        except preemption.Preempted:
            self._stop(step, unvalidated=True)
        for split, values in scores.items():
            self._log.write(step, split, {**values, "houses": self.config.vision.houses})
            self._log.say(f"Iteration {step:,}: {split} {metric.upper()} {values[metric]:.1%}")

        # The last validation split judges. With none, the latest is the best.
        best = self._progress["best"]
        judge = next(reversed(scores), None)
        improved = not (judge and best) or scores[judge][metric] > best["value"]
        if judge and improved:
            best = {"step": step, "split": judge, "metric": metric, "value": scores[judge][metric]}
        self._progress = {"step": step, "scores": scores, "best": best}
        names = ["latest"]
        if improved:
            self._keep_predictions()
            # The latest names the best, so it goes second; but a best with no latest could not be resumed.
            names.insert(0 if distributed.on_main(self.run.checkpoint_path("latest").exists) else 1, "best")
        for name in names:
            self._save(name)


class SpeakerTrainer(CentralTrainer):
    def __init__(self, config: Config, run: RunFolder) -> None:
        super().__init__(config, run)
        self._metric = "bleu"

    def _objective(self) -> Objective:
        return speaker_loss

    def _validate(self) -> dict[str, Scores]:
        return {name: {"bleu": bleu(self._model, self._env, split)} for name, split in self._validation.items()}

    def _keep_predictions(self) -> None:
        """A speaker walks no trails of its own."""


class Pretrainer(CentralTrainer):
    def __init__(self, config: Config, run: RunFolder) -> None:
        super().__init__(config, run)
        self._metric = f"{'sap' if 'sap' in config.pretrain.tasks else min(config.pretrain.tasks)}_accuracy"

    def _objective(self) -> Objective:
        return pretraining_loss

    def _validate(self) -> dict[str, Scores]:
        return {name: validate(self._model, self._env, split) for name, split in self._validation.items()}

    def _keep_predictions(self) -> None:
        """Pretraining walks no trails of its own."""


class ReasoningTrainer(CentralTrainer):
    def _open(self) -> None:
        super()._open()
        self._metric = "token_accuracy"
        self._reasoning = Reasoning(self._env)
        files = self.config.reasoning
        if files.train:
            self._sources = [self._reasoning.read(files.train)]
            self._validation = {}
        if files.validation:
            self._validation = {
                "validation": spread_sample(self._reasoning.read(files.validation), self.config.eval.episodes)
            }
        for key, name in vars(files).items():
            if name:
                file = self._env.assets.data.beside_annotations("r2r", name)
                self.config.inputs[f"reasoning.{key}"] = content_digest([file])

    def _objective(self) -> Objective:
        return self._reasoning

    def _validate(self) -> dict[str, Scores]:
        return {name: self._reasoning.validate(self._model, split) for name, split in self._validation.items()}

    def _keep_predictions(self) -> None:
        """The first stage walks no trails of its own."""
