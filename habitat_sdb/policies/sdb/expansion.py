"""From one instruction to K hypotheses (Eqs. 1-9).

Shapes: B episodes, K hypotheses, S shifted ones (K - 1), L tokens, N evidence, H width, R rank.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.randomness import NOISE_STREAM, uniform
from habitat_sdb.common.tensors import masked_mean
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import Evidence, Instruction
from habitat_sdb.policies.layers.cpu_kernels import Linear, linear
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import Attention, FeedForward, initialise

_STEP_TABLE = 100
_HEAD_WIDTH = 64


class Prepared(NamedTuple):
    """The terms that depend on the instruction alone."""

    normed_BLH: Tensor
    reduced_BLR: Tensor | None
    query_BLH: Tensor | None


def _evidence_attention(config: SdbConfig, width: int, evidence_width: int) -> Attention:
    inner = min(width, evidence_width)
    heads = config.heads or math.gcd(inner, max(inner // _HEAD_WIDTH, 1))
    if inner % heads:
        raise UserError(f"sdb.heads must divide the policy's width ({inner}), not {heads}.")
    return Attention(width, heads, source_width=evidence_width, inner=inner)


def _read(attention: Attention, evidence: Evidence) -> tuple[Tensor, Tensor]:
    """The evidence's keys and values, and its padding's bias."""
    packing = Packing(evidence.mask_BN, attention.output.out_features)
    return attention.keys_and_values(packing.pack(evidence.tokens_BNH), packing), packing.bias


class ShiftGenerator(nn.Module):
    """The head-shifting generator, Eqs. 1-6."""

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

    def summarise(self, instruction: Instruction, evidence: Evidence, step_B: Tensor) -> Tensor:
        """Eq. 1."""
        pooled = [masked_mean(*instruction[:2]), masked_mean(*evidence[:2])]
        return self.summary(torch.cat([*pooled, self.steps(step_B.clamp_max(_STEP_TABLE - 1))], 1))

    def forward(self, instruction: Instruction, evidence: Evidence, summary_BH: Tensor) -> tuple[Tensor, Tensor]:
        """The shifts dT, (B, S, L, H), and the query offsets dq, (B, S, H)."""
        prepared = instruction.detail
        low_rank_BLH = self.restore(prepared.reduced_BLR * self.rank_gates(summary_BH).sigmoid()[:, None])
        offset_BSH = self.offsets(summary_BH).unflatten(1, (-1, summary_BH.size(1)))
        # The projection is linear, so text and offsets go through it apart rather than once a slot.
        query_BSLH = prepared.query_BLH[:, None] + linear(offset_BSH, self.alignment.query.weight)[:, :, None]
        packing = Packing(instruction.mask_BL.repeat(1, offset_BSH.size(1)), summary_BH.size(1))
        aligned = self.alignment.attend(query_BSLH.flatten(1, 2), packing, *_read(self.alignment, evidence))
        aligned_BSLH = packing.unpack(aligned).unflatten(1, query_BSLH.shape[1:3])
        gate_BS11 = self.slot_gates(summary_BH).softmax(1)[:, 1:, None, None]
        return gate_BS11 * (low_rank_BLH[:, None] + self.theta_gamma.sigmoid() * aligned_BSLH), offset_BSH


class Expansion(nn.Module):
    def __init__(self, config: SdbConfig, width: int, evidence_width: int) -> None:
        super().__init__()
        self.config = config
        shifted = config.hypotheses > 1
        self.text_norm = nn.LayerNorm(width) if shifted else nn.Identity()
        self.shifts = ShiftGenerator(config, width, evidence_width) if shifted and config.expansion == "shift" else None
        self.attention_norm = nn.LayerNorm(width)
        self.attention = _evidence_attention(config, width, evidence_width)
        self.feedforward_norm = nn.LayerNorm(width)
        self.feedforward = FeedForward(width, config.feedforward_ratio * min(width, evidence_width))
        # 0.02 at the paper's width. Unscaled, a narrow host's offsets are too faint ever to part the slots.
        initialise(self, 0.02 * math.sqrt(768 / width))
        # With the last matrix of each path at zero, a fresh module leaves a trained host's behaviour alone.
        last_layers = [self.attention.output, self.feedforward.output]
        for layer in last_layers + ([self.shifts.restore, self.shifts.alignment.output] if self.shifts else []):
            nn.init.zeros_(layer.weight)

    def prepare(self, tokens_BLH: Tensor) -> Prepared:
        normed_BLH = self.text_norm(tokens_BLH)
        if not self.shifts:
            return Prepared(normed_BLH, None, None)
        return Prepared(normed_BLH, self.shifts.reduce(normed_BLH), self.shifts.alignment.query(normed_BLH))

    def hypotheses(
        self, instruction: Instruction, evidence: Evidence, step_B: Tensor, seed_B: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Eq. 7: the K instructions, (B, K, L, H), and any query offsets, (B, K, 1, H)."""
        anchor_B1LH = instruction.tokens_BLH[:, None]
        prepared = instruction.detail
        offset_BK1H = None
        if self.config.hypotheses == 1:
            return anchor_B1LH, None
        if self.shifts:
            summary_BH = self.shifts.summarise(instruction, evidence, step_B)
            shift_BSLH, offset_BSH = self.shifts(instruction, evidence, summary_BH)
            offset_BK1H = F.pad(offset_BSH, (0, 0, 1, 0))[:, :, None]
        else:
            length, width = anchor_B1LH.shape[2:]
            draws = uniform(seed_B, step_B, NOISE_STREAM, (length, self.config.hypotheses - 1, width))
            shift_BSLH = self.config.noise_std * torch.special.ndtri(draws).transpose(1, 2)
        base_B1LH = anchor_B1LH if self.config.shift_base == "raw" else prepared.normed_BLH[:, None]
        return torch.cat([anchor_B1LH, base_B1LH + shift_BSLH], 1), offset_BK1H

    def forward(self, instruction: Instruction, evidence: Evidence, step_B: Tensor, seed_B: Tensor) -> Tensor:
        """Eqs. 8-9: the bank of contexts, (B, K, L, H)."""
        return self.contexts(*self.hypotheses(instruction, evidence, step_B, seed_B), instruction.mask_BL, evidence)

    def contexts(self, bank_BKLH: Tensor, offset_BK1H: Tensor | None, mask_BL: Tensor, evidence: Evidence) -> Tensor:
        """Each hypothesis reads the evidence on its own, so any of them may be left out."""
        query_BKLH = self.attention_norm(bank_BKLH)
        if offset_BK1H is not None:
            query_BKLH = query_BKLH + offset_BK1H
        # All slots share one row of queries, so the evidence is projected once.
        packing = Packing(mask_BL.repeat(1, bank_BKLH.size(1)), bank_BKLH.size(3))
        read_TH = self.attention(packing.pack(query_BKLH.flatten(1, 2)), packing, *_read(self.attention, evidence))
        bank_TH = packing.pack(bank_BKLH.flatten(1, 2)) + read_TH
        return packing.unpack(bank_TH + self.feedforward(self.feedforward_norm(bank_TH))).view_as(bank_BKLH)
