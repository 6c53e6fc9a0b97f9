"""Simulated clients, which take turns on one learner in each process of the job."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.schema import Config
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.personal import PersonalModels
from habitat_sdb.runs.clients import NEW_CLIENT, ClientStore, Weights, clients_folder, delete_all_but
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Progress
from habitat_sdb.runs.tensor_files import copied_to_cpu
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.client import client_update, expected_iterations
from habitat_sdb.trainers.federated.pool import ClientPool, Reply
from habitat_sdb.trainers.federated.server import Message
from habitat_sdb.trainers.federated.strategy import Strategy
from habitat_sdb.trainers.leaks import find_leaks
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.setup import open_splits

# The store holds the optimiser state that all clients share under this name, which no scan can have.
_SHARED_OPTIMISER = "+shared"


class SimulatedClients(ClientPool):
    """Runs every client in this process or, with several ranks, divides each round's clients among the ranks."""

    kind = "federated"

    def __init__(self, config: Config) -> None:
        config, (training,), self.validation, self.env = open_splits(config)
        self.config = config
        self.feature_width = self.env.assets.panoramas.width
        by_scan = defaultdict(list)
        for episode in training:
            by_scan[episode.scan].append(episode)
        seen_scans = [episode.scan for episode in self.validation.get("val_seen", [])]
        wanted = sorted(set(config.federated.clients or [*by_scan, *seen_scans]))
        self._episodes = {scan: by_scan[scan] for scan in wanted if scan in by_scan}
        self.clients = list(self._episodes)
        if not self.clients:
            raise UserError(f"None of federated.clients ({name_a_few(wanted)}) has a training episode.")
        empty = [scan for scan in wanted if scan not in by_scan]
        small = [scan for scan, episodes in self._episodes.items() if len(episodes) < config.train.batch_size]
        self.warnings = {
            "no training episodes, so the global model serves there": empty,
            "fewer episodes than a batch, so they repeat within it": small,
        }
        trained = [episode for episodes in self._episodes.values() for episode in episodes]
        self.warnings |= find_leaks(config, [trained], self.validation, self.env.assets.data)

    def shares_optimiser(self, progress: Progress) -> bool:
        """Follows `paper.shared_optimiser` in a new run. One whose clients have trained goes on as it began."""
        return _SHARED_OPTIMISER in progress.clients if progress.clients else self.config.paper.shared_optimiser

    def start(self, model: Model, strategy: Strategy, run: RunFolder, progress: Progress) -> None:
        """Builds the learner, and opens the store of client states that `progress` lists."""
        self._shares_optimiser = self.shares_optimiser(progress)
        if self._shares_optimiser and distributed.world_size() > 1:
            raise UserError("With protocol=paper, clients follow one another, so a federation runs on one rank only.")
        examples = sum(map(len, self._episodes.values()))
        self._learner = Learner(model, self.env, iterations=expected_iterations(self.config, examples))
        self._strategy = strategy
        # Fine-tuned models belong to the run's end, and lapse when it is extended.
        self._with_personal_model = set(progress.personal) if strategy.keeps_personal_model else set()
        self._fine_tuning = False
        self._folder = clients_folder(run.checkpoint_path("latest"))
        budget = _state_budget(self.config.federated.memory_gb, self.env.graphs.device)
        on_disk = [path.name for path in self._folder.glob("*")]
        self._store = ClientStore(self._folder, progress.clients, budget, on_disk)

    def train(self, clients: Sequence[str], global_weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Runs each client's local round from its stored state, and stores its new state as pending."""

        def local_round(client: str) -> Reply:
            state = self._store.get(client)
            # FedVLN's code passes one optimiser through all its clients, which leaks between them.
            if self._shares_optimiser:
                state = state._replace(optimiser=state.optimiser | self._store.get(_SHARED_OPTIMISER).optimiser)
            state, message, report = client_update(
                self._learner, self._strategy, global_weights, state, self._episodes[client], round, epochs
            )
            if message:
                self._store.put(client, state, str(round))
                if self._shares_optimiser:
                    self._pass_on(state.optimiser, round)
            if self.config.privacy.mode == "local":
                message = privacy.privatise_update(message, self._strategy.shared(global_weights), self.config.privacy)
            return Reply(client, message, report)

        return self._run_on_ranks(clients, local_round)

    def fine_tune(self, global_weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Fine-tunes on every client. A reply holds an empty message if that succeeded, and none if it diverged."""

        def local_round(client: str) -> Reply:
            state = self._store.get(client)
            episodes = self._episodes[client]
            update = client_update(
                self._learner, self._strategy, global_weights, state, episodes, round + 1, epochs, fine_tune=True
            )
            if not update.message:
                return Reply(client, None, {})
            self._store.put(client, state._replace(weights=update.state.weights), f"{round}-tuned")
            return Reply(client, Message({}, 1), {})

        self._fine_tuning = True
        return self._run_on_ranks(self.clients, local_round)

    def commit(self, accepted: Sequence[str], round: int) -> None:
        """Commits the pending states of the accepted clients, and forgets the other pending states."""
        kept = {*accepted, _SHARED_OPTIMISER}
        self._store.pending = {client: file for client, file in self._store.pending.items() if client in kept}
        if self._strategy.keeps_personal_model or self._fine_tuning:
            self._with_personal_model |= set(self._store.pending) - {_SHARED_OPTIMISER}
        self._store.commit()

    def prepare_checkpoint(self) -> dict[str, Any]:
        """Writes every client's state, and returns their files and the clients that have a personal model."""
        return {"personal": sorted(self._with_personal_model), "clients": self._store.write_all()}

    def on_checkpoint_saved(self) -> None:
        """Deletes the client files that neither the new checkpoint nor the one before it lists."""
        listed = self._store.on_checkpoint_saved()
        distributed.on_main(lambda: delete_all_but(self._folder, listed))

    def personal_models(self, global_weights: Weights) -> PersonalModels:
        """Returns the personal models, each of which is read from the store when its house is entered."""

        def weights_of(client: str) -> Weights:
            return self._store.get(client, ("weights",)).weights

        return PersonalModels(self._learner.model.policy, global_weights, self._with_personal_model, weights_of)

    def _pass_on(self, optimiser: Weights, round: int) -> None:
        """Stores a client's optimiser state for the next client, apart from that of its private tensors."""
        private = self._strategy.private
        shared = {key: tensor for key, tensor in optimiser.items() if key.rpartition("/")[0] not in private}
        self._store.put(_SHARED_OPTIMISER, NEW_CLIENT._replace(optimiser=shared), str(round))

    def _run_on_ranks(self, clients: Sequence[str], local_round: Callable[[str], Reply]) -> Iterator[Reply]:
        """Runs each local round on one rank. Every rank yields all the replies, in the order of `clients`."""
        if distributed.world_size() == 1:
            yield from map(local_round, clients)
            return
        rank_of = self._assign_ranks(clients)
        own_clients = [client for client in clients if rank_of[client] == distributed.rank()]
        replies = {}
        with distributed.alone(), suppress(preemption.Preempted):
            replies = {client: _on_cpu(local_round(client)) for client in own_clients}
        if distributed.any_rank(preemption.requested()):
            raise preemption.Preempted
        for pending in distributed.all_gather_object(self._store.pending):
            self._store.pending |= pending
        for client in clients:
            placeholder = Reply(client, None, {})
            yield distributed.broadcast(rank_of[client], replies.pop(client, placeholder))

    def _assign_ranks(self, clients: Sequence[str]) -> dict[str, int]:
        """Returns each client's rank. The largest clients go first, each to the rank with the fewest episodes."""
        loads = [0] * distributed.world_size()
        rank_of = {}
        for client in sorted(clients, key=lambda client: -len(self._episodes[client])):
            rank = loads.index(min(loads))
            rank_of[client] = rank
            loads[rank] += len(self._episodes[client])
        return rank_of


def _on_cpu(reply: Reply) -> Reply:
    """Moves a reply's weights to the CPU, since a GPU tensor would arrive at another rank on the sender's GPU."""
    if not reply.message:
        return reply
    return reply._replace(message=reply.message._replace(weights=copied_to_cpu(reply.message.weights)))


def _state_budget(memory_gb: float, device: torch.device) -> float:
    """Returns the bytes of client state to hold on the training device."""
    if distributed.world_size() > 1:
        # Ranks hand clients to each other through the disk.
        return 0
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return min(memory_gb * 2**30, free_bytes / 4)
    return memory_gb * 2**30
