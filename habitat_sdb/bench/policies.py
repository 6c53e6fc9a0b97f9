"""How fast policies train and act, on real R2R val_unseen episodes with features already in memory."""

from collections.abc import Sequence

import torch

from habitat_sdb.bench.measuring import Result, median_rate
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.episodes import Episode, read_episodes
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.envs.atlas import Atlas
from habitat_sdb.envs.stage import Stage
from habitat_sdb.envs.world import World
from habitat_sdb.policies.model import Model, build_model
from habitat_sdb.trainers.learner import Learner, draw_batch
from habitat_sdb.trainers.objectives import DaggerDriver
from habitat_sdb.trainers.rollout import rollout
from habitat_sdb.vision.panoramas import FeatureSource

_UNIT = "decisions/s"


def _setting(config: Config, device: torch.device, width: int) -> tuple[Model, World, list[Episode]]:
    """Weights and features are random, since neither changes the arithmetic."""
    torch.manual_seed(0)
    data = DataFolder(config.data)
    episodes = read_episodes(data, "r2r", "val_unseen")
    atlas = Atlas([data.house(scan) for scan in sorted({episode.scan for episode in episodes})], device)
    features = FeatureSource(torch.randn(len(atlas.viewpoint_N), 36, width, device=device))
    model = build_model(config, width)
    model.policy.to(device)
    return model, World(Stage(data, atlas, features)), episodes


def _experiment(config: Config, name: str, overrides: Sequence[str]) -> Config:
    experiment = load_config(name, overrides)
    experiment.data = config.data
    return experiment


def training(config: Config, device: torch.device, experiment: str, overrides: Sequence[str], width: int) -> Result:
    model, world, episodes = _setting(_experiment(config, experiment, overrides), device, width)
    learner = Learner(model, world)

    def work(round: int) -> int:
        learner.decisions = 0
        learner.step(episodes, 0, round)
        return learner.decisions

    return Result(median_rate(work, device), _UNIT)


@torch.no_grad()
def acting(config: Config, device: torch.device, experiment: str, width: int) -> Result:
    """Along the reference paths, so that the work does not depend on the weights."""
    model, world, episodes = _setting(_experiment(config, experiment, []), device, width)
    model.policy.eval()

    def work(round: int) -> int:
        batch, seeds = draw_batch(episodes, model.config.eval.batch_size, 0, round)
        seed_B = torch.from_numpy(seeds).to(device)
        driver = DaggerDriver(world, torch.ones_like(seed_B, dtype=torch.bool), seed_B, "spl")
        return sum(len(choice.rows) for choice in rollout(model, world, batch, seed_B, driver))

    return Result(median_rate(work, device), _UNIT)
