"""Where a round's clients train: the seam between the round loop and the houses."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.errors import UserError, name_a_few
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.personal import PersonalModels
from habitat_sdb.runs.clients import NEW_CLIENT, ClientStore, Weights, clients_folder, delete_all_but
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Kind, Progress
from habitat_sdb.runs.tensor_files import copied_to_cpu
from habitat_sdb.trainers.federated import privacy
from habitat_sdb.trainers.federated.client import client_update, expected_iterations
from habitat_sdb.trainers.federated.methods import Plan
from habitat_sdb.trainers.federated.server import Message
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.setup import open_splits

NOT_FINITE = "the loss was not finite"
_SHARED = "+shared"  # not a name that a house can have


class Reply(NamedTuple):
    house: str
    message: Message | None
    report: dict[str, Any]  # for the log
    problem: str = NOT_FINITE  # why there is no message


def _on_cpu(reply: Reply) -> Reply:
    """A tensor that is sent to another rank would arrive on the sender's GPU."""
    message = reply.message and reply.message._replace(weights=copied_to_cpu(reply.message.weights))
    return reply._replace(message=message)


def _state_budget(memory_gb: float, device: torch.device) -> float:
    """Returns the bytes of client state to hold on the training device."""
    if distributed.world_size() > 1:
        return 0  # ranks hand clients to each other through the disk
    if device.type == "cuda":
        return min(memory_gb * 2**30, torch.cuda.mem_get_info(device)[0] / 4)
    return memory_gb * 2**30


