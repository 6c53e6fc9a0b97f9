"""The trainers, by the value of the `trainer` setting."""

from habitat_sdb.trainers.central import CentralTrainer, Pretrainer, ReasoningTrainer, SpeakerTrainer
from habitat_sdb.trainers.federated.trainer import FederatedTrainer

TRAINERS: dict[str, type[CentralTrainer] | type[FederatedTrainer]] = {
    "central": CentralTrainer,
    "federated": FederatedTrainer,
    "pretrain": Pretrainer,
    "reasoning": ReasoningTrainer,
    "speaker": SpeakerTrainer,
}
