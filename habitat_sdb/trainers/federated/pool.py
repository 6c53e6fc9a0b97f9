"""The interface between the server's round loop and its clients, whether they are simulated or remote."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.personal import PersonalModels
from habitat_sdb.runs.clients import Weights
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.progress import Kind, Progress
from habitat_sdb.trainers.federated.client import NOT_FINITE
from habitat_sdb.trainers.federated.server import Message
from habitat_sdb.trainers.federated.strategy import Strategy


class Reply(NamedTuple):
    """What the server learns from a client that it asked to train."""

    client: str
    message: Message | None
    report: dict[str, Any]  # The client's entry in the round's log.
    problem: str = NOT_FINITE  # Why there is no message, if there is none.


class ClientPool(ABC):
    """All clients of a federation. A client is named by the scan of its house."""

    kind: Kind
    config: Config  # The run's config, with all that the data decides filled in.
    clients: list[str]
    feature_width: int
    # The episodes that the server validates on, by split, and their environment.
    validation: dict[str, list[Episode]]
    env: BatchedEnv
    # Warnings for the start of the log, each with the clients that it is about.
    warnings: Mapping[str, list[str]] = {}
    saves_every_round = False
    # Whether every client that trained reports its loss. Remote clients withhold it when privacy is on.
    always_reports_loss = True

    def shares_optimiser(self, progress: Progress) -> bool:
        """Returns whether one optimiser state passes through all clients, in a run that has come this far."""
        return False

    @abstractmethod
    def start(self, model: Model, strategy: Strategy, run: RunFolder, progress: Progress) -> None:
        """Prepares the clients to go on from `progress`."""

    @abstractmethod
    def train(self, clients: Sequence[str], global_weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Runs a local round on each of these clients, and yields their replies one at a time."""

    @abstractmethod
    def fine_tune(self, global_weights: Weights, round: int, epochs: float) -> Iterator[Reply]:
        """Has every client fine-tune the global model after `round`, and keep the result as its personal model.

        The rest of a client's state stays as it was, so that the run can be extended.
        """

    @abstractmethod
    def commit(self, accepted: Sequence[str], round: int) -> None:
        """Adopts the new states of the accepted clients. All others go on from their earlier states."""

    @abstractmethod
    def prepare_checkpoint(self) -> dict[str, Any]:
        """Returns the fields of `Progress` from which `start` can resume, having saved whatever they refer to."""

    def on_checkpoint_saved(self) -> None:  # noqa: B027
        """Discards what only older checkpoints needed. It is called once the new one is on disk."""

    def personal_models(self, global_weights: Weights) -> PersonalModels | None:
        """Returns the clients' personal models for validation, or None if the server cannot see them."""
        return None
