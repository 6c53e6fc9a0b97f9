"""The server's round loop, which every federated method shares, in one job and across computers."""

from collections.abc import Callable, Iterable, Iterator

import msgspec
from tqdm import tqdm

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.clients import Weights, count_bytes
from habitat_sdb.runs.folder import RunFolder, check_weights
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.evaluation import Evaluation, evaluate
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.factory import build_strategy
from habitat_sdb.trainers.federated.ledger import PrivacyLedger
from habitat_sdb.trainers.federated.pool import ClientPool, Reply
from habitat_sdb.trainers.federated.round_record import RoundRecord
from habitat_sdb.trainers.federated.server import Message, rejection_reason
from habitat_sdb.trainers.federated.simulation import SimulatedClients
from habitat_sdb.trainers.pretrained import starting_model
from habitat_sdb.trainers.results import save_validation
from habitat_sdb.trainers.startup import Trained, announce, is_finished
from habitat_sdb.trainers.validation_video import log_video


class FederatedTrainer:
    """Trains a global model in rounds. The strategy is the method, and the pool is where the clients run."""

    def __init__(
        self, config: Config, run: RunFolder, open_pool: Callable[[Config], ClientPool] = SimulatedClients
    ) -> None:
        self.config = config
        self.run = run
        self._federated = config.federated
        self._open_pool = open_pool

    def train(self) -> Trained:
        """Trains, or resumes, up to `federated.rounds`."""
        if self.config.privacy.mode != "none":
            privacy.require_accountant()
        self._pool = self._open_pool(self.config)
        with self.run.training(self._pool.config) as (self.config, resumed):
            self._progress = resumed.progress if resumed else Progress(self._pool.kind, learned=False)
            if self._progress.kind != self._pool.kind:
                command = "federation serve" if self._progress.kind == "deployed" else "train"
                raise UserError(f"{self.run.path} was begun by `{command}`, and only that has its clients' state.")
            if is_finished(self.run, resumed, "federated.rounds", self._federated.rounds):
                return Trained(self.config, self._progress)
            shares_optimiser = self._pool.shares_optimiser(self._progress)
            self.config = self.config.with_changes({"paper.shared_optimiser": shares_optimiser})
            self._model = starting_model(self.config, self._pool.feature_width, resumed)
            self._strategy = build_strategy(self._model)
            self._global_weights = {name: tensor.clone() for name, tensor in self._model.policy.state_dict().items()}
            self._ledger = PrivacyLedger(self.run.path, self.config.privacy, self._progress, self._pool.clients)
            self._ledger.check_budget(map(self._sample_clients, self._remaining_rounds()))
            self._pool.start(self._model, self._strategy, self.run, self._progress)
            self.run.write_configs(self.config)
            with RunLog(self.run.path, self._progress.step) as self._log:
                announce(self._log, self._model, self._progress.step, {"client": len(self._pool.clients)})
                if self._progress.step == 0:
                    for warning, clients in self._pool.warnings.items():
                        self._warn(0, clients, warning)
                    if self._strategy.acts_on_private_tensors() and not self.config.train.init:
                        self._log.say(
                            f"Under {self._federated.method}, the global model never learns what clients keep private. "
                            "With no train.init, expect low scores in unseen houses."
                        )
                self._run_rounds()
        return Trained(self.config, self._progress)

    def _run_round(self, round: int) -> RoundRecord:
        """Samples clients, has each run its local round, and aggregates their updates into the global model."""
        sampled = self._sample_clients(round)
        shared = self._strategy.shared(self._global_weights)
        record = RoundRecord(round, bytes_down=len(sampled) * count_bytes(shared))

        # These are generators, so the server holds one client's update at a time.
        replies = self._pool.train(sampled, self._global_weights, round, self._strategy.local_epochs)
        messages = self._check_replies(replies, shared, record)

        if self.config.privacy.mode == "central":
            aggregated = privacy.aggregate_privately(
                self._strategy, shared, messages, len(sampled), self.config.privacy
            )
        else:
            aggregated = self._strategy.aggregate(shared, filter(None, messages))
        self._ledger.charge(sampled)

        updated = {name: aggregated[name].to(tensor) for name, tensor in shared.items()}
        self._global_weights = self._global_weights | updated
        check_weights(self._global_weights, round)
        self._pool.commit(list(record.accepted), round)
        return record

    def _sample_clients(self, round: int) -> list[str]:
        return self._strategy.sample_clients(self._pool.clients, self.config.seed, round)

    def _check_replies(
        self, replies: Iterable[Reply], shared: Weights, record: RoundRecord
    ) -> Iterator[Message | None]:
        """Records each reply and yields its update, or None if that is missing or must be rejected."""
        for client, message, report, problem in replies:
            record.reports.append(report)
            rejection = rejection_reason(message, shared, self._federated.max_examples) if message else None
            if message and not rejection:
                record.accepted[client] = message.nbytes
                yield message
            else:
                self._warn(record.round, [client], f"{rejection or problem}, so this round's update is dropped")
                yield None

    def _remaining_rounds(self) -> range:
        return range(self._progress.step + 1, self._federated.rounds + 1)

    def _run_rounds(self) -> None:
        """Runs the remaining rounds. If it is asked to stop, it saves the last complete one."""
        rounds = self._federated.rounds
        completed = self._progress.step
        # A resumed run may have been stopped between a round and its validation.
        validation_due = self._progress.unvalidated or completed >= rounds
        try:
            if validation_due:
                self._after_round(completed)
                validation_due = False
            remaining = self._remaining_rounds()
            bar = tqdm(remaining, "Federating", rounds, initial=completed, unit="round", disable=distributed.quiet())
            for round in bar:
                record = self._run_round(round)
                self._log_round(record)
                bar.set_postfix(loss=record.loss)
                completed = round
                validation_due = True
                self._after_round(round)
                validation_due = False
        except preemption.Preempted:
            if completed > self._progress.step:
                self._save(completed, {}, unvalidated=validation_due)
            raise preemption.Preempted(
                f"Stopped on request, and saved unfinished at round {completed:,}. Run it again to resume."
            ) from None

    def _log_round(self, record: RoundRecord) -> None:
        """Writes the round's line in the log, and notes in the run's progress what the round achieved."""
        loss = record.loss
        # Under local privacy a client that diverged still sends noise, so only its missing loss gives it away.
        if record.accepted and (loss is not None or not self._pool.always_reports_loss):
            self._progress.learned = True
        if loss is not None and loss <= self._federated.target_loss and not self._progress.target_round:
            self._progress.target_round = record.round
        fields = {**record.log_fields(), "lr": self.config.train.lr, **self._ledger.log_fields()}
        self._log.write(record.round, "round", fields)
        self._log.progress("Round", record.round, self._federated.rounds, loss, always=True)

    def _after_round(self, round: int) -> None:
        """Fine-tunes, validates and saves a checkpoint, as far as each is due after this round."""
        is_last = round == self._federated.rounds
        if is_last and not self._progress.learned:
            raise UserError("Every update was dropped, so nothing has been learned. Mend what the lines above name.")
        if is_last and self._strategy.fine_tunes:
            self._fine_tune(round)
        checkpoint_due = is_last or round % self._federated.checkpoint_every == 0
        results = {}
        if checkpoint_due or round % self._federated.validate_every == 0:
            results = self._validate(round)
        if checkpoint_due or self._pool.saves_every_round:
            self._save(round, results)

    def _fine_tune(self, round: int) -> None:
        replies = list(self._pool.fine_tune(self._global_weights, round, self._federated.finetune_epochs))
        for reply in replies:
            if not reply.message:
                self._warn(round, [reply.client], f"{reply.problem} in fine-tuning, so the global model serves there")
        self._pool.commit([reply.client for reply in replies if reply.message], round)

    def _validate(self, round: int) -> dict[str, Evaluation]:
        """Evaluates and logs each validation split, with a client's personal model in its house if it has one."""
        self._model.policy.load_state_dict(self._global_weights)
        pool = self._pool
        model = self._model._replace(personal=pool.personal_models(self._global_weights))
        results = {split: evaluate(model, pool.env, episodes) for split, episodes in pool.validation.items()}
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
            **self._pool.prepare_checkpoint(),
            **self._ledger.progress_fields(),
        )
        # Predictions go first, since a run that was killed after its last checkpoint is not taken up again.
        save_validation(results, self.run, self.config, self._global_weights, self._progress)
        self._model.policy.load_state_dict(self._global_weights)
        self.run.save("latest", self._model, self._progress)
        self._pool.on_checkpoint_saved()
        log_video(self._log, self.config, results, round)

    def _warn(self, round: int, clients: list[str], problem: str) -> None:
        """Prints a problem and logs it as a note, unless it concerns no client."""
        if clients:
            self._log.write(round, "note", {"houses": clients, "problem": problem})
            self._log.say(f"{name_a_few(clients, 8)}: {problem}.")
