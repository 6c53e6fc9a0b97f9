"""The late form of SDB, which is ours and not the paper's. The backbone's cross-modal layers run only once a step.

Each hypothesis shifts those layers' output, and the backbone's own heads score it. The agent acts on the mixture of
the K distributions, so the usual cross-entropy is the mixture loss, -log sum_k w_k p_k(a*).
Shapes: B episodes, D decisions, K hypotheses, S shifted ones (K - 1), N tokens, H width, R rank, A actions, C cues.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import full_precision, select_rows
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import (
    HYPOTHESIS_CUES,
    HYPOTHESIS_LOGITS,
    HYPOTHESIS_WEIGHTS,
    OBJECT_LOGITS,
    CrossModal,
    DetailT,
    Evidence,
    HeadOutput,
    HistoryT,
    Instruction,
    Policy,
)
from habitat_sdb.policies.sdb.policy import own_rates
from habitat_sdb.policies.sdb.selection import Hypotheses, cue_count, cues
from habitat_sdb.policies.steps import Steps
from habitat_sdb.policies.wrapper import Wrapper

_CONTROLLER_WIDTH = 32
# A fresh shift is about a fifth of its token. Slots that start alike get the same gradient, and never part.
_INITIAL_GAIN = 0.4
_CUE_EPS = 1e-6
# It stands in for -inf, whose gradient through a sum of probabilities is not a number.
_MASKED_LOGIT = -1e4


class LateMemory(NamedTuple):
    """What the late form carries from one step to the next, beside the backbone's own memory."""

    backbone: Any
    previous_BH: Tensor  # the anchor's descriptor at the last step; zeros before the first


class LateShifts(nn.Module):
    """A gated, low-rank shift of the tokens for each slot but the anchor."""

    def __init__(self, config: SdbConfig, width: int) -> None:
        super().__init__()
        shifted = config.hypotheses - 1
        self.reduce = nn.Parameter(torch.randn(shifted, width, config.rank) * width**-0.5)
        self.restore = nn.Parameter(torch.randn(shifted, config.rank, width) * _INITIAL_GAIN * config.rank**-0.5)
        self.gates = nn.Linear(width, shifted * config.rank)

    def forward(self, tokens_BNH: Tensor) -> Tensor:
        """Returns the tokens as each hypothesis has them, (K, B, N, H). The first token sets the gates."""
        gate_BSR = self.gates(tokens_BNH[:, 0]).sigmoid().unflatten(1, (len(self.reduce), -1))
        reduced_BNSR = torch.einsum("bnh,shr->bnsr", tokens_BNH, self.reduce) * gate_BSR[:, None]
        shift_SBNH = torch.einsum("bnsr,srh->sbnh", reduced_BNSR, self.restore)
        return torch.cat([tokens_BNH[None], tokens_BNH + shift_SBNH])


class LateSdb(Wrapper[HistoryT, DetailT, LateMemory]):
    """Scores K shifts of the backbone's cross-modal output, and mixes their distributions by their cues."""

    def __init__(self, backbone: Policy[HistoryT, DetailT, Any], config: SdbConfig) -> None:
        super().__init__(backbone)
        if not backbone.cross_modal_width:
            raise UserError(
                "sdb.form=late needs a policy with `run_cross_modal` and `score_cross_modal`, "
                "and for DUET both branches. Use sdb.form=paper."
            )
        self.config = config
        self.shifts = LateShifts(config, backbone.cross_modal_width)
        self.controller = nn.Sequential(
            nn.Linear(cue_count(config.cues), _CONTROLLER_WIDTH), nn.GELU(), nn.Linear(_CONTROLLER_WIDTH, 1, bias=False)
        )

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[HistoryT, LateMemory]:
        history, backbone_memory = self.backbone.begin(instruction, seed_B)
        return history, LateMemory(
            backbone_memory, self.shifts.reduce.new_zeros(len(seed_B), self.shifts.reduce.size(1))
        )

    def head(self, instruction: Instruction, evidence: Evidence[DetailT], memory: LateMemory) -> HeadOutput[LateMemory]:
        return self._mix(self.backbone.run_cross_modal(instruction, evidence, memory.backbone), memory.previous_BH)

    def head_steps(
        self, instruction: Instruction, evidence: Evidence[DetailT], memory: LateMemory, steps: Steps
    ) -> HeadOutput[LateMemory]:
        """Runs `head` on every decision. If the backbone has no memory, no step waits for the one before it."""
        if self.recurrent:
            return super().head_steps(instruction, evidence, memory, steps)
        instruction, backbone_memory = select_rows((instruction, memory.backbone), steps.episode_D)
        cross_modal = self.backbone.run_cross_modal(instruction, evidence, backbone_memory)
        anchor_TBH = steps.to_grid(_descriptor(cross_modal.streams))
        return self._mix(cross_modal, steps.from_grid(torch.cat([memory.previous_BH[None], anchor_TBH[:-1]])))

    def _mix(self, cross_modal: CrossModal, previous_BH: Tensor) -> HeadOutput[LateMemory]:
        streams = tuple(map(self.shifts, cross_modal.streams))
        output = self.backbone.score_cross_modal(cross_modal._replace(streams=streams))
        logits_BKA = output.logits_BA.detach().transpose(0, 1)
        descriptor_BKH = _descriptor(streams).transpose(0, 1)
        confidence_logits = logits_BKA if "confidence" in self.config.cues else None
        with full_precision(previous_BH):
            cues_BKC = cues(Hypotheses(descriptor_BKH, previous_BH, confidence_logits), self.config.cues)
            # Raw cues differ too little among slots for the controller to tell them apart.
            standardised_BKC = F.layer_norm(cues_BKC.mT, (self.config.hypotheses,), eps=_CUE_EPS).mT
            log_weight_BK = self.controller(standardised_BKC)[..., 0].log_softmax(1)

        extras = output.extras | {
            HYPOTHESIS_WEIGHTS: log_weight_BK.exp(),
            HYPOTHESIS_CUES: cues_BKC,
            HYPOTHESIS_LOGITS: logits_BKA,
        }
        if OBJECT_LOGITS in extras:
            extras[OBJECT_LOGITS] = mixture(extras[OBJECT_LOGITS], log_weight_BK)
        memory = LateMemory(output.memory, descriptor_BKH[:, 0])
        return HeadOutput(mixture(output.logits_BA, log_weight_BK), extras, memory)

    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"sdb_expansion": list(self.shifts.parameters()), "sdb_selection": list(self.controller.parameters())}

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        return self.backbone.optimiser_overrides() | own_rates(self.config, self.own_groups())


def mixture(logits_KBA: Tensor, log_weight_BK: Tensor) -> Tensor:
    """Returns the logarithm of the weighted mean of the K distributions, with -inf where they are masked."""
    masked_BA = logits_KBA[0] == -torch.inf
    log_probability_KBA = logits_KBA.float().masked_fill(masked_BA, _MASKED_LOGIT).log_softmax(2)
    return (log_weight_BK.T[..., None] + log_probability_KBA).logsumexp(0).masked_fill(masked_BA, -torch.inf)


def _descriptor(streams: tuple[Tensor, ...]) -> Tensor:
    """Returns the mean of the streams' first tokens. It has no gradient, so slots cannot learn to game the cues."""
    return torch.stack([stream[..., 0, :].detach().float() for stream in streams]).mean(0)
