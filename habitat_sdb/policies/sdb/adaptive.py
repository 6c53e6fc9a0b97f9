"""Adaptive K, which is not in the paper. Shapes: B episodes, K hypotheses, S shifted ones, L tokens, H width."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.tensors import select_rows, zip_tensors
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.policies.base import (
    DetailT,
    Evidence,
    HeadOutput,
    HistoryT,
    Instruction,
    Policy,
)
from habitat_sdb.policies.sdb.expansion import InstructionTerms
from habitat_sdb.policies.sdb.policy import Bank, Sdb, SdbDetail, SdbMemory, for_expansion


class AdaptiveSdb(Sdb[HistoryT, DetailT]):
    """In evaluation, lets the anchor decide alone where its likeliest action has a probability of `threshold`."""

    def __init__(self, backbone: Policy[HistoryT, DetailT, Any], config: SdbConfig, threshold: float) -> None:
        super().__init__(backbone, config)
        self.threshold = threshold

    def keeps_static_shapes(self) -> bool:
        """Returns False in evaluation, where the number of unsure episodes depends on the data."""
        return self.replayable and self.training

    def head(
        self, instruction: Instruction[SdbDetail], evidence: Evidence[DetailT], memory: SdbMemory
    ) -> HeadOutput[SdbMemory]:
        """Runs the backbone on the anchor, and the rest of SDB's step only for the episodes that are unsure."""
        if self.training:
            return super().head(instruction, evidence, memory)
        mask_BL = instruction.mask_BL
        sequence = self.as_one_sequence(evidence)
        anchor_B1LH = self.expansion.contexts(instruction.tokens_BLH[:, None], None, mask_BL, sequence).float()
        anchor = Instruction(anchor_B1LH[:, 0], mask_BL)
        anchor_output = self.backbone.head(anchor, evidence, memory.backbone)
        output = self.finish_step(anchor_output, self._anchor_extras(anchor_output, memory), anchor, memory)

        unsure = (anchor_output.logits_BA.softmax(1).amax(1) < self.threshold).nonzero()[:, 0]
        if not len(unsure):
            return output
        prepared, evidence, memory, anchor_B1LH, anchor_output = select_rows(
            (for_expansion(instruction), evidence, memory, anchor_B1LH, anchor_output), unsure
        )
        bank = self._complete_bank(prepared, evidence, memory, anchor_B1LH, anchor_output)
        selected = self.select(bank, evidence, memory)
        return zip_tensors(lambda every, some: every.index_copy(0, unsure, some), output, selected)

    def _anchor_extras(self, anchor_output: HeadOutput, memory: SdbMemory) -> dict[str, Tensor]:
        """Returns the extras of a step that the anchor decided: all weight on slot 0, no cues and no other trials."""
        slots = self.config.hypotheses
        weight_BK = F.one_hot(torch.zeros_like(memory.step_B), slots).float()
        cues_BKC = None
        logits_BKA = None
        if self.selector.cue_count:
            cues_BKC = weight_BK.new_zeros(*weight_BK.shape, self.selector.cue_count)
        if self.selector.needs_logits:
            logits_BKA = F.pad(anchor_output.logits_BA[:, None], (0, 0, 0, slots - 1), value=-torch.inf)
        return self.trace_extras(weight_BK, cues_BKC, logits_BKA)

    def _complete_bank(
        self,
        instruction: Instruction[InstructionTerms],
        evidence: Evidence[DetailT],
        memory: SdbMemory,
        anchor_B1LH: Tensor,
        anchor_output: HeadOutput,
    ) -> Bank:
        """Returns what `expand` would, without working out the anchor's context and trial again."""
        mask_BL = instruction.mask_BL
        sequence = self.as_one_sequence(evidence)
        hypothesis_BKLH, offset_BK1H = self.expansion.hypotheses(instruction, sequence, memory.step_B, memory.seed_B)
        offset_BS1H = None if offset_BK1H is None else offset_BK1H[:, 1:]
        shifted_BSLH = self.expansion.contexts(hypothesis_BKLH[:, 1:], offset_BS1H, mask_BL, sequence).float()
        trials = self.run_trials(shifted_BSLH, mask_BL, evidence, memory)
        if trials:
            trials = zip_tensors(_with_anchor_first, anchor_output, trials)
        return Bank(torch.cat([anchor_B1LH, shifted_BSLH], 1), mask_BL, trials)


def _with_anchor_first(anchor_B: Tensor, shifted: Tensor) -> Tensor:
    """Joins B rows of the anchor and B x S rows of the other slots into B x K rows."""
    return torch.cat([anchor_B[:, None], shifted.unflatten(0, (len(anchor_B), -1))], 1).flatten(0, 1)
