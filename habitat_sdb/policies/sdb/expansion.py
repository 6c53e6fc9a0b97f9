"""The Diversity Expansion Module makes K hypotheses of one instruction (Eqs. 1-9).

Shapes: B episodes, K hypotheses, S shifted ones (K - 1), L tokens, N evidence, H width, R rank.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import masked_mean
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import Evidence, Instruction
from habitat_sdb.policies.layers.cpu_kernels import Linear, linear
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import Attention, FeedForward, initialise
from habitat_sdb.policies.sdb.ablations import NoiseShifts

_STEP_TABLE = 100
_HEAD_WIDTH = 64


class InstructionTerms(NamedTuple):
    """The terms that depend on the instruction alone, and so are worked out once an episode."""

    normed_BLH: Tensor  # LN(T)
    projections: tuple[Tensor, ...]  # what the shift generator's `prepare` made of it


def _evidence_attention(config: SdbConfig, width: int, evidence_width: int) -> Attention:
    inner = min(width, evidence_width)
    heads = config.heads or math.gcd(inner, max(inner // _HEAD_WIDTH, 1))
    if inner % heads:
        raise UserError(f"sdb.heads must divide the policy's width ({inner}), not {heads}.")
    return Attention(width, heads, source_width=evidence_width, inner=inner)


def _keys_values_and_bias(attention: Attention, evidence: Evidence) -> tuple[Tensor, Tensor]:
    packing = Packing(evidence.mask_BN, attention.output.out_features)
    return attention.keys_and_values(packing.pack(evidence.tokens_BNH), packing), packing.bias


class ShiftGenerator(nn.Module):
    """The head-shifting generator, which works out how to shift the instruction for each slot (Eqs. 1-6)."""

    def __init__(self, config: SdbConfig, width: int, evidence_width: int) -> None:
        super().__init__()
        self.steps = nn.Embedding(_STEP_TABLE, width)
        self.summary = nn.Sequential(Linear(2 * width + evidence_width, width), nn.GELU(), Linear(width, width))
        self.reduce = Linear(width, config.rank, bias=False)  # W_u
        self.rank_gates = Linear(width, config.rank)  # W_b
        self.restore = Linear(config.rank, width, bias=False)  # W_d
        self.slot_gates = Linear(width, config.hypotheses)  # W_pi
        self.offsets = Linear(width, (config.hypotheses - 1) * width)  # dq
        self.alignment = _evidence_attention(config, width, evidence_width)  # its output layer is W_align
        self.theta_gamma = nn.Parameter(torch.zeros(()))

    def zero_output_layers(self) -> None:
        """Zeroes W_d and W_align, so that the shifts start at zero."""
        nn.init.zeros_(self.restore.weight)
        nn.init.zeros_(self.alignment.output.weight)

    def prepare(self, normed_BLH: Tensor) -> tuple[Tensor, ...]:
        """Returns LN(T) W_u and the alignment's queries, which are the same at every step."""
        return self.reduce(normed_BLH), self.alignment.query(normed_BLH)

    def forward(
        self, instruction: Instruction[InstructionTerms], evidence: Evidence, step_B: Tensor, seed_B: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the shifts dT, (B, S, L, H), and the query offsets dq, (B, S, H)."""
        reduced_BLR, query_BLH = instruction.detail.projections

        # Eq. 1: the step's summary.
        instruction_BH = masked_mean(instruction.tokens_BLH, instruction.mask_BL)
        evidence_BH = masked_mean(evidence.tokens_BNH, evidence.mask_BN)
        step_BH = self.steps(step_B.clamp_max(_STEP_TABLE - 1))
        summary_BH = self.summary(torch.cat([instruction_BH, evidence_BH, step_BH], 1))

        # Eq. 2: the low-rank basis, applied to LN(T) without ever being built.
        low_rank_BLH = self.restore(reduced_BLR * self.rank_gates(summary_BH).sigmoid()[:, None])

        # Eq. 3: the slot gate, normalised over all K slots.
        gate_BS11 = self.slot_gates(summary_BH).softmax(1)[:, 1:, None, None]

        # Eqs. 4-6: each slot's shift is its gate times the low-rank term plus gamma times its alignment residual.
        offset_BSH = self.offsets(summary_BH).unflatten(1, (-1, summary_BH.size(1)))
        residual_BSLH = self._alignment_residual(query_BLH, offset_BSH, instruction.mask_BL, evidence)
        return gate_BS11 * (low_rank_BLH[:, None] + self.theta_gamma.sigmoid() * residual_BSLH), offset_BSH

    def _alignment_residual(self, query_BLH: Tensor, offset_BSH: Tensor, mask_BL: Tensor, evidence: Evidence) -> Tensor:
        """Eq. 6: returns the cross-attention from each slot's offset queries to the evidence."""
        _, slots, width = offset_BSH.shape
        # The projection is linear, so text and offsets go through it apart rather than once a slot.
        query_BSLH = query_BLH[:, None] + linear(offset_BSH, self.alignment.query.weight)[:, :, None]
        packing = Packing(mask_BL.repeat(1, slots), width)
        key_value_BNH, bias = _keys_values_and_bias(self.alignment, evidence)
        attended_TH = self.alignment.attend(query_BSLH.flatten(1, 2), packing, key_value_BNH, bias)
        return packing.unpack(attended_TH).unflatten(1, (slots, -1))


class Expansion(nn.Module):
    """Makes K shifted instructions, and lets each attend to the evidence (Eqs. 7-9)."""

    def __init__(self, config: SdbConfig, width: int, evidence_width: int) -> None:
        super().__init__()
        self.config = config
        self.text_norm = nn.LayerNorm(width) if config.hypotheses > 1 else nn.Identity()
        self.shifts = _shifts(config, width, evidence_width)
        self.attention_norm = nn.LayerNorm(width)
        self.attention = _evidence_attention(config, width, evidence_width)
        self.feedforward_norm = nn.LayerNorm(width)
        self.feedforward = FeedForward(width, config.feedforward_ratio * min(width, evidence_width))
        # 0.02 at the paper's width. Unscaled, a narrow backbone's offsets are too faint ever to part the slots.
        initialise(self, 0.02 * math.sqrt(768 / width))
        # With the last matrix of each path at zero, a fresh module leaves a trained backbone's behaviour alone.
        nn.init.zeros_(self.attention.output.weight)
        nn.init.zeros_(self.feedforward.output.weight)
        if self.shifts:
            self.shifts.zero_output_layers()

    def prepare(self, tokens_BLH: Tensor) -> InstructionTerms:
        """Returns the terms that `forward` expects as the instruction's detail."""
        normed_BLH = self.text_norm(tokens_BLH)
        return InstructionTerms(normed_BLH, self.shifts.prepare(normed_BLH) if self.shifts else ())

    def forward(
        self, instruction: Instruction[InstructionTerms], evidence: Evidence, step_B: Tensor, seed_B: Tensor
    ) -> Tensor:
        """Eq. 9: returns the bank of contexts, (B, K, L, H)."""
        hypothesis_BKLH, offset_BK1H = self.hypotheses(instruction, evidence, step_B, seed_B)
        return self.contexts(hypothesis_BKLH, offset_BK1H, instruction.mask_BL, evidence)

    def hypotheses(
        self, instruction: Instruction[InstructionTerms], evidence: Evidence, step_B: Tensor, seed_B: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Eq. 7: returns the anchor and the shifted instructions, (B, K, L, H), and any query offsets."""
        anchor_B1LH = instruction.tokens_BLH[:, None]
        if not self.shifts:
            return anchor_B1LH, None
        shift_BSLH, offset_BSH = self.shifts(instruction, evidence, step_B, seed_B)
        offset_BK1H = None if offset_BSH is None else F.pad(offset_BSH, (0, 0, 1, 0))[:, :, None]
        base_B1LH = anchor_B1LH if self.config.shift_base == "raw" else instruction.detail.normed_BLH[:, None]
        return torch.cat([anchor_B1LH, base_B1LH + shift_BSLH], 1), offset_BK1H

    def contexts(
        self, hypothesis_BKLH: Tensor, offset_BK1H: Tensor | None, mask_BL: Tensor, evidence: Evidence
    ) -> Tensor:
        """Eq. 8: returns each hypothesis's context. Each attends to the evidence alone, so any may be left out."""
        _, slots, _, width = hypothesis_BKLH.shape
        query_BKLH = self.attention_norm(hypothesis_BKLH)
        if offset_BK1H is not None:
            query_BKLH = query_BKLH + offset_BK1H
        # All slots share one row of queries, so the evidence is projected once.
        packing = Packing(mask_BL.repeat(1, slots), width)
        key_value_BNH, bias = _keys_values_and_bias(self.attention, evidence)
        attended_TH = self.attention(packing.pack(query_BKLH.flatten(1, 2)), packing, key_value_BNH, bias)
        context_TH = packing.pack(hypothesis_BKLH.flatten(1, 2)) + attended_TH
        context_TH = context_TH + self.feedforward(self.feedforward_norm(context_TH))
        return packing.unpack(context_TH).view_as(hypothesis_BKLH)


def _shifts(config: SdbConfig, width: int, evidence_width: int) -> ShiftGenerator | NoiseShifts | None:
    if config.hypotheses == 1:
        return None
    return NoiseShifts(config) if config.expansion == "noise" else ShiftGenerator(config, width, evidence_width)
