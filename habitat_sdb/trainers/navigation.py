"""The task of learning to navigate, which `trainer=central` trains."""

from habitat_sdb.envs.metrics import Scores
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.speaker.training import BackTranslation
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import RunLog
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.evaluation import Evaluation, evaluate
from habitat_sdb.trainers.objectives import OBJECTIVES, Objective
from habitat_sdb.trainers.pretrained import open_trained
from habitat_sdb.trainers.results import save_validation
from habitat_sdb.trainers.setup import Setup
from habitat_sdb.trainers.task import TrainingTask
from habitat_sdb.trainers.validation_video import log_video


class NavigationTask(TrainingTask):
    """Trains by DAgger or actor-critic, with any back-translation, and validates by greedy navigation."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.metric = self.config.train.best_by
        self._results: dict[str, Evaluation] = {}

    def objective(self) -> Objective:
        source = self.config.back_translation.speaker
        if not source:
            return OBJECTIVES[self.config.train.objective]
        speaker = open_trained("back_translation.speaker", source, self.config, self.env.graphs.device)
        return BackTranslation(speaker, [episode for split in self.validation.values() for episode in split])

    def validate(self, model: Model, split: str) -> Scores:
        self._results[split] = evaluate(model, self.env, self.validation[split])
        return self._results[split].scores

    def save_predictions(self, model: Model, run: RunFolder, progress: Progress) -> None:
        save_validation(self._results, run, model.config, model.policy.state_dict(), progress)

    def log_video(self, log: RunLog, step: int) -> None:
        log_video(log, self.config, self._results, step)
