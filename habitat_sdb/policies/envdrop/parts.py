"""What EnvDrop's follower and speaker share. Shapes: B episodes, N context, Q queries, D features, A angles."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from habitat_sdb.common.tensors import full_precision, gather_tokens
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.layers.angle_features import angle_features, view_direction
from habitat_sdb.policies.layers.cpu_kernels import Linear


class DotAttention(nn.Module):
    """EnvDrop's soft dot attention: unscaled, and without biases. One that only scores has no output matrix."""

    def __init__(self, query_width: int, context_width: int, has_output: bool = True) -> None:
        super().__init__()
        self.query = Linear(query_width, context_width, bias=False)
        if has_output:
            self.output = Linear(context_width + query_width, query_width, bias=False)

    def forward(self, query_BQH: Tensor, context_BNH: Tensor, mask_BN: Tensor | None = None) -> Tensor:
        scores_BQN = self.query(query_BQH) @ context_BNH.mT
        if mask_BN is not None:
            scores_BQN = scores_BQN.masked_fill(~mask_BN[:, None], -torch.inf)
        return self.output(torch.cat([scores_BQN.softmax(-1) @ context_BNH, query_BQH], -1)).tanh()


def repeated_angles(direction: Tensor, width: int) -> Tensor:
    """Returns the directions' angle features, repeated to fill this width."""
    return angle_features(direction).tile(width // 4)


class ViewTokens(NamedTuple):
    """Tokens of the form [feature ; angle]. The parts are held apart, since joining costs more than a step's sums."""

    features_BND: Tensor
    angles_BNA: Tensor

    def joined(self) -> Tensor:
        """Returns the tokens as one tensor."""
        return torch.cat(self, 2)

    def scores(self, query_BQF: Tensor) -> Tensor:
        """Returns each query's dot product with each token. They are unscaled, so they are worked out in float32."""
        by_feature, by_angle = query_BQF.float().tensor_split([self.features_BND.size(2)], -1)
        with full_precision(query_BQF):
            return (self.features_BND @ by_feature.mT + self.angles_BNA @ by_angle.mT).mT

    def attend(self, query_BQF: Tensor) -> Tensor:
        """Returns the tokens' mean under each query's attention."""
        weight_BQN = self.scores(query_BQF).softmax(-1)
        with full_precision(query_BQF):
            return torch.cat([weight_BQN @ part for part in self], 2)


def views_and_candidates(
    observation: Observation, angle_width: int, dropout: nn.Module
) -> tuple[ViewTokens, ViewTokens]:
    """Returns the tokens of the 36 views and of the candidates. Headings are relative, and elevations are not."""
    features_BVD = observation.features_BVD
    view_B = observation.view_B
    view_BV = torch.arange(VIEWS, device=view_B.device).expand(len(view_B), -1)
    direction_BN2 = torch.cat([view_direction(view_BV), observation.candidate_direction_BC2], 1)
    direction_BN2[..., 0] -= view_direction(view_B)[:, :1]
    views_BVA, candidates_BCA = repeated_angles(direction_BN2, angle_width).tensor_split([VIEWS], 1)
    candidates_BCD = gather_tokens(features_BVD, observation.candidate_view_BC)
    return ViewTokens(dropout(features_BVD), views_BVA), ViewTokens(dropout(candidates_BCD), candidates_BCA)
