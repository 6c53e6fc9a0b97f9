"""Where a batch of episodes stands, and how a route changes that.

These are pure tensor functions, so that they can be compiled. Shapes: B episodes, R reference, W hops, G goals.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from habitat_sdb.common.tensors import first_true, pick
from habitat_sdb.envs.metrics import extend_alignment
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.observation import NO_VIEWPOINT
from habitat_sdb.vision.objects import NO_OBJECT


class EnvState(NamedTuple):
    """Where each episode of a batch stands, and what only the expert and the metrics may know of it."""

    episode_B: Tensor  # the index among the episodes that the environment was reset with
    seed_B: Tensor
    node_B: Tensor
    view_B: Tensor
    hops_B: Tensor  # the edges crossed so far
    strayed_B: Tensor  # whether the last route left the graph's edges, and so was not walked
    reference_BR: Tensor  # padded with the goal
    reference_length_B: Tensor
    progress_B: Tensor  # the place in the reference that the teacher last headed for
    goal_object_BG2: Tensor  # each goal's node, and which of the objects there is the target
    alignment_BR: Tensor | None = None  # the last row of dynamic time warping, kept only for the nDTW expert

    @property
    def goal_B(self) -> Tensor:
        return self.reference_BR[:, -1]


def distance_to_goal(graphs: NavGraphs, state: EnvState) -> Tensor:
    return graphs.distance(state.node_B, state.goal_B)


def target_object(state: EnvState) -> Tensor:
    """Returns which of the objects here is the target, or NO_OBJECT away from the goal viewpoints."""
    goal_BG, object_BG = state.goal_object_BG2.unbind(2)
    return torch.where(goal_BG == state.node_B[:, None], object_BG, NO_OBJECT).amax(1)


def with_alignment(graphs: NavGraphs, state: EnvState) -> EnvState:
    """Makes a fresh state keep its alignment with the reference from now on."""
    return state._replace(alignment_BR=graphs.distance(state.node_B[:, None], state.reference_BR).cumsum(1))


def walk(graphs: NavGraphs, state: EnvState, route_BW: Tensor) -> EnvState:
    """Follows each route, a list of viewpoints padded with NO_VIEWPOINT."""
    node_B1 = state.node_B[:, None]
    moves_BW = route_BW != NO_VIEWPOINT
    # A wrong viewpoint must not index past the tables before it is found to be wrong.
    reached_BW = graphs.node_in_house_of(node_B1, route_BW).clamp(0, len(graphs.viewpoint_N) - 1)
    nodes_BW = torch.cat([node_B1, reached_BW], 1)
    left_BW = nodes_BW[:, :-1]
    joined_BW, candidate_BW = first_true(graphs.candidates.viewpoint_NC[left_BW] == route_BW[..., None])
    strayed_B = (moves_BW & ~joined_BW).any(1) | (moves_BW[:, 1:] & ~moves_BW[:, :-1]).any(1)
    hops_B = moves_BW.sum(1).masked_fill(strayed_B, 0)
    views_BW = torch.cat([state.view_B[:, None], graphs.candidates.view_NC[left_BW, candidate_BW]], 1)

    alignment_BR = state.alignment_BR
    if alignment_BR is not None:
        for hop in range(route_BW.size(1)):
            walked_B1 = hop < hops_B[:, None]
            cost_BR = graphs.distance(torch.where(walked_B1, reached_BW[:, hop, None], node_B1), state.reference_BR)
            alignment_BR = torch.where(walked_B1, extend_alignment(alignment_BR, cost_BR), alignment_BR)
    return state._replace(
        node_B=pick(nodes_BW, hops_B),
        view_B=pick(views_BW, hops_B),
        hops_B=state.hops_B + hops_B,
        strayed_B=strayed_B,
        alignment_BR=alignment_BR,
    )
