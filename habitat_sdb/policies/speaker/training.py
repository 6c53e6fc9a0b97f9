"""Training the speaker, and back-translation with it. Shapes: B paths, D features, F evidence."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import pick
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.policies.base import Walker
from habitat_sdb.policies.envdrop.parts import views_and_candidates
from habitat_sdb.policies.layers.dropout import FeatureDropout, dropout_off
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.speaker.model import PathFeatures, Speaker
from habitat_sdb.trainers.objectives import OBJECTIVES, Loss, Objective, backpropagated, episodes_per_iteration
from habitat_sdb.trainers.path_rollout import follow_paths
from habitat_sdb.trainers.rollout import shapes_for
from habitat_sdb.trainers.task import TrainingTask
from habitat_sdb.trainers.trajectory import in_order

_DRAWS_PER_PATH = 20


class SpeakerTask(TrainingTask):
    """Trains the speaker on the reference paths' instructions, and validates it by BLEU."""

    metric = "bleu"

    def objective(self) -> Objective:
        return speaker_loss

    def validate(self, model: Model, split: str) -> Scores:
        return {"bleu": bleu(model, self.env, self.validation[split])}


def path_features(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> PathFeatures:
    """Returns what the speaker sees along each reference path."""
    speaker = cast(Speaker, model.policy)
    trajectory, steps = in_order(follow_paths(model, env, episodes, seed_B, Walker()))
    assert trajectory.observation
    views, candidates = views_and_candidates(
        trajectory.observation, speaker.config.angle_width, speaker.feature_dropout
    )
    # Action 0 is stop, whose features are zeros.
    taken_DF = pick(F.pad(candidates.joined(), (0, 0, 1, 0)), trajectory.action_D)
    return PathFeatures(*(steps.to_grid(part).transpose(0, 1) for part in (taken_DF, views.joined(), steps.live_D)))


def speaker_loss(model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
    """Returns the speaker's mean cross-entropy on the episodes' own instructions."""
    with shapes_for(model, env):
        path = path_features(model, env, episodes, seed_B)
        with stopwatch.section("policy"):
            ids_BL, mask_BL = model.tokenizer([episode.instruction for episode in episodes], env.graphs.device)
            loss = distributed.mean(cast(Speaker, model.policy).loss(path, ids_BL, mask_BL), mask_BL[:, 1:].sum())
    return Loss(loss, {}, sum(len(episode.path) for episode in episodes))


def describe(model: Model, env: BatchedEnv, episodes: Sequence[Episode]) -> list[str]:
    """Returns the instruction that the speaker generates for each episode's path."""
    speaker = cast(Speaker, model.policy.eval())
    with shapes_for(model, env):
        path = path_features(model, env, episodes, torch.zeros(len(episodes), dtype=torch.long))
        return speaker.generate(path, model.tokenizer)


def bleu(model: Model, env: BatchedEnv, episodes: Sequence[Episode]) -> float:
    """Returns the corpus BLEU, as a fraction, of one description a path against all of that path's instructions."""
    from sacrebleu import corpus_bleu

    references = defaultdict(list)
    for episode in episodes:
        references[msgspec.structs.replace(episode, instr_id="", instruction="")].append(episode.instruction)
    paths = list(references)
    size = model.config.eval.batch_size
    own = [describe(model, env, paths[start : start + size]) for start in distributed.shard(range(0, len(paths), size))]
    texts = [text for batches in distributed.all_gather_object(own) for batch in batches for text in batch]
    most = max(map(len, references.values()))
    streams = [[own[min(index, len(own) - 1)] for own in references.values()] for index in range(most)]
    return corpus_bleu(texts, streams, lowercase=True, force=True).score / 100


class BackTranslation:
    """An objective: the usual loss on real episodes, plus the same on new paths that the speaker describes."""

    def __init__(self, speaker: Model, held_out: Sequence[Episode]) -> None:
        if not isinstance(speaker.policy, Speaker):
            raise UserError("back_translation.speaker must be a run that was trained with trainer=speaker.")
        self._speaker = speaker
        self._held_out = {(episode.scan, episode.path) for episode in held_out}

    def __call__(self, model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
        config = model.config
        objective = OBJECTIVES[model.config.train.objective]
        # Each half goes backward at once, since a compiled backward pass reads the dropout rates that change below.
        real = backpropagated(objective(model, env, episodes, seed_B))

        settings = config.back_translation
        seeds = zip(episodes, seed_B.tolist(), strict=True)
        paths = [self._unlabelled_path(env, episode, np.random.default_rng(seed)) for episode, seed in seeds]
        # Environmental dropout: one mask a rollout, the same for the speaker and the follower.
        rng = np.random.default_rng(int(distributed.all_reduce(seed_B.sum())))
        rollouts = episodes_per_iteration(config.train) // config.train.batch_size
        kept_RD = rng.random((rollouts, model.feature_width)) >= settings.dropout
        mask_BD = torch.from_numpy(kept_RD.repeat(len(paths) // rollouts, 0) / (1 - settings.dropout)).float()
        with env.features_scaled(upload(mask_BD, env.graphs.device)), dropout_off(model.policy, FeatureDropout):
            texts = describe(self._speaker, env, paths)
            described = [msgspec.structs.replace(e, instruction=text) for e, text in zip(paths, texts, strict=True)]
            weights = dataclasses.replace(
                config.train, teacher_weight=settings.teacher_weight if config.train.teacher_weight else 0
            )
            reweighted = model._replace(config=dataclasses.replace(config, train=weights))
            generated = backpropagated(objective(reweighted, env, described, seed_B + 1))
        parts = real.parts | {f"generated_{name}": value for name, value in generated.parts.items()}
        return Loss(real.total + generated.total, parts, real.decisions + generated.decisions)

    def _unlabelled_path(self, env: BatchedEnv, like: Episode, rng: np.random.Generator) -> Episode:
        """Returns a shortest path in the same house with as many hops, and never one that validation uses."""
        house = env.assets.data.house(like.scan)
        for start in rng.integers(len(house), size=_DRAWS_PER_PATH).tolist():
            for goal in rng.permutation(len(house))[:_DRAWS_PER_PATH].tolist():
                path = tuple(house.shortest_route(start, goal))
                if len(path) == len(like.path) and (like.scan, path) not in self._held_out:
                    return msgspec.structs.replace(like, path=path, heading=rng.uniform(0, 2 * np.pi))
        return like
