"""Training a config by the loop that its `trainer` setting names."""

from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.central import CentralTrainer
from habitat_sdb.trainers.federated.trainer import FederatedTrainer
from habitat_sdb.trainers.startup import Trained


def train(config: Config, run: RunFolder) -> Trained:
    """Trains into the run's folder, or resumes the run that is there."""
    trainer = FederatedTrainer(config, run) if config.is_federated else CentralTrainer(config, run)
    return trainer.train()
