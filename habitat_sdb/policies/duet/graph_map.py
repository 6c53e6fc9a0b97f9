"""DUET's graph map (gmap): the topological map of the viewpoints seen so far, for a whole batch.

Shapes: B episodes, D decisions, M nodes, C candidates, S the current viewpoint and its candidates, H width.
Node 0 stands for stop and is no viewpoint. The start is node 1, and the rest follow in order of first sight.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.shapes import largest, room_for
from habitat_sdb.common.tensors import first_true, full_precision, gather_tokens, pick
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.layers.angle_features import angle_features, view_direction
from habitat_sdb.policies.steps import Steps

START_NODE = 1
_DISTANCE_SCALE_M = 30
_HOP_SCALE = 10


class GraphMap(NamedTuple):
    """Each episode's nodes, with their embeddings and the shortest routes between them."""

    current_B: Tensor  # the node at which the agent stands
    viewpoint_BM: Tensor  # NO_VIEWPOINT for stop and in the padding
    position_BM3: Tensor
    step_BM: Tensor  # 1 + the step at which the agent last stood there; 0 while unvisited
    stop_score_BM: Tensor  # the probability that the agent gave to stopping there; -1 while unvisited
    embedding_sum_BMH: Tensor
    embedding_count_BM: Tensor
    # Over routes that use only edges seen so far:
    distance_BMM: Tensor
    hops_BMM: Tensor
    first_hop_BMM: Tensor

    @property
    def mask_BM(self) -> Tensor:
        """Which nodes are viewpoints, rather than stop or padding."""
        return self.viewpoint_BM != NO_VIEWPOINT

    @property
    def embedding_BMH(self) -> Tensor:
        """Each node's embedding, the mean of those that were added to it."""
        return self.embedding_sum_BMH / self.embedding_count_BM.clamp_min(1)[..., None]


class GraphMapLayout(NamedTuple):
    """What the network reads of the map at one step, beside the embeddings."""

    mask_BM: Tensor
    step_BM: Tensor
    position_BM7: Tensor
    distance_BMM: Tensor  # 0 where there is no route
    candidate_index_BC: Tensor  # 0 for padding


