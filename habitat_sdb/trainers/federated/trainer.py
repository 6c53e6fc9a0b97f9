"""The round loop that every federated method shares, in one process and across computers."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.common.plugins import AGGREGATORS
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.folder import RunFolder, check_weights
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.tensor_files import copied_to_cpu
from habitat_sdb.trainers.evaluation import Evaluation, evaluate
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.homes import Homes, SimulatedHomes
from habitat_sdb.trainers.federated.ledger import Ledger
from habitat_sdb.trainers.federated.methods import plan_for
from habitat_sdb.trainers.federated.server import Message, aggregate, fault_in
from habitat_sdb.trainers.pretrained import starting_model
from habitat_sdb.trainers.results import save_validation
from habitat_sdb.trainers.startup import Trained, announce, is_finished


def draw_clients(houses: list[str], participation: float, seed: int, round: int) -> list[str]:
    count = max(1, math.floor(participation * len(houses) + 1e-9))
    return sorted(np.random.default_rng([seed, 2, round]).choice(houses, count, replace=False).tolist())


class FederatedTrainer:
    def __init__(self, config: Config, run: RunFolder, open_homes: Callable[[Config], Homes] = SimulatedHomes) -> None:
        self.config = config
        self.run = run
        self._settings = config.federated
        self._open_homes = open_homes

    def train(self) -> Trained:
        """Trains, or resumes, up to `federated.rounds`."""
        if self.config.privacy.mode != "none":
            privacy.require_flower("privacy.mode")
        self._homes = self._open_homes(self.config)
        with self.run.training(self._homes.config) as (self.config, resumed):
            self._progress = resumed.progress if resumed else Progress(self._homes.kind, learned=False)
            if self._progress.kind != self._homes.kind:
                command = "federation serve" if self._progress.kind == "deployed" else "train"
                raise UserError(f"{self.run.path} was begun by `{command}`, and only that has its clients' state.")
            if is_finished(self.run, resumed, "federated.rounds", self._settings.rounds):
                return Trained(self.config, self._progress)
            self._ledger = Ledger(self.run.path, self.config.privacy, self._progress, self._homes.houses)
            self._ledger.check_budget(map(self._drawn, range(self._progress.step + 1, self._settings.rounds + 1)))
            self._model = starting_model(self.config, self._homes.feature_width, resumed)
            self._plan = plan_for(self._settings.method, self._model.policy)
            self._global = {name: tensor.clone() for name, tensor in self._model.policy.state_dict().items()}
            self._homes.start(self._model, self._plan, self.run, self._progress)
            self.run.write_configs(self.config)
            with RunLog(self.run.path, self._progress.step) as self._log:
                announce(self._log, self._model, self._progress.step, {"client": len(self._homes.houses)})
                self._loop()
        return Trained(self.config, self._progress)

    def _drawn(self, round: int) -> list[str]:
        """With `alone`, nobody waits to be drawn."""
        participation = 1.0 if self._settings.method == "alone" else self._settings.participation
        return draw_clients(self._homes.houses, participation, self.config.seed, round)

    def _loop(self) -> None:
        done = self._progress.step
        rounds = self._settings.rounds
        for problem, houses in self._homes.notes.items() if done == 0 else ():
            self._note(0, houses, problem)
        concluded = not self._progress.unvalidated and done < rounds
        try:
            if not concluded:
                concluded = self._conclude(done)
            bar = tqdm(
                range(done + 1, rounds + 1),
                "Federating",
                rounds,
                initial=done,
                unit="round",
                disable=distributed.quiet(),
            )
            for round in bar:
                bar.set_postfix(loss=(loss := self._round(round)))
                self._log.progress("Round", round, rounds, loss, always=True)
                done = round
                concluded = False
                concluded = self._conclude(round)
        except preemption.Preempted:
            if done > self._progress.step:
                self._save(done, {}, unvalidated=not concluded)
            raise preemption.Preempted(
                f"Stopped on request, and saved unfinished at round {done:,}. Run it again to resume."
            ) from None

    def _conclude(self, round: int) -> bool:
        settings = self._settings
        last = round == self._settings.rounds
        if last and not self._progress.learned:
            raise UserError("Every update was dropped, so nothing has been learned. Mend what the lines above name.")
        if last and settings.method == "fedvln_finetune":
            replies = list(self._homes.fine_tune(self._global, round, settings.finetune_epochs))
            for reply in replies:
                self._note(
                    round,
                    [] if reply.message else [reply.house],
                    f"{reply.problem} in fine-tuning, so the global model serves there",
                )
            self._homes.commit([reply.house for reply in replies if reply.message], round)
        saves = last or round % settings.checkpoint_every == 0
        results = self._validate(round) if saves or round % settings.validate_every == 0 else {}
        if saves or self._homes.saves_every_round:
            self._save(round, results)
        return True

    def _note(self, round: int, houses: list[str], problem: str) -> None:
        if houses:
            self._log.write(round, "note", {"houses": houses, "problem": problem})
            self._log.say(f"{name_a_few(houses, 8)}: {problem}.")

    def _round(self, round: int) -> float | None:
        settings = self._settings
        private = self.config.privacy
        drawn = self._drawn(round)
        shared = self._plan.sent(self._global)
        # A house that trains alone gets the steps that it could expect in a federation.
        epochs = settings.local_epochs * (settings.participation if settings.method == "alone" else 1)
        reports = []
        sent = dict[str, int]()

        def messages() -> Iterator[Message]:
            for house, message, report, problem in self._homes.train(drawn, self._global, round, epochs):
                reports.append(report)
                if message and (fault := fault_in(message, shared, settings.max_examples)):
                    message = None
                    problem = fault
                if message:
                    sent[house] = message.bytes
                else:
                    self._note(round, [house], f"{problem}, so this round's update is dropped")
                if private.mode == "central":
                    yield privacy.clipped(message, shared, private)
                elif message:
                    yield message

        stopwatch.take()
        started = time.perf_counter()
        if settings.aggregator in AGGREGATORS:
            received = list(messages())
            moved = AGGREGATORS[settings.aggregator](shared, received) if received else shared
        else:
            moved = aggregate(shared, messages(), settings.server_lr)
        if private.mode == "central":
            moved = distributed.on_main(
                lambda: privacy.noised(copied_to_cpu(moved), private, settings.server_lr / len(drawn))
            )
        self._ledger.charge(drawn)
        self._global = self._global | {name: moved[name].to(tensor) for name, tensor in shared.items()}
        check_weights(self._global, round)
        # Under local privacy a client that diverged still sends noise, and only a simulated one's report tells.
        trained = any("loss" in report for report in reports) or self._homes.kind == "deployed"
        self._progress.learned |= bool(sent) and trained
        self._homes.commit(list(sent), round)
        bytes_down = len(drawn) * sum(tensor.nbytes for tensor in shared.values())
        return self._log_round(round, reports, sum(sent.values()), bytes_down, time.perf_counter() - started)

    def _log_round(
        self, round: int, reports: Sequence[dict[str, Any]], bytes_up: int, bytes_down: int, seconds: float
    ) -> float | None:
        stages = Counter[str]()
        for report in reports:
            stages.update(report.pop("seconds", {}))
        losses = [(report["loss"], report["iterations"]) for report in reports if "loss" in report]
        loss = sum(mean * steps for mean, steps in losses) / sum(steps for _, steps in losses) if losses else None
        if loss is not None and loss <= self._settings.target_loss:
            self._progress.target_round = self._progress.target_round or round
        values = {
            "loss": loss,
            "gradient_steps": sum(report.get("iterations", 0) for report in reports),
            "bytes_up": bytes_up,
            "bytes_down": bytes_down,
            "stage_seconds": {**stages, "exchange": max(seconds - sum(stages.values()), 0), "total": seconds},
            "seconds": stopwatch.take(),
            "clients": reports,
        }
        self._log.write(round, "round", values | self._ledger.spent())
        return loss

    def _validate(self, round: int) -> dict[str, Evaluation]:
        self._model.policy.load_state_dict(self._global)
        homes = self._homes
        model = self._model._replace(personal=self._homes.personal_models(self._global))
        results = {split: evaluate(model, homes.env, episodes) for split, episodes in homes.validation.items()}
        for split, result in results.items():
            self._log.write(round, split, {**result.scores, **result.by_house, "houses": self.config.vision.houses})
            self._log.say(f"Round {round:,}: {split} SR {result.scores['sr']:.1%}")
        return results

    def _save(self, round: int, results: dict[str, Evaluation], unvalidated: bool = False) -> None:
        self._progress = msgspec.structs.replace(
            self._progress,
            step=round,
            unvalidated=unvalidated,
            scores={split: result.scores for split, result in results.items()},
            by_house={split: result.by_house for split, result in results.items()},
            **self._homes.record(),
            **self._ledger.record(),
        )
        # Predictions go first, since a run that was killed after its last checkpoint is not taken up again.
        save_validation(results, self.run, self.config, self._global, self._progress)
        self._model.policy.load_state_dict(self._global)
        self.run.save("latest", self._model, self._progress)
        self._homes.checkpointed()
