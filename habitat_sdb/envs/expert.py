"""Which of a policy's actions the teacher would take. Shapes: B episodes, A actions, R reference.

`action_viewpoint_BA` holds the viewpoint that each action leads to: NO_VIEWPOINT for stop (action 0) and where masked.
"""

import torch
from torch import Tensor

from habitat_sdb.common.shapes import is_static
from habitat_sdb.common.tensors import first_true, pick
from habitat_sdb.envs.metrics import extend_alignment
from habitat_sdb.envs.nav_graphs import NavGraphs
from habitat_sdb.envs.observation import NO_VIEWPOINT
from habitat_sdb.envs.state import EnvState

STOP = 0
NO_TARGET = -100


def teacher_action(graphs: NavGraphs, state: EnvState, action_viewpoint_BA: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the action toward the next selectable viewpoint of the ground-truth path, and its index there.

    That is the very next one, unless the path returns to a viewpoint that the policy cannot choose again. At the path's
    end the action is stop. DUET's `_teacher_action` covers both this and `expert_action`.
    """
    reference_BR = graphs.viewpoint_N[state.reference_BR]
    place_R = torch.arange(reference_BR.size(1), device=action_viewpoint_BA.device)
    offered_BR, action_BR = first_true(reference_BR[:, :, None] == action_viewpoint_BA[:, None])
    ahead_BR = (place_R > state.progress_B[:, None]) & (place_R < state.reference_length_B[:, None])
    found_B, place_B = first_true(offered_BR & ahead_BR)
    return torch.where(found_B, pick(action_BR, place_B), STOP), place_B


def expert_action(graphs: NavGraphs, state: EnvState, action_viewpoint_BA: Tensor, rule: str) -> Tensor:
    """Returns the DAgger expert's action: stop at the goal, or else the best by the `spl` or `ndtw` rule."""
    node_B1 = state.node_B[:, None]
    offered_BA = action_viewpoint_BA != NO_VIEWPOINT
    target_BA = torch.where(offered_BA, graphs.node_in_house_of(node_B1, action_viewpoint_BA), node_B1)
    if rule == "ndtw":
        cost_BA = _warping_cost(graphs, state, target_BA)
    else:
        cost_BA = graphs.distance(target_BA, state.goal_B[:, None]) + graphs.distance(node_B1, target_BA)
    # Every node on a shortest route costs the same; rounding lets the first win, not floating-point noise.
    best_B = (cost_BA * 1e9).round().masked_fill(~offered_BA, torch.inf).argmin(1)
    return torch.where(state.node_B == state.goal_B, STOP, torch.where(offered_BA.any(1), best_B, NO_TARGET))


def _warping_cost(graphs: NavGraphs, state: EnvState, target_BA: Tensor) -> Tensor:
    """Returns the DTW cost of the path so far followed by the shortest route to each target."""
    assert state.alignment_BR is not None
    row_BAR = state.alignment_BR[:, None].expand(-1, target_BA.size(1), -1)
    node_BA = state.node_B[:, None].expand_as(target_BA)
    for _ in range(graphs.most_hops):
        moving_BA = node_BA != target_BA
        if not is_static() and not moving_BA.any():
            break
        node_BA = graphs.first_hop(node_BA, target_BA)
        extended_BAR = extend_alignment(row_BAR, graphs.distance(node_BA[..., None], state.reference_BR[:, None]))
        row_BAR = torch.where(moving_BA[..., None], extended_BAR, row_BAR)
    return pick(row_BAR.mT, state.reference_length_B - 1)
