"""DUET's pretraining. A batch serves one proxy task at the end of a partial path. Shapes: B episodes, L tokens."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.randomness import MASK_STREAM, uniform
from habitat_sdb.common.shapes import is_static, where_true
from habitat_sdb.common.tensors import gather_tokens, pick, select_rows
from habitat_sdb.common.timing import stopwatch
from habitat_sdb.common.transfer import upload
from habitat_sdb.data.episodes import Episode
from habitat_sdb.envs.batched_env import BatchedEnv
from habitat_sdb.envs.expert import NO_TARGET, STOP, expert_action, teacher_action
from habitat_sdb.envs.metrics import Scores
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.observation import NO_VIEWPOINT, OBJECT_FEATURES, Observation
from habitat_sdb.envs.state import EnvState, target_object
from habitat_sdb.policies.base import OBJECT_LOGITS, Evidence, Offer, Walker, neighbour_actions
from habitat_sdb.policies.duet.encoders import view_order
from habitat_sdb.policies.duet.graph_map import GraphMap
from habitat_sdb.policies.duet.policy import Duet, DuetDetail
from habitat_sdb.policies.duet.pretraining import Pretraining
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.runtime.navigator import Tokens
from habitat_sdb.policies.steps import Steps
from habitat_sdb.trainers.objectives import Loss, Objective, object_loss
from habitat_sdb.trainers.path_rollout import follow_paths
from habitat_sdb.trainers.rollout import shapes_for
from habitat_sdb.trainers.setup import Setup
from habitat_sdb.trainers.task import TrainingTask
from habitat_sdb.trainers.trajectory import packed

_MAX_NODES = 21
_MASKED_SHARE = 0.15
_AT_GOAL_SHARE = 0.2
_OFF_PATH_SHARE = 0.4


class TaskLoss(NamedTuple):
    """A batch's result on one proxy task."""

    loss: Tensor
    accuracy: Tensor
    decisions: int


class Predictions(NamedTuple):
    """A task's N predictions. Only the counted ones enter the loss, and only the answerable ones the accuracy."""

    loss_N: Tensor
    counted_N: Tensor
    gap_N: Tensor  # how far the right answer's logit is below the best
    answerable_N: Tensor


class MapBuilder(Walker[GraphMap]):
    """Follows a path hop by hop while it builds DUET's graph map. DUET's own offer is kept as its layout."""

    def __init__(self, duet: Duet) -> None:
        super().__init__()
        self.duet = duet

    def empty_history(self, seed_B: Tensor) -> GraphMap:
        return self.duet.empty_history(seed_B)

    def offer_actions(self, observation: Observation, history: GraphMap) -> tuple[Offer, GraphMap]:
        own, gmap = self.duet.offer_actions(observation, history)
        return Offer(neighbour_actions(observation), layout=own), gmap

    def overflowed(self, history: GraphMap) -> Tensor:
        return self.duet.overflowed(history)


class MappedPaths(NamedTuple):
    """All that DUET saw along some paths, with a row for each decision."""

    observation: Observation
    offer: Offer
    steps: Steps
    last_B: Tensor  # the row of each path's last decision


def map_paths(
    model: Model,
    duet: Duet,
    env: BatchedEnv,
    episodes: Sequence[Episode],
    paths: Sequence[Sequence[int]],
    seed_B: Tensor,
) -> MappedPaths:
    """Walks the paths without running the network, and returns what was seen along them."""
    walked = [msgspec.structs.replace(episode, path=tuple(path)) for episode, path in zip(episodes, paths, strict=True)]
    recorded = follow_paths(model, env, walked, seed_B, MapBuilder(duet))
    trajectory, steps = packed(recorded, recorded.steps)
    assert trajectory.observation and trajectory.offer
    row_D = torch.arange(len(steps.live_D), device=steps.live_D.device)
    last_B = steps.to_grid(row_D * (trajectory.action_D == STOP)).amax(0)
    return MappedPaths(trajectory.observation, trajectory.offer.layout, steps, last_B)


def final_evidence(duet: Duet, mapped: MappedPaths) -> Evidence[DuetDetail]:
    """Returns the evidence at each path's end, whose map holds all that was seen on the way."""
    panorama, embedding_DMH = duet.embed_steps(mapped.observation, mapped.offer, mapped.steps)
    return duet.evidence(*select_rows((panorama, embedding_DMH, mapped.offer), mapped.last_B))


