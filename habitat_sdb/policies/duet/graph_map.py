"""DUET's map of the places seen so far, for a whole batch. Shapes: B episodes, M slots, C candidates, H width.

Slot 0 stands for stop and holds no place. The start is in slot 1, and the rest follow in order of first sight.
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

START_SLOT = 1
_DISTANCE_SCALE_M = 30
_HOP_SCALE = 10


class GraphMap(NamedTuple):
    here_B: Tensor
    viewpoint_BM: Tensor
    position_BM3: Tensor
    step_BM: Tensor  # 1 + the step at which the agent last stood there; 0 while unvisited
    stop_BM: Tensor  # the probability that the agent gave to stopping there; -1 while unvisited
    embedding_sum_BMH: Tensor
    sightings_BM: Tensor
    # Over routes that use only edges seen so far:
    distance_BMM: Tensor
    hops_BMM: Tensor
    first_hop_BMM: Tensor

    @property
    def occupied_BM(self) -> Tensor:
        return self.viewpoint_BM != NO_VIEWPOINT

    @property
    def embedding_BMH(self) -> Tensor:
        return self.embedding_sum_BMH / self.sightings_BM.clamp_min(1)[..., None]


class GraphMapLayout(NamedTuple):
    """What the network reads of the map at one step, beside the embeddings."""

    occupied_BM: Tensor
    step_BM: Tensor
    position_BM7: Tensor
    distance_BMM: Tensor  # 0 where there is no route
    candidate_slot_BC: Tensor  # 0 for padding


def empty_map(batch: int, width: int, max_steps: int, device: torch.device) -> GraphMap:
    # A step in Matterport3D finds about two new places, and seldom four on average.
    slots = room_for(8 * (max_steps // 2 + 1))

    def full(value: float, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full((batch, *shape), value, dtype=dtype, device=device)

    return GraphMap(
        here_B=full(0, torch.long),
        viewpoint_BM=full(NO_VIEWPOINT, torch.long, slots),
        position_BM3=full(0, torch.double, slots, 3),
        step_BM=full(0, torch.long, slots),
        stop_BM=full(-1, torch.float, slots),
        embedding_sum_BMH=full(0, torch.float, slots, width),
        sightings_BM=full(0, torch.long, slots),
        distance_BMM=full(torch.inf, torch.double, slots, slots),
        hops_BMM=full(0, torch.long, slots, slots),
        first_hop_BMM=full(0, torch.long, slots, slots),
    )


def layout_of(map: GraphMap, slot_BC: Tensor, view_B: Tensor) -> GraphMapLayout:
    distance_BMM = map.distance_BMM.nan_to_num(posinf=0).float()
    return GraphMapLayout(map.occupied_BM, map.step_BM, position_features(map, view_B), distance_BMM, slot_BC)


def arrive(old: GraphMap, observation: Observation) -> tuple[GraphMap, Tensor]:
    """Adds the current viewpoint and its neighbours. Also returns each candidate's slot (0 for padding)."""
    seen_BS = torch.cat([observation.viewpoint_B[:, None], observation.candidate_viewpoint_BC], 1)
    seen_BS3 = torch.cat([observation.position_B3[:, None], observation.candidate_position_BC3], 1)
    slot_BS, size = _assign_slots(old, seen_BS)
    new = _resized(old, size)._replace(here_B=slot_BS[:, 0].clone())
    slot_BC = slot_BS[:, 1:].contiguous()
    is_here_BM = _is_here(new)
    # Padding lands in slot 0, where its viewpoint of -1 and position of 0 are what belongs there anyway.
    new = new._replace(
        viewpoint_BM=new.viewpoint_BM.scatter(1, slot_BS, seen_BS),
        position_BM3=new.position_BM3.scatter(1, slot_BS[..., None].expand(-1, -1, 3), seen_BS3),
        step_BM=torch.where(is_here_BM, new.step_BM.amax(1, keepdim=True) + 1, new.step_BM),
    )
    return _relaxed(new, is_here_BM, _points_at(size, slot_BC).any(2)), slot_BC


