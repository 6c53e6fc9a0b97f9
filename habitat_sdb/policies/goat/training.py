"""What GOAT adds to DUET's training: its dictionaries, and a contrastive task. Shapes: B episodes, A all ranks'."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.data.episodes import Episode, spread_sample
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.state import EnvState
from habitat_sdb.policies.duet.pretraining import Pretraining
from habitat_sdb.policies.duet.training import (
    MappedPaths,
    Predictions,
    PretrainingTask,
    final_evidence,
    logit_gap,
    map_paths,
)
from habitat_sdb.policies.goat import dictionaries
from habitat_sdb.policies.goat.policy import Goat, PooledFeatures
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.navigator import Tokens
from habitat_sdb.policies.wrapper import innermost
from habitat_sdb.trainers.navigation import NavigationTask

_MAX_PANORAMAS = 2000


class GoatNavigationTask(NavigationTask):
    """Fine-tuning, with the dictionaries built before the first step and refreshed on a schedule."""

    def before_step(self, model: Model, step: int) -> None:
        update_dictionaries(model, self.env, self.training[0], step)


class GoatPretrainingTask(PretrainingTask):
    """DUET's proxy tasks, and cross-modal feature pooling (cfp)."""

    def predict(
        self, task: str, model: Model, env: BatchedEnv, tokens: Tokens, mapped: MappedPaths, env_state: EnvState
    ) -> Predictions:
        """Runs the cfp task itself, and leaves the others to DUET's pretraining."""
        if task == "cfp":
            return _contrastive_loss(model.compiler(pooled_streams, model.policy, tokens, mapped))
        return super().predict(task, model, env, tokens, mapped, env_state)


def pooled_streams(network: Pretraining, tokens: Tokens, mapped: MappedPaths) -> PooledFeatures:
    """Returns the pooled features of each instruction and its whole path."""
    goat = cast(Goat, network.duet)
    return goat.pool(goat.encode_instruction(*tokens), final_evidence(goat, mapped))


def _contrastive_loss(pooled: PooledFeatures) -> Predictions:
    """Returns CFP's loss, by which each instruction picks its own path out of the batch, and the reverse."""
    text_BH = pooled.text_BH
    texts_AH, first = distributed.all_gather(text_BH)
    target_B = first + torch.arange(len(text_BH), device=text_BH.device)
    losses = []
    for path_BH in (pooled.local_BH, pooled.global_BH, pooled.fused_BH):
        paths_AH, _ = distributed.all_gather(path_BH)
        for logits_BA in (path_BH @ texts_AH.T, text_BH @ paths_AH.T):
            losses.append(F.cross_entropy(logits_BA.float(), target_B, reduction="none") / 2)
    every_B = torch.ones_like(target_B, dtype=torch.bool)
    return Predictions(torch.stack(losses).sum(0), every_B, logit_gap(logits_BA, target_B), every_B)


@torch.no_grad()
def update_dictionaries(model: Model, env: BatchedEnv, episodes: Sequence[Episode], step: int) -> None:
    """Builds the dictionaries from the training episodes, or refreshes them, if that is due at this step."""
    goat = cast(Goat, innermost(model.policy))
    if not goat.config.adjust or step % goat.config.refresh_every:
        return
    config = goat.config
    rng = np.random.default_rng([model.config.seed, 4, step])
    episodes = sorted(spread_sample(episodes, config.dictionary_episodes), key=lambda episode: episode.scan)
    model.policy.eval()
    # A GOAT that is fine-tuned further keeps the dictionaries that its weights were fitted to.
    if step == 0 and goat.dictionaries["room"].is_empty:
        _fill_rooms(goat, env, episodes, rng)
    if step == 0 and not goat.dictionary_members.any():
        dictionaries.fill_front_doors(goat, _pooled(goat, model, env, episodes), rng)
    texts = [episode.instruction for episode in episodes]
    if step:
        dictionaries.fill_words(goat, model.tokenizer, texts)
        dictionaries.redraw_front_doors(goat, rng)
    elif goat.dictionaries["landmark"].is_empty:
        with goat.unadjusted():
            dictionaries.fill_words(goat, model.tokenizer, texts)
    distributed.broadcast_tensors(weight for weight in goat.parameters() if not weight.requires_grad)


def _fill_rooms(goat: Goat, env: BatchedEnv, episodes: Sequence[Episode], rng: np.random.Generator) -> None:
    """Fills the room dictionary with clusters of training views, in place of the paper's VQA-named room types."""
    nodes = np.unique([env.graphs.first_node[e.scan] + viewpoint for e in episodes for viewpoint in e.path])
    node_N = torch.from_numpy(np.sort(rng.permutation(nodes)[:_MAX_PANORAMAS])).to(env.graphs.device)
    views_ND = env.assets.panoramas.features(node_N).flatten(0, 1).cpu()
    centres_ZD, label_N = dictionaries.cluster(views_ND, goat.config.room_types, rng)
    goat.dictionaries["room"].fill(centres_ZD, label_N.bincount(minlength=len(centres_ZD)))


def _pooled(goat: Goat, model: Model, env: BatchedEnv, episodes: Sequence[Episode]) -> list[Tensor]:
    """Returns each stream's pooled features of these episodes, worked out without the adjustments."""
    size = model.config.eval.batch_size
    device = env.graphs.device
    parts = []
    with goat.unadjusted():
        for start in range(0, len(episodes), size):
            batch = episodes[start : start + size]
            seed_B = torch.zeros(len(batch), dtype=torch.long)
            mapped = map_paths(model, goat, env, batch, [episode.path for episode in batch], seed_B)
            instruction = goat.encode_instruction(*model.tokenizer([episode.instruction for episode in batch], device))
            pooled = goat.pool(instruction, final_evidence(goat, mapped))
            parts.append((pooled.text_BH, pooled.local_BH, pooled.global_BH))
    return [torch.cat(stream).cpu() for stream in zip(*parts, strict=True)]
