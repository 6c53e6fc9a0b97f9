"""From K hypotheses to one (Eqs. 10-15). Shapes: B episodes, K hypotheses, A actions, H width."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common import plugins
from habitat_sdb.common.tensors import entropy
from habitat_sdb.policies.layers.transformer import initialise

_HIDDEN = 32


class Hypotheses(NamedTuple):
    """What a user's cue is given. It returns (B, K)."""

    descriptor_BKH: Tensor  # each context's mean token; slot 0 is the anchor
    previous_BH: Tensor  # that of the context last acted on
    logits_BKA: Tensor | None  # the host's, if the confidence cue is on


def own_cues(wanted: list[str]) -> list[str]:
    return [name for name in wanted if name not in plugins.CUES.built_in]


def cues(descriptor_BKH: Tensor, previous_BH: Tensor, logits_BKA: Tensor | None, wanted: list[str]) -> Tensor:
    """Eq. 10, (B, K, 3): alignment, confidence and stability, each 0 if not wanted. A user's own cues follow."""
    absent_BK = torch.zeros_like(descriptor_BKH[..., 0])
    alignment = F.cosine_similarity(descriptor_BKH, descriptor_BKH[:, :1], dim=2)
    stability = F.cosine_similarity(descriptor_BKH, previous_BH[:, None], dim=2)
    hypotheses = Hypotheses(descriptor_BKH, previous_BH, logits_BKA)
    columns = [
        alignment if "alignment" in wanted else absent_BK,
        absent_BK if logits_BKA is None else -entropy(logits_BKA),
        stability if "stability" in wanted else absent_BK,
        *(plugins.CUES.call(name, tuple(absent_BK.shape), hypotheses) for name in own_cues(wanted)),
    ]
    return torch.stack(columns, 2)


class Controller(nn.Module):
    """Eqs. 11-12."""

    def __init__(self, cue_count: int = 3) -> None:
        super().__init__()
        self.hidden = nn.Linear(cue_count, _HIDDEN)
        self.score = nn.Linear(_HIDDEN, 1)
        initialise(self)
        nn.init.zeros_(self.score.weight)

    def forward(self, cues_BK3: Tensor) -> Tensor:
        return self.score(F.gelu(self.hidden(cues_BK3)))[..., 0].softmax(1)


def moving_average(average_BK: Tensor, weight_BK: Tensor, first_B: Tensor, rho: float) -> Tensor:
    """Eq. 14. rho gets no gradient in the paper's scheme, so it is a setting rather than a parameter."""
    return torch.where(first_B[:, None], weight_BK, (1 - rho) * average_BK + rho * weight_BK)
