"""What the central training loop trains: episodes, an objective and a validation."""

from abc import ABC, abstractmethod

from habitat_sdb.envs.metrics import Scores
from habitat_sdb.policies.model import Model
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.objectives import Objective
from habitat_sdb.trainers.setup import Setup


class TrainingTask(ABC):
    """A subclass may replace the config and the episodes in its constructor."""

    metric: str  # the validation score that chooses the best checkpoint

    def __init__(self, setup: Setup) -> None:
        self.config = setup.config
        self.training = setup.training
        self.validation = setup.validation
        self.env = setup.env

    @abstractmethod
    def objective(self) -> Objective:
        """Returns the function that gives a batch's loss."""

    @abstractmethod
    def validate(self, model: Model, split: str) -> Scores:
        """Returns the model's scores on one of the validation splits."""

    def before_step(self, model: Model, step: int) -> None:  # noqa: B027
        """Runs before each optimiser step. Steps count from 0."""

    def save_predictions(self, model: Model, run: RunFolder, progress: Progress) -> None:  # noqa: B027
        """Runs when the last validation has made this model the run's best."""

    def log_video(self, log: RunLog, step: int) -> None:  # noqa: B027
        """Runs after `save_predictions`, to show the dashboards what the model does."""