def embed(map: GraphMap, slot_BC: Tensor, panorama_BH: Tensor, candidates_BCH: Tensor) -> GraphMap:
    """This place is now known by its panorama, and an unvisited one by the mean of its sightings."""
    is_here_BM = _is_here(map)
    sighted_BMC = _points_at(map.step_BM.size(1), slot_BC) & (map.step_BM == 0)[..., None]
    with full_precision(candidates_BCH):
        sums_BMH = torch.baddbmm(map.embedding_sum_BMH, sighted_BMC.float(), candidates_BCH.float())
    return map._replace(
        embedding_sum_BMH=torch.where(is_here_BM[..., None], panorama_BH[:, None], sums_BMH),
        sightings_BM=torch.where(is_here_BM, 1, map.sightings_BM + sighted_BMC.sum(2)),
    )


def embed_steps(layout: GraphMapLayout, panorama_DH: Tensor, candidates_DCH: Tensor, steps: Steps) -> Tensor:
    """Returns the embeddings that `embed` would have left at each of D decisions, (D, M, H)."""
    sighted_DMC = _points_at(layout.step_BM.size(1), layout.candidate_slot_BC).float()
    with full_precision(candidates_DCH):
        sums_DMH = steps.running_sum(sighted_DMC @ candidates_DCH.float())
        sightings_DM = steps.running_sum(sighted_DMC.sum(2))
    last_visit_DM = (layout.step_BM - 1).clamp_min(0) * steps.episodes + steps.episode_D[:, None]
    visited_DMH = F.embedding(last_visit_DM, steps.to_grid(panorama_DH).flatten(0, 1))
    return torch.where(layout.step_BM[..., None] > 0, visited_DMH, sums_DMH / sightings_DM.clamp_min(1)[..., None])


def _is_here(map: GraphMap) -> Tensor:
    return torch.arange(map.step_BM.size(1), device=map.here_B.device) == map.here_B[:, None]


def _points_at(size: int, slot_BC: Tensor) -> Tensor:
    """(B, M, C): whether each candidate is the place in each slot."""
    return (torch.arange(size, device=slot_BC.device)[:, None] == slot_BC[:, None]) & (slot_BC > 0)[:, None]


def _assign_slots(old: GraphMap, seen_BS: Tensor) -> tuple[Tensor, int]:
    known_B1M = F.pad(old.viewpoint_BM, (0, 1), value=NO_VIEWPOINT)[:, None]
    known_BS, slot_BS = first_true(seen_BS[..., None] == known_B1M)
    count_BS = old.occupied_BM.sum(1, keepdim=True) + (~known_BS).cumsum(1)
    last = largest(count_BS, old.viewpoint_BM.size(1) - 1)
    # A map that overflows is wrong from here on. The rollout sees that its last slot is taken, and starts again.
    return torch.where(known_BS, slot_BS, count_BS.clamp_max(last)), last + 1


def _resized(old: GraphMap, size: int) -> GraphMap:
    """Grows, or shrinks once the episodes with the largest maps have left the batch."""
    extra = size - old.viewpoint_BM.size(1)
    if not extra:
        return old
    slots = (0, extra)
    vectors = (0, 0, 0, extra)
    pairs = (0, extra, 0, extra)
    return GraphMap(
        old.here_B,
        F.pad(old.viewpoint_BM, slots, value=NO_VIEWPOINT),
        F.pad(old.position_BM3, vectors),
        F.pad(old.step_BM, slots),
        F.pad(old.stop_BM, slots, value=-1),
        F.pad(old.embedding_sum_BMH, vectors),
        F.pad(old.sightings_BM, slots),
        F.pad(old.distance_BMM, pairs, value=torch.inf),
        F.pad(old.hops_BMM, pairs),
        F.pad(old.first_hop_BMM, pairs),
    )