class PretrainingTask(TrainingTask):
    """Each batch serves one proxy task: mlm, mrc, sap or og."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assets = self.env.assets
        first_node = torch.zeros(1, dtype=torch.long, device=self.env.graphs.device)
        self.config = self.config.with_changes(
            {
                "pretrain.view_classes": assets.panoramas.class_logits(first_node).size(2),
                "pretrain.object_classes": assets.objects.class_logits(first_node).size(2) if assets.objects else 0,
            }
        )
        tasks = self.config.pretrain.tasks
        self.proxy_tasks = [task for task in tasks if task != "og" or assets.objects]
        self.metric = f"{'sap' if 'sap' in tasks else min(tasks)}_accuracy"

    def objective(self) -> Objective:
        return self._pretraining_loss

    def _pretraining_loss(self, model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor) -> Loss:
        rng = np.random.default_rng(int(distributed.all_reduce(seed_B.sum())))
        task = str(rng.choice(self.proxy_tasks))
        result = self.task_loss(task, model, env, episodes, seed_B)
        return Loss(result.loss, {f"{task}_loss": result.loss.detach()}, result.decisions)

    @torch.no_grad()
    def validate(self, model: Model, split: str) -> Scores:
        """Returns each proxy task's loss and accuracy, with the same masks and paths every time."""
        model.policy.eval()
        episodes = self.validation[split]
        device = self.env.graphs.device
        size = model.config.eval.batch_size
        seed_N = torch.arange(len(episodes))
        starts = distributed.shard(range(0, len(episodes), size))
        scores: Scores = {}
        for task in self.proxy_tasks:
            totals = torch.zeros(2, device=device)
            with distributed.alone(), model.compiler.paused(), model.autocast(device):
                for start in starts:
                    batch = episodes[start : start + size]
                    result = self.task_loss(task, model, self.env, batch, seed_N[start : start + size])
                    totals += len(batch) * torch.stack([result.loss, result.accuracy])
            loss, accuracy = (distributed.all_reduce(totals) / len(episodes)).tolist()
            scores |= {f"{task}_loss": loss, f"{task}_accuracy": accuracy}
        return scores

    def task_loss(
        self, task: str, model: Model, env: BatchedEnv, episodes: Sequence[Episode], seed_B: Tensor
    ) -> TaskLoss:
        """Walks part of each episode's path, and poses the task where that ends."""
        graphs = env.graphs
        seeds = zip(episodes, seed_B.tolist(), strict=True)
        paths = [_partial_path(task, episode, env, np.random.default_rng(seed)) for episode, seed in seeds]
        with shapes_for(model, env):
            mapped = map_paths(model, cast(Pretraining, model.policy).duet, env, episodes, paths, seed_B)
        with shapes_for(model, env), stopwatch.section("policy"):
            tokens = Tokens(*model.tokenizer([episode.instruction for episode in episodes], graphs.device))
            ends = np.array([graphs.first_node[e.scan] + path[-1] for e, path in zip(episodes, paths, strict=True)])
            progress = np.array([len(path) - 1 for path in paths])
            env_state = env.start(episodes, seed_B)
            env_state = env_state._replace(
                node_B=upload(ends, graphs.device), progress_B=upload(progress, graphs.device)
            )
            predictions = self.predict(task, model, env, tokens, mapped, env_state)
            loss = distributed.mean(predictions.loss_N.where(predictions.counted_N, 0), predictions.counted_N.sum())
            right_N = predictions.answerable_N & (predictions.gap_N == 0)
            return TaskLoss(loss, right_N.sum() / predictions.answerable_N.sum().clamp_min(1), sum(map(len, paths)))

    def predict(
        self, task: str, model: Model, env: BatchedEnv, tokens: Tokens, mapped: MappedPaths, env_state: EnvState
    ) -> Predictions:
        """Runs the network on one proxy task, for agents that stand at the ends of the mapped paths."""
        network = model.policy
        if task == "mlm":
            tokenizer = model.tokenizer
            return model.compiler(
                masked_language_modelling,
                network,
                tokens,
                mapped,
                env_state.seed_B,
                tokenizer.vocabulary_size,
                tokenizer.mask_id,
            )
        if task == "mrc":
            objects = env.assets.objects
            views_BVC = env.assets.panoramas.class_logits(env_state.node_B, is_static() and not env.renders_every_step)
            objects_BOC = objects.class_logits(env_state.node_B, is_static()) if objects else None
            if views_BVC.size(2) != self.config.pretrain.view_classes:
                raise UserError(
                    "The training sets' features do not hold the same class logits. Leave mrc out of pretrain.tasks."
                )
            return model.compiler(
                masked_region_classification, network, tokens, mapped, env_state.seed_B, views_BVC, objects_BOC
            )
        if task == "sap":
            return model.compiler(single_action_prediction, network, tokens, mapped, env.graphs, env_state)
        return model.compiler(object_grounding, network, tokens, mapped, target_object(env_state))


