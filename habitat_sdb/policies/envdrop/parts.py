"""What EnvDrop's follower and speaker share. Shapes: B episodes, N context, Q queries, D features."""

import torch
from torch import Tensor, nn

from habitat_sdb.data.angles import VIEWS
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.bearings import angle_features, view_direction


class DotAttention(nn.Module):
    """Unscaled, and without biases. Without `mixing` it has no output matrix, which would never be used."""

    def __init__(self, query_width: int, context_width: int, mixing: bool = True) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, context_width, bias=False)
        if mixing:
            self.output = nn.Linear(context_width + query_width, query_width, bias=False)

    def scores(self, query_BQH: Tensor, context_BNH: Tensor) -> Tensor:
        return self.query(query_BQH) @ context_BNH.mT

    def summary(self, query_BQH: Tensor, context_BNH: Tensor, mask_BN: Tensor | None = None) -> Tensor:
        scores_BQN = self.scores(query_BQH, context_BNH)
        if mask_BN is not None:
            scores_BQN = scores_BQN.masked_fill(~mask_BN[:, None], -torch.inf)
        return scores_BQN.softmax(-1) @ context_BNH

    def forward(self, query_BQH: Tensor, context_BNH: Tensor, mask_BN: Tensor | None = None) -> Tensor:
        return self.output(torch.cat([self.summary(query_BQH, context_BNH, mask_BN), query_BQH], -1)).tanh()


def run_packed(lstm: nn.Module, inputs_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs (zero in the padding) and final cells, with padding playing no part."""
    lengths = mask_BN.sum(1).cpu()
    packed = nn.utils.rnn.pack_padded_sequence(inputs_BNH, lengths, batch_first=True, enforce_sorted=False)
    outputs, (_, cells) = lstm(packed)
    return nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True, total_length=mask_BN.size(1))[0], cells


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
    features_BND = nn.functional.embedding(row_BN, features_BVD.flatten(0, 1))
    return torch.cat([dropout(features_BND), repeated_angles(direction_BN2, angle_width)], 2)
