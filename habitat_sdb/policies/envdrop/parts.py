"""What EnvDrop's follower and speaker share. Shapes: B episodes, N context, Q queries, D features."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.data.angles import VIEWS
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.bearings import angle_features, view_direction

Linear = Callable[[Tensor, Tensor], Tensor]


class DotAttention(nn.Module):
    """Unscaled, and without biases. Without `mixing` it has no output matrix, which would never be used."""

    def __init__(self, query_width: int, context_width: int, mixing: bool = True) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, context_width, bias=False)
        if mixing:
            self.output = nn.Linear(context_width + query_width, query_width, bias=False)

    def scores(self, query_BQH: Tensor, context_BNH: Tensor, linear: Linear = F.linear) -> Tensor:
        return linear(query_BQH, self.query.weight) @ context_BNH.mT

    def summary(self, query_BQH: Tensor, context_BNH: Tensor, mask_BN: Tensor | None, linear: Linear) -> Tensor:
        scores_BQN = self.scores(query_BQH, context_BNH, linear)
        if mask_BN is not None:
            scores_BQN = scores_BQN.masked_fill(~mask_BN[:, None], -torch.inf)
        return scores_BQN.softmax(-1) @ context_BNH

    def forward(
        self, query_BQH: Tensor, context_BNH: Tensor, mask_BN: Tensor | None = None, linear: Linear = F.linear
    ) -> Tensor:
        summary_BQH = self.summary(query_BQH, context_BNH, mask_BN, linear)
        return linear(torch.cat([summary_BQH, query_BQH], -1), self.output.weight).tanh()


def repeated_angles(direction: Tensor, width: int) -> Tensor:
    return angle_features(direction).tile(width // 4)


def view_tokens(observation: Observation, angle_width: int, dropout: nn.Module) -> Tensor:
    """The 36 views and then the candidates, each [feature ; angle]. Headings are relative, elevations are not."""
    features_BVD, view_B = observation.features_BVD, observation.view_B
    view_BV = torch.arange(VIEWS, device=view_B.device).expand(len(view_B), -1)
    direction_BN2 = torch.cat([view_direction(view_BV), observation.candidate_direction_BC2], 1)
    direction_BN2[..., 0] -= view_direction(view_B)[:, :1]
    # Whole rows of a flat table copy far faster than a gather, element by element.
    first_B1 = VIEWS * torch.arange(len(view_B), device=view_B.device)[:, None]
    row_BN = first_B1 + torch.cat([view_BV, observation.candidate_view_BC], 1)
    features_BND = F.embedding(row_BN, features_BVD.flatten(0, 1))
    return torch.cat([dropout(features_BND), repeated_angles(direction_BN2, angle_width)], 2)