def logit_gap(logits_NC: Tensor, target_N: Tensor) -> Tensor:
    """Returns how far each target's logit lies below the best one. It is 0 for a right prediction."""
    logits_NC = logits_NC.detach()
    return logits_NC.amax(1) - pick(logits_NC, target_N.clamp(0, logits_NC.size(1) - 1))


def object_grounding(network: Pretraining, tokens: Tokens, mapped: MappedPaths, object_B: Tensor) -> Predictions:
    """Returns the predictions of object grounding (og): which object at the path's end is the target."""
    evidence = final_evidence(network.duet, mapped)
    branches = network.duet.branches(network.encode_instruction(*tokens), evidence)
    logits_BO = network.duet.object_extras(branches.local_BNH, evidence)[OBJECT_LOGITS]
    gap_B = logit_gap(logits_BO, object_B).masked_fill(object_B >= logits_BO.size(1), torch.inf)
    return Predictions(object_loss(logits_BO, object_B), object_B >= 0, gap_B, object_B >= 0)


def _partial_path(task: str, episode: Episode, env: BatchedEnv, rng: np.random.Generator) -> Sequence[int]:
    """Returns the path to pose a task on: the whole, a first part, or with objects one that leads elsewhere."""
    draw = rng.random()
    path = episode.path
    if task in ("mlm", "cfp", "og") or (task == "mrc" and episode.target) or draw < _AT_GOAL_SHARE or len(path) == 1:
        return path
    if episode.target and draw > 1 - _OFF_PATH_SHARE:
        house = env.graphs.house_named[episode.scan]
        elsewhere = np.setdiff1d(
            np.flatnonzero(house.distance_NN[path[0]] < np.inf), [*path, *episode.target.viewpoints]
        )
        if len(elsewhere):
            return house.shortest_route(path[0], int(rng.choice(elsewhere)))[:_MAX_NODES]
    return path[: rng.integers(1, len(path))]


def _random_mask(allowed_BN: Tensor, seed_B: Tensor, draw: int = 0) -> Tensor:
    """Returns a random 15% of the allowed positions, and at least one in each row."""
    draw_BN = uniform(seed_B, draw, MASK_STREAM, allowed_BN.shape[1:]).masked_fill(~allowed_BN, 1)
    return ((draw_BN < _MASKED_SHARE) | (draw_BN == draw_BN.amin(1, keepdim=True))) & allowed_BN


def masked_language_modelling(
    network: Pretraining, tokens: Tokens, mapped: MappedPaths, seed_B: Tensor, vocabulary_size: int, mask_id: int
) -> Predictions:
    """Returns the predictions of masked language modelling (mlm), with BERT's way of hiding words."""
    ids_BL, mask_BL = tokens
    masked_BL = _random_mask(mask_BL, seed_B)
    draw_BL = uniform(seed_B, 1, MASK_STREAM, ids_BL.shape[1:])
    random_BL = (uniform(seed_B, 2, MASK_STREAM, ids_BL.shape[1:]).double() * vocabulary_size).long()
    replaced_BL = torch.where(draw_BL < 0.8, mask_id, torch.where(draw_BL < 0.9, random_BL, ids_BL))
    instruction = network.encode_instruction(torch.where(masked_BL, replaced_BL, ids_BL), mask_BL)
    logits_NV = network.word_logits(instruction, final_evidence(network.duet, mapped), masked_BL)
    target_N = where_true(masked_BL, ids_BL)
    counted_N = where_true(masked_BL, masked_BL)
    loss_N = F.cross_entropy(logits_NV, target_N, reduction="none")
    return Predictions(loss_N, counted_N, logit_gap(logits_NV, target_N), counted_N)


