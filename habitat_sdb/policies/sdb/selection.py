"""The Stability Selection Module weighs K hypotheses (Eqs. 10-15), for `Sdb.select` to choose among.

Shapes: B episodes, A actions, H width, C cues.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common import plugins
from habitat_sdb.common.tensors import entropy, full_precision
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.layers.transformer import initialise

_HIDDEN = 32


class Hypotheses(NamedTuple):
    """What the cues are worked out from. A user's cue takes this and returns (B, K)."""

    descriptor_BKH: Tensor  # each context's mean token; slot 0 is the anchor
    previous_BH: Tensor  # the descriptor of the context last acted on
    logits_BKA: Tensor | None  # the backbone's on each context, if the confidence cue is on


def cues(hypotheses: Hypotheses, names: list[str]) -> Tensor:
    """Eq. 10: returns alignment, confidence and stability, each 0 if it is not named, and then any user's cues."""
    descriptor_BKH = hypotheses.descriptor_BKH
    absent_BK = torch.zeros_like(descriptor_BKH[..., 0])
    alignment_BK = F.cosine_similarity(descriptor_BKH, descriptor_BKH[:, :1], dim=2)
    stability_BK = F.cosine_similarity(descriptor_BKH, hypotheses.previous_BH[:, None], dim=2)
    columns = [
        alignment_BK if "alignment" in names else absent_BK,
        absent_BK if hypotheses.logits_BKA is None else -entropy(hypotheses.logits_BKA),
        stability_BK if "stability" in names else absent_BK,
        *(plugins.CUES.call(name, tuple(absent_BK.shape), hypotheses) for name in _users_cues(names)),
    ]
    return torch.stack(columns, 2)


def cue_count(names: list[str]) -> int:
    """Returns how many cues `cues` gives each hypothesis."""
    return 3 + len(_users_cues(names))


def _users_cues(names: list[str]) -> list[str]:
    return [name for name in names if name not in plugins.CUES.built_in]


class Controller(nn.Module):
    """The Balanced Controller, which weighs the hypotheses by their cues."""

    def __init__(self, config: SdbConfig) -> None:
        super().__init__()
        self.config = config
        self.needs_logits = "confidence" in config.cues
        self.cue_count = cue_count(config.cues)
        self.hidden = nn.Linear(self.cue_count, _HIDDEN)
        self.score = nn.Linear(_HIDDEN, 1)
        initialise(self)
        nn.init.zeros_(self.score.weight)

    def forward(self, cues_BKC: Tensor) -> Tensor:
        """Eqs. 11-12: scores each hypothesis, and returns the softmax of the scores."""
        return self.score(F.gelu(self.hidden(cues_BKC)))[..., 0].softmax(1)

    def weigh(self, hypotheses: Hypotheses, step_B: Tensor, seed_B: Tensor) -> tuple[Tensor, Tensor]:
        """Eqs. 10-12: returns the hypotheses' weights, (B, K), and the cues that they come from."""
        cues_BKC = cues(hypotheses, self.config.cues)
        with full_precision(cues_BKC):
            return self(cues_BKC), cues_BKC

    def smooth(self, average_BK: Tensor, weight_BK: Tensor) -> Tensor:
        """Eqs. 14-15: returns the weights' next moving average. An average of zeros has not begun.

        rho gets no gradient in the paper's scheme, so it is a setting rather than a parameter.
        """
        rho = self.config.rho
        return torch.where(average_BK.any(1, keepdim=True), (1 - rho) * average_BK + rho * weight_BK, weight_BK)
