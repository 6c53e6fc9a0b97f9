"""SDB's own loss (Eqs. 17-20). Shapes: B episodes, K hypotheses, H width."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.configs.schema import SdbConfig

_INITIAL_FLOOR = 0.01
_INITIAL_OMEGA = 0.1


def terms(descriptor_BKH: Tensor, weight_BK: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 17: returns each episode's agreement, smoothness and shortfall in diversity."""
    blend_B1H = weight_BK[:, None] @ descriptor_BKH
    agreement_B = (weight_BK * (descriptor_BKH - blend_B1H).square().sum(2)).sum(1)
    smoothness_B = descriptor_BKH.diff(dim=1).square().sum((1, 2))
    variance_B = (descriptor_BKH - descriptor_BKH.mean(1, keepdim=True)).square().mean((1, 2))
    return agreement_B, smoothness_B, F.relu(floor - variance_B)


class Regulariser(nn.Module):
    """Keeps the hypotheses near each other, yet above a floor of diversity. It learns the floor m and omega."""

    def __init__(self, config: SdbConfig) -> None:
        super().__init__()
        self.config = config
        self.theta_floor = nn.Parameter(torch.tensor(math.log(math.expm1(_INITIAL_FLOOR))))
        self.theta_omega = nn.Parameter(torch.tensor(math.log(math.expm1(_INITIAL_OMEGA))))
        # K times the largest eigenvalue of a path's Laplacian bounds smoothness against the variance.
        steepest = config.hypotheses * (2 + 2 * math.cos(math.pi / config.hypotheses))
        pull = config.agreement_weight + steepest * config.smoothness_weight
        if config.diversity_weight <= pull:
            warnings.warn(
                f"SDB's hypotheses may collapse unless sdb.diversity_weight exceeds {pull:.3g}.", stacklevel=2
            )

    def forward(self, descriptor_BKH: Tensor, weight_BK: Tensor) -> Tensor:
        """Returns each episode's omega x L_sdb, which the objective adds to the backbone's loss."""
        config = self.config
        floor = F.softplus(self.theta_floor)  # Eq. 18
        agreement_B, smoothness_B, shortfall_B = terms(descriptor_BKH, weight_BK, floor)
        # Eq. 19. The first two terms sum over the width and the third averages, hence the division.
        pull_B = config.agreement_weight * agreement_B + config.smoothness_weight * smoothness_B
        loss_B = pull_B / descriptor_BKH.size(2) + config.diversity_weight * shortfall_B
        return F.softplus(self.theta_omega) * loss_B  # Eq. 20
