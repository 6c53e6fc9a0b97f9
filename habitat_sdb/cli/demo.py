"""`habitat-sdb demo`."""

from argparse import Namespace

from habitat_sdb.api.evaluation import describe
from habitat_sdb.cli.options import training_config
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.envs.metrics import mean_scores, score_predictions
from habitat_sdb.envs.random_walk import random_trajectories
from habitat_sdb.reports.recording import record_model
from habitat_sdb.reports.tables import print_scores
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.trainers.results import EvaluationJob, evaluate_run
from habitat_sdb.trainers.training import train

_CONTROLS = {
    "  instructions shuffled": {"benchmark": {"shuffle_instructions": True}},
    "  pictures blank": {"vision": {"blank": True}},
}


def run(arguments: Namespace) -> None:
    folder = RunFolder(arguments.out)
    config = training_config("demo", arguments)
    train(config, folder)
    job = EvaluationJob(folder, None)
    model, result = job.run()
    rows = {"trained agent": result.scores}
    for name, changes in _CONTROLS.items():
        rows[name] = evaluate_run(folder, None, changes=changes)[2].scores
    walks = score_predictions(
        result.data, result.episodes, Predictions(random_trajectories(result.data, result.episodes))
    )
    rows["random walk"] = mean_scores(list(walks.values()))
    longest = max(result.episodes, key=lambda episode: len(episode.path))
    video = record_model(model, job.origin, result.data, longest, folder)

    print(f"{describe(job.checkpoint)}\n{len(result.episodes):,} episodes in generated houses that it never trained in")
    print_scores(rows)
    print(f"Video: {video} (and .gif)")