def _relaxed(map: GraphMap, is_here_BM: Tensor, adjacent_BM: Tensor) -> GraphMap:
    """Adds the edges from here, then one Floyd-Warshall pass through here."""
    here_B = map.here_B
    slot_M = torch.arange(is_here_BM.size(1), device=is_here_BM.device)
    distance_BMM = map.distance_BMM.masked_fill(slot_M[:, None] == slot_M, 0)
    edge_BM = (map.position_BM3 - pick(map.position_BM3, here_B)[:, None]).norm(dim=2)
    from_here_BM = pick(distance_BMM, here_B)
    direct_BM = adjacent_BM & (edge_BM < from_here_BM)
    from_here_BM = torch.where(direct_BM, edge_BM, from_here_BM)
    hops_BM = torch.where(direct_BM, 1, pick(map.hops_BMM, here_B))
    toward_here_BM = torch.where(direct_BM, here_B[:, None], pick(map.first_hop_BMM.mT, here_B))

    through_BMM = from_here_BM[:, :, None] + from_here_BM[:, None]
    shorter_BMM = through_BMM < distance_BMM
    first_hop_BMM = torch.where(is_here_BM[:, :, None], slot_M, toward_here_BM[:, :, None])
    return map._replace(
        distance_BMM=torch.minimum(through_BMM, distance_BMM),
        hops_BMM=torch.where(shorter_BMM, hops_BM[:, :, None] + hops_BM[:, None], map.hops_BMM),
        first_hop_BMM=torch.where(shorter_BMM, first_hop_BMM, map.first_hop_BMM),
    )


def position_features(map: GraphMap, view_B: Tensor) -> Tensor:
    """(B, M, 7): each slot's direction from the agent, and its straight, map and hop distances."""
    offset_BM3 = map.position_BM3 - gather_tokens(map.position_BM3, map.here_B[:, None])
    east, north, up = offset_BM3.unbind(2)
    direction_BM2 = torch.stack([torch.atan2(east, north), torch.atan2(up, torch.hypot(east, north))], 2)
    distances = [
        offset_BM3.norm(dim=2) / _DISTANCE_SCALE_M,
        pick(map.distance_BMM, map.here_B) / _DISTANCE_SCALE_M,
        pick(map.hops_BMM, map.here_B).double() / _HOP_SCALE,
    ]
    relative_BM5 = torch.cat([direction_BM2 - view_direction(view_B)[:, None], torch.stack(distances, 2)], 2)
    relative_BM5 = relative_BM5.masked_fill(~map.occupied_BM[..., None], 0)
    return torch.cat([angle_features(relative_BM5[..., :2]), relative_BM5[..., 2:].float()], 2)


def route_to(map: GraphMap, slot_B: Tensor, most_hops: int) -> Tensor:
    """The viewpoints on the map's shortest route from here, (B, hops) padded with NO_VIEWPOINT."""
    toward_BM = pick(map.first_hop_BMM.mT, slot_B)
    place_B = map.here_B
    slots = [map.here_B]
    # A slot's first hop to itself is slot 0, whose viewpoint is the padding.
    for _ in range(largest(pick(pick(map.hops_BMM, map.here_B), slot_B), most_hops)):
        place_B = pick(toward_BM, place_B)
        slots.append(place_B)
    return map.viewpoint_BM.gather(1, torch.stack(slots, 1)[:, 1:])


def go(map: GraphMap, slot_B: Tensor, logits_BA: Tensor, ends_B: Tensor, most_hops: int) -> tuple[Tensor, GraphMap]:
    """The route to each slot. An episode that ends walks back to the place where stopping looked most likely."""
    stop_BM = map.stop_BM.scatter(1, map.here_B[:, None], logits_BA.float().softmax(1)[:, :1])
    return route_to(map, torch.where(ends_B, stop_BM.argmax(1), slot_B), most_hops), map._replace(stop_BM=stop_BM)