class Homes(ABC):
    kind: Kind
    config: Config  # with all that the data decides filled in
    houses: list[str]
    feature_width: int
    # What the server can validate on.
    validation: dict[str, list[Episode]]
    env: BatchedEnv
    notes: Mapping[str, list[str]] = {}  # houses by what is odd about them
    saves_every_round = False

    @abstractmethod
    def start(self, model: Model, plan: Plan, run: RunFolder, progress: Progress) -> None: ...

    @abstractmethod
    def train(self, houses: Sequence[str], weights: Weights, round: int, epochs: float) -> Iterator[Reply]: ...

    @abstractmethod
    def fine_tune(self, weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Each house keeps the result as its model, and nothing else of it, so that the run can be extended."""

    @abstractmethod
    def commit(self, accepted: Sequence[str], round: int) -> None:
        """These houses' new states count. The others go on from their old ones."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """For the checkpoint."""

    def checkpointed(self) -> None:  # noqa: B027
        """That record is safe."""

    def personal_models(self, weights: Weights) -> PersonalModels | None:
        return None


class SimulatedHomes(Homes):
    """All in this process or, with several ranks, shared out among them afresh each round."""

    kind = "federated"

    def __init__(self, config: Config) -> None:
        config, (training,), self.validation, self.env = open_splits(config)
        self.config = config
        self.feature_width = self.env.assets.panoramas.width
        by_house = defaultdict(list)
        for episode in training:
            by_house[episode.scan].append(episode)
        seen = self.validation.get("val_seen", [])
        wanted = sorted(set(config.federated.clients or [*by_house, *(episode.scan for episode in seen)]))
        self._episodes = {scan: by_house[scan] for scan in wanted if scan in by_house}
        self.houses = list(self._episodes)
        if not self.houses:
            raise UserError(f"None of federated.clients ({name_a_few(wanted)}) has a training episode.")
        small = [scan for scan, own in self._episodes.items() if len(own) < config.train.batch_size]
        self.notes = {
            "no training episodes, so the global model serves there": [scan for scan in wanted if scan not in by_house],
            "fewer episodes than a batch, so they repeat within it": small,
        }
        # FedVLN's code passes one optimiser through all its clients, which leaks between them.
        self._shares_optimiser = config.paper.shared_optimiser
        if self._shares_optimiser and distributed.world_size() > 1:
            raise UserError("With protocol=paper, FedVLN's clients follow one another, so it runs on one rank only.")

    def start(self, model: Model, plan: Plan, run: RunFolder, progress: Progress) -> None:
        settings = self.config.federated
        examples = sum(map(len, self._episodes.values()))
        self._learner = Learner(model, self.env, iterations=expected_iterations(self.config, examples))
        self._plan = plan
        # Fine-tuned models belong to the run's end, and lapse when it is extended.
        self._personal = set(progress.personal if plan.keeps_own_model else ())
        self._folder = clients_folder(run.checkpoint_path("latest"))
        budget = _state_budget(settings.memory_gb, self.env.graphs.device)
        self._store = ClientStore(self._folder, progress.clients, budget, (p.name for p in self._folder.glob("*")))
        self._tuned = False

    def train(self, houses: Sequence[str], weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        def visit(scan: str) -> Reply:
            state = self._store.get(scan)
            if self._shares_optimiser:
                state = state._replace(optimiser=self._store.get(_SHARED).optimiser)
            state, message, report = client_update(
                self._learner, self._plan, weights, state, self._episodes[scan], round, epochs
            )
            if message:
                self._store.put(scan, state, str(round))
            if message and self._shares_optimiser:
                self._store.put(_SHARED, NEW_CLIENT._replace(optimiser=state.optimiser), str(round))
            if self.config.privacy.mode == "local":
                message = privacy.locally_private(message, self._plan.sent(weights), self.config.privacy)
            return Reply(scan, message, report)

        return self._shared_out(houses, visit)

    def fine_tune(self, weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        def visit(scan: str) -> Reply:
            state = self._store.get(scan)
            plan = self._plan._replace(keeps_own_model=True)
            update = client_update(self._learner, plan, weights, state, self._episodes[scan], round + 1, epochs)
            if update.message:
                self._store.put(scan, state._replace(weights=update.state.weights), f"{round}-tuned")
            return Reply(scan, update.message and Message({}, 1), {})

        self._tuned = True
        return self._shared_out(self.houses, visit)

    def _shared_out(self, houses: Sequence[str], visit: Callable[[str], Reply]) -> Iterator[Reply]:
        if distributed.world_size() == 1:
            yield from map(visit, houses)
            return
        # The largest first, each to the rank with least to do.
        loads = [0] * distributed.world_size()
        owner = {}
        for scan in sorted(houses, key=lambda scan: -len(self._episodes[scan])):
            owner[scan] = loads.index(min(loads))
            loads[owner[scan]] += len(self._episodes[scan])
        own = [scan for scan in houses if owner[scan] == distributed.rank()]
        replies = {}
        with distributed.alone(), suppress(preemption.Preempted):
            replies = {scan: _on_cpu(visit(scan)) for scan in own}
        if distributed.any_rank(preemption.requested()):
            raise preemption.Preempted
        for pending in distributed.all_gather_object(self._store.pending):
            self._store.pending |= pending
        for scan in houses:
            yield distributed.broadcast(owner[scan], replies.pop(scan, Reply(scan, None, {})))

    def commit(self, accepted: Sequence[str], round: int) -> None:
        counted = {*accepted, _SHARED}
        self._store.pending = {scan: name for scan, name in self._store.pending.items() if scan in counted}
        if self._plan.keeps_own_model or self._tuned:
            self._personal |= set(self._store.pending) - {_SHARED}
        self._store.commit()

    def record(self) -> dict[str, Any]:
        return {"personal": sorted(self._personal), "clients": self._store.write_all()}

    def checkpointed(self) -> None:
        listed = self._store.checkpointed()
        distributed.on_main(lambda: delete_all_but(self._folder, listed))

    def personal_models(self, weights: Weights) -> PersonalModels:
        def weights_of(scan: str) -> Weights:
            return self._store.get(scan, ("weights",)).weights

        return PersonalModels(self._learner.model.policy, weights, self._personal, weights_of)