def masked_region_classification(
    network: Pretraining,
    tokens: Tokens,
    mapped: MappedPaths,
    seed_B: Tensor,
    view_classes_BVC: Tensor,
    object_classes_BOC: Tensor | None,
) -> Predictions:
    """Returns the predictions of masked region classification (mrc) at the path's end.

    A view is masked in every token that shows it, so that no other token gives it away.
    """
    seen = mapped.observation
    last = select_rows(seen, mapped.last_B)

    def without(features_DND: Tensor, masked_BN: Tensor) -> Tensor:
        return features_DND.index_copy(
            0, mapped.last_B, features_DND[mapped.last_B].masked_fill(masked_BN[..., None], 0)
        )

    masked_BV = _random_mask(torch.ones_like(last.features_BVD[..., 0], dtype=torch.bool), seed_B)
    seen = seen._replace(features_BVD=without(seen.features_BVD, masked_BV))
    if object_classes_BOC is not None:
        masked_BO = _random_mask(last.object_mask_BO, seed_B, 1)
        seen = seen._replace(
            sensors={**seen.sensors, OBJECT_FEATURES: without(seen.sensors[OBJECT_FEATURES], masked_BO)}
        )
    evidence = final_evidence(network.duet, mapped._replace(observation=seen))
    local_BNH = network.duet.branches(network.encode_instruction(*tokens), evidence, every_local_token=True).local_BNH

    _, view_BP, present_BP = view_order(last)
    masked_BP = masked_BV.gather(1, view_BP) & present_BP
    logits_NC = network.class_logits(where_true(masked_BP, local_BNH[:, 1 : 1 + view_BP.size(1)]), of_objects=False)
    truth_NC = where_true(masked_BP, gather_tokens(view_classes_BVC, view_BP))
    loss_N = _divergence(logits_NC, truth_NC)
    views_N = where_true(masked_BP, masked_BP)
    counted_N = views_N
    if object_classes_BOC is not None:
        count = evidence.detail.object_mask_BO.size(1)
        masked_BO = masked_BO[:, :count]
        object_logits_NC = network.class_logits(where_true(masked_BO, local_BNH[:, -count:]), of_objects=True)
        object_loss_N = _divergence(object_logits_NC, where_true(masked_BO, object_classes_BOC[:, :count]))
        loss_N = torch.cat([loss_N, object_loss_N])
        counted_N = torch.cat([views_N, where_true(masked_BO, masked_BO)])
    # Accuracy is that of the views alone.
    return Predictions(loss_N, counted_N, logit_gap(logits_NC, truth_NC.argmax(1)), views_N)


def _divergence(logits: Tensor, truth: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), truth.float().log_softmax(1), reduction="none", log_target=True).sum(1)


def single_action_prediction(
    network: Pretraining, tokens: Tokens, mapped: MappedPaths, graphs: NavGraphs, env_state: EnvState
) -> Predictions:
    """Returns the predictions of single action prediction (sap), whose loss sums three cross-entropies."""
    progress_B = env_state.progress_B.clamp_max(env_state.reference_BR.size(1) - 1)
    on_path_B = pick(env_state.reference_BR, progress_B) == env_state.node_B

    def target(action_viewpoint_BA: Tensor) -> Tensor:
        teacher_B, _ = teacher_action(graphs, env_state, action_viewpoint_BA)
        return torch.where(on_path_B, teacher_B, expert_action(graphs, env_state, action_viewpoint_BA, "spl"))

    evidence = final_evidence(network.duet, mapped)
    branches = network.duet.branches(network.encode_instruction(*tokens), evidence)
    target_B = target(evidence.action_viewpoint_BA)
    candidate_BC = mapped.observation.candidate_viewpoint_BC[mapped.last_B]
    local_target_B = target(F.pad(candidate_BC, (1, 0), value=NO_VIEWPOINT))
    pairs = (
        (branches.fused_logits_BM, target_B),
        (branches.global_logits_BM, target_B),
        (branches.local_logits_B1C, local_target_B),
    )
    losses = [F.cross_entropy(*pair, ignore_index=NO_TARGET, reduction="none") for pair in pairs]
    gap_B = logit_gap(branches.fused_logits_BM, target_B)
    return Predictions(torch.stack(losses).sum(0), torch.ones_like(on_path_B), gap_B, target_B >= 0)