def empty_gmap(batch: int, width: int, max_steps: int, device: torch.device) -> GraphMap:
    """Returns a batch of graph maps with no nodes. With static shapes they have room for a whole episode."""
    # A step in Matterport3D finds about two new nodes, and seldom four on average.
    nodes = room_for(8 * (max_steps // 2 + 1))

    def full(value: float, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full((batch, *shape), value, dtype=dtype, device=device)

    return GraphMap(
        current_B=full(0, torch.long),
        viewpoint_BM=full(NO_VIEWPOINT, torch.long, nodes),
        position_BM3=full(0, torch.double, nodes, 3),
        step_BM=full(0, torch.long, nodes),
        stop_score_BM=full(-1, torch.float, nodes),
        embedding_sum_BMH=full(0, torch.float, nodes, width),
        embedding_count_BM=full(0, torch.long, nodes),
        distance_BMM=full(torch.inf, torch.double, nodes, nodes),
        hops_BMM=full(0, torch.long, nodes, nodes),
        first_hop_BMM=full(0, torch.long, nodes, nodes),
    )


def layout_of(gmap: GraphMap, index_BC: Tensor, view_B: Tensor) -> GraphMapLayout:
    """Returns the map's layout, for an agent that faces these views and has these nodes as its candidates."""
    distance_BMM = gmap.distance_BMM.nan_to_num(posinf=0).float()
    return GraphMapLayout(gmap.mask_BM, gmap.step_BM, position_features(gmap, view_B), distance_BMM, index_BC)


def update_graph(old: GraphMap, observation: Observation) -> tuple[GraphMap, Tensor]:
    """Returns the map with the current viewpoint and its neighbours added, and each candidate's node index."""
    seen_BS = torch.cat([observation.viewpoint_B[:, None], observation.candidate_viewpoint_BC], 1)
    seen_BS3 = torch.cat([observation.position_B3[:, None], observation.candidate_position_BC3], 1)
    index_BS, size = _node_indices(old, seen_BS)
    new = _resized(old, size)._replace(current_B=index_BS[:, 0].clone())
    index_BC = index_BS[:, 1:].contiguous()
    is_current_BM = _is_current(new)
    # Padding lands in node 0, where its viewpoint of -1 and position of 0 are what belongs there anyway.
    new = new._replace(
        viewpoint_BM=new.viewpoint_BM.scatter(1, index_BS, seen_BS),
        position_BM3=new.position_BM3.scatter(1, index_BS[..., None].expand(-1, -1, 3), seen_BS3),
        step_BM=torch.where(is_current_BM, new.step_BM.amax(1, keepdim=True) + 1, new.step_BM),
    )
    return _with_edges(new, is_current_BM, _is_candidate(size, index_BC).any(2)), index_BC


def update_node_embeddings(gmap: GraphMap, index_BC: Tensor, panorama_BH: Tensor, candidates_BCH: Tensor) -> GraphMap:
    """Embeds the current node as its panorama, and each unvisited node as the mean of its views so far."""
    is_current_BM = _is_current(gmap)
    seen_BMC = _is_candidate(gmap.step_BM.size(1), index_BC) & (gmap.step_BM == 0)[..., None]
    with full_precision(candidates_BCH):
        sums_BMH = torch.baddbmm(gmap.embedding_sum_BMH, seen_BMC.float(), candidates_BCH.float())
    return gmap._replace(
        embedding_sum_BMH=torch.where(is_current_BM[..., None], panorama_BH[:, None], sums_BMH),
        embedding_count_BM=torch.where(is_current_BM, 1, gmap.embedding_count_BM + seen_BMC.sum(2)),
    )


def node_embeddings_of_steps(
    layout: GraphMapLayout, panorama_DH: Tensor, candidates_DCH: Tensor, steps: Steps
) -> Tensor:
    """Returns the embeddings that `update_node_embeddings` would have left at each decision, (D, M, H)."""
    seen_DMC = _is_candidate(layout.step_BM.size(1), layout.candidate_index_BC).float()
    with full_precision(candidates_DCH):
        sums_DMH = steps.running_sum(seen_DMC @ candidates_DCH.float())
        count_DM = steps.running_sum(seen_DMC.sum(2))
    last_visit_DM = (layout.step_BM - 1).clamp_min(0) * steps.episodes + steps.episode_D[:, None]
    visited_DMH = F.embedding(last_visit_DM, steps.to_grid(panorama_DH).flatten(0, 1))
    return torch.where(layout.step_BM[..., None] > 0, visited_DMH, sums_DMH / count_DM.clamp_min(1)[..., None])


def _is_current(gmap: GraphMap) -> Tensor:
    return torch.arange(gmap.step_BM.size(1), device=gmap.current_B.device) == gmap.current_B[:, None]


def _is_candidate(size: int, index_BC: Tensor) -> Tensor:
    """Returns whether each node is each candidate, (B, M, C)."""
    return (torch.arange(size, device=index_BC.device)[:, None] == index_BC[:, None]) & (index_BC > 0)[:, None]


def _node_indices(old: GraphMap, seen_BS: Tensor) -> tuple[Tensor, int]:
    """Returns each viewpoint's node index, numbering the new ones, and the size that the map then needs."""
    known_B1M = F.pad(old.viewpoint_BM, (0, 1), value=NO_VIEWPOINT)[:, None]
    known_BS, index_BS = first_true(seen_BS[..., None] == known_B1M)
    count_BS = old.mask_BM.sum(1, keepdim=True) + (~known_BS).cumsum(1)
    last = largest(count_BS, old.viewpoint_BM.size(1) - 1)
    # A map that overflows is wrong from here on. The rollout sees that its last node is taken, and starts again.
    return torch.where(known_BS, index_BS, count_BS.clamp_max(last)), last + 1


def _resized(old: GraphMap, size: int) -> GraphMap:
    """Returns the map at this size. It shrinks once the episodes with the largest maps have left the batch."""
    extra = size - old.viewpoint_BM.size(1)
    if not extra:
        return old
    nodes = (0, extra)
    vectors = (0, 0, 0, extra)
    pairs = (0, extra, 0, extra)
    return GraphMap(
        old.current_B,
        F.pad(old.viewpoint_BM, nodes, value=NO_VIEWPOINT),
        F.pad(old.position_BM3, vectors),
        F.pad(old.step_BM, nodes),
        F.pad(old.stop_score_BM, nodes, value=-1),
        F.pad(old.embedding_sum_BMH, vectors),
        F.pad(old.embedding_count_BM, nodes),
        F.pad(old.distance_BMM, pairs, value=torch.inf),
        F.pad(old.hops_BMM, pairs),
        F.pad(old.first_hop_BMM, pairs),
    )


def _with_edges(gmap: GraphMap, is_current_BM: Tensor, adjacent_BM: Tensor) -> GraphMap:
    """Adds the current node's edges, and then makes one Floyd-Warshall pass through that node."""
    current_B = gmap.current_B
    index_M = torch.arange(is_current_BM.size(1), device=is_current_BM.device)
    distance_BMM = gmap.distance_BMM.masked_fill(index_M[:, None] == index_M, 0)
    edge_BM = (gmap.position_BM3 - pick(gmap.position_BM3, current_B)[:, None]).norm(dim=2)
    from_current_BM = pick(distance_BMM, current_B)
    direct_BM = adjacent_BM & (edge_BM < from_current_BM)
    from_current_BM = torch.where(direct_BM, edge_BM, from_current_BM)
    hops_BM = torch.where(direct_BM, 1, pick(gmap.hops_BMM, current_B))
    toward_current_BM = torch.where(direct_BM, current_B[:, None], pick(gmap.first_hop_BMM.mT, current_B))

    through_BMM = from_current_BM[:, :, None] + from_current_BM[:, None]
    shorter_BMM = through_BMM < distance_BMM
    first_hop_BMM = torch.where(is_current_BM[:, :, None], index_M, toward_current_BM[:, :, None])
    return gmap._replace(
        distance_BMM=torch.minimum(through_BMM, distance_BMM),
        hops_BMM=torch.where(shorter_BMM, hops_BM[:, :, None] + hops_BM[:, None], gmap.hops_BMM),
        first_hop_BMM=torch.where(shorter_BMM, first_hop_BMM, gmap.first_hop_BMM),
    )


def position_features(gmap: GraphMap, view_B: Tensor) -> Tensor:
    """Returns each node's direction from the agent, and its straight, map and hop distances, (B, M, 7)."""
    offset_BM3 = gmap.position_BM3 - gather_tokens(gmap.position_BM3, gmap.current_B[:, None])
    east, north, up = offset_BM3.unbind(2)
    direction_BM2 = torch.stack([torch.atan2(east, north), torch.atan2(up, torch.hypot(east, north))], 2)
    distances = [
        offset_BM3.norm(dim=2) / _DISTANCE_SCALE_M,
        pick(gmap.distance_BMM, gmap.current_B) / _DISTANCE_SCALE_M,
        pick(gmap.hops_BMM, gmap.current_B).double() / _HOP_SCALE,
    ]
    relative_BM5 = torch.cat([direction_BM2 - view_direction(view_B)[:, None], torch.stack(distances, 2)], 2)
    relative_BM5 = relative_BM5.masked_fill(~gmap.mask_BM[..., None], 0)
    return torch.cat([angle_features(relative_BM5[..., :2]), relative_BM5[..., 2:].float()], 2)


def shortest_route(gmap: GraphMap, index_B: Tensor, max_hops: int) -> Tensor:
    """Returns the viewpoints on the map's shortest route to a node, (B, hops) padded with NO_VIEWPOINT."""
    toward_BM = pick(gmap.first_hop_BMM.mT, index_B)
    hop_B = gmap.current_B
    nodes = [gmap.current_B]
    # A node's first hop to itself is node 0, whose viewpoint is the padding.
    for _ in range(largest(pick(pick(gmap.hops_BMM, gmap.current_B), index_B), max_hops)):
        hop_B = pick(toward_BM, hop_B)
        nodes.append(hop_B)
    return gmap.viewpoint_BM.gather(1, torch.stack(nodes, 1)[:, 1:])


def route_or_backtrack(
    gmap: GraphMap, index_B: Tensor, logits_BA: Tensor, ends_B: Tensor, max_hops: int
) -> tuple[Tensor, GraphMap]:
    """Returns the route to each chosen node, and the map with this step's stop score.

    An episode that ends walks back to the node with the highest stop score.
    """
    stop_score_BM = gmap.stop_score_BM.scatter(1, gmap.current_B[:, None], logits_BA.float().softmax(1)[:, :1])
    target_B = torch.where(ends_B, stop_score_BM.argmax(1), index_B)
    route_BW = shortest_route(gmap, target_B, max_hops)
    return route_BW, gmap._replace(stop_score_BM=stop_score_BM)
