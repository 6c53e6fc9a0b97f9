"""SDB around any policy. `Sdb.head` is the paper's step.

The bank has K slots. Each holds one hypothesis's context: the instruction's tokens as that hypothesis reads them.
A trial is the backbone's output on one context. Shapes: B episodes, D decisions, K hypotheses, L tokens, C cues.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import full_precision, masked_mean, pick, select_rows
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import (
    AUXILIARY_LOSS,
    CONTEXT,
    HYPOTHESIS_CHOICE,
    HYPOTHESIS_CUES,
    HYPOTHESIS_LOGITS,
    HYPOTHESIS_WEIGHTS,
    DetailT,
    Evidence,
    HeadOutput,
    HistoryT,
    Instruction,
    Policy,
    Role,
)
from habitat_sdb.policies.layers.dropout import dropout_suspended
from habitat_sdb.policies.layers.stored_names import stored_as
from habitat_sdb.policies.sdb.ablations import RandomSelector
from habitat_sdb.policies.sdb.expansion import Expansion, InstructionTerms, ShiftGenerator
from habitat_sdb.policies.sdb.regulariser import Regulariser
from habitat_sdb.policies.sdb.selection import Controller, Hypotheses
from habitat_sdb.policies.steps import Steps
from habitat_sdb.policies.wrapper import Wrapper

_LOSS_SCALES = "sdb_loss_scales"


class SdbDetail(NamedTuple):
    """An instruction's detail under SDB."""

    backbone: Any
    expansion: InstructionTerms


class SdbMemory(NamedTuple):
    """What SDB carries from one step to the next, beside the backbone's own memory."""

    backbone: Any
    seed_B: Tensor
    step_B: Tensor
    previous_BH: Tensor  # h_prev, the descriptor of the context last acted on
    average_BK: Tensor  # the last weights that decided: w_ema in hard execution; zeros before the first step


class Bank(NamedTuple):
    """The K contexts of a step."""

    context_BKLH: Tensor
    mask_BL: Tensor
    trials: HeadOutput | None  # the backbone's output on each, in B x K rows, if the confidence cue needs it

    @property
    def logits_BKA(self) -> Tensor | None:
        """The trials' logits by episode and slot."""
        return self.trials.logits_BA.unflatten(0, self.context_BKLH.shape[:2]) if self.trials else None


@stored_as(selector="controller")
class Sdb(Wrapper[HistoryT, DetailT, SdbMemory]):
    """Stability-Diversity Balance: expands the instruction into K hypotheses, and selects one context of them."""

    def __init__(self, backbone: Policy[HistoryT, DetailT, Any], config: SdbConfig) -> None:
        super().__init__(backbone)
        self.config = config
        several = config.hypotheses > 1
        self.expansion = Expansion(config, backbone.instruction_width, backbone.evidence_width)
        self.selector = Controller(config) if several and config.selection == "stable" else RandomSelector()
        self.regulariser = Regulariser(config) if several and config.regularise else None

    def head(
        self, instruction: Instruction[SdbDetail], evidence: Evidence[DetailT], memory: SdbMemory
    ) -> HeadOutput[SdbMemory]:
        """Runs one step: the expansion from 1 to K, and then the selection from K to 1."""
        bank = self.expand(for_expansion(instruction), evidence, memory)
        return self.select(bank, evidence, memory)

    def expand(
        self, instruction: Instruction[InstructionTerms], evidence: Evidence[DetailT], memory: SdbMemory
    ) -> Bank:
        """Eqs. 1-9: returns the bank of contexts."""
        context_BKLH = self.expansion(instruction, self.as_one_sequence(evidence), memory.step_B, memory.seed_B).float()
        trials = self.run_trials(context_BKLH, instruction.mask_BL, evidence, memory)
        return Bank(context_BKLH, instruction.mask_BL, trials)

    def select(self, bank: Bank, evidence: Evidence[DetailT], memory: SdbMemory) -> HeadOutput[SdbMemory]:
        """Eqs. 10-20: weighs the contexts, and returns the backbone's output on their blend or on the best one."""
        # Eqs. 10-12: the cues and the weights. At the first step the anchor stands in for the previous context.
        descriptor_BKH = masked_mean(bank.context_BKLH, bank.mask_BL[:, None])
        previous_BH = torch.where(memory.step_B[:, None] == 0, descriptor_BKH[:, 0].detach(), memory.previous_BH)
        hypotheses = Hypotheses(descriptor_BKH, previous_BH, bank.logits_BKA)
        weight_BK, cues_BKC = self.selector.weigh(hypotheses, memory.step_B, memory.seed_B)

        if self.blends:
            # Eq. 13: training acts on the blend.
            with full_precision(weight_BK):
                context_BLH = (weight_BK[:, None] @ bank.context_BKLH.flatten(2)).view_as(bank.context_BKLH[:, 0])
            output = self.backbone.head(Instruction(context_BLH, bank.mask_BL), evidence, memory.backbone)
        else:
            # Eqs. 14-15: execution decides by the weights' moving average, and acts on its highest slot.
            weight_BK = self.selector.smooth(memory.average_BK, weight_BK)
            context_BLH, output = self._act_on_slot(bank, weight_BK.argmax(1), evidence, memory)

        # Eq. 16 is the backbone's own loss, in trainers/objectives.py, which adds the regulariser of Eqs. 17-20.
        extras = self.trace_extras(weight_BK, cues_BKC, hypotheses.logits_BKA)
        if self.training and self.regulariser:
            with full_precision(weight_BK):
                regulariser_B = self.regulariser(descriptor_BKH, weight_BK)
            extras[AUXILIARY_LOSS] = output.extras.get(AUXILIARY_LOSS, 0) + regulariser_B

        acted_on = Instruction(context_BLH, bank.mask_BL)
        return self.finish_step(output, extras, acted_on, memory._replace(average_BK=weight_BK.detach()))

    @property
    def blends(self) -> bool:
        """Whether the backbone acts on the blend of the contexts, rather than on one of them."""
        return self.training or self.config.execution == "soft"

    def run_trials(
        self, context_BKLH: Tensor, mask_BL: Tensor, evidence: Evidence[DetailT], memory: SdbMemory
    ) -> HeadOutput | None:
        """Returns the backbone's output on every context, from one call on B x K rows, if the selector needs it.

        Dropout is off, or the entropies would differ mostly by noise.
        """
        if not self.selector.needs_logits:
            return None
        batch, slots, _, _ = context_BKLH.shape
        rows = torch.arange(batch * slots, device=mask_BL.device) // slots
        # A replayable policy has no dropout but ours. Any other may have, so it goes into evaluation mode.
        without_dropout = dropout_suspended() if self.backbone.replayable else _evaluating(self.backbone)
        with without_dropout, nullcontext() if self.config.confidence_grad else torch.no_grad():
            mask_BL, evidence, backbone_memory = select_rows((mask_BL, evidence, memory.backbone), rows)
            return self.backbone.head(Instruction(context_BKLH.flatten(0, 1), mask_BL), evidence, backbone_memory)

    def _act_on_slot(
        self, bank: Bank, slot_B: Tensor, evidence: Evidence[DetailT], memory: SdbMemory
    ) -> tuple[Tensor, HeadOutput]:
        """Returns each episode's chosen context and the backbone's output on it, which a trial may have given."""
        context_BLH = pick(bank.context_BKLH, slot_B)
        if not bank.trials:
            return context_BLH, self.backbone.head(Instruction(context_BLH, bank.mask_BL), evidence, memory.backbone)
        rows = torch.arange(len(slot_B), device=slot_B.device) * self.config.hypotheses + slot_B
        return context_BLH, select_rows(bank.trials, rows)

    def trace_extras(self, weight_BK: Tensor, cues_BKC: Tensor | None, logits_BKA: Tensor | None) -> dict[str, Tensor]:
        """Returns the extras that show how a step was decided.

        They are floats and not indices, because a compiled graph may break a near tie otherwise than its eager check.
        """
        extras = {HYPOTHESIS_WEIGHTS: weight_BK}
        if cues_BKC is not None:
            extras[HYPOTHESIS_CUES] = cues_BKC
        if logits_BKA is not None:
            extras[HYPOTHESIS_LOGITS] = logits_BKA.detach()
        if not self.blends:
            extras[HYPOTHESIS_CHOICE] = weight_BK
        return extras

    def finish_step(
        self, output: HeadOutput, extras: dict[str, Tensor], acted_on: Instruction, memory: SdbMemory
    ) -> HeadOutput[SdbMemory]:
        """Returns the backbone's output with SDB's extras, and with a memory of the context that was acted on."""
        extras = output.extras | extras
        if self.thinks:
            extras[CONTEXT] = acted_on.tokens_BLH
        previous_BH = masked_mean(acted_on.tokens_BLH.detach(), acted_on.mask_BL)
        memory = memory._replace(backbone=output.memory, step_B=memory.step_B + 1, previous_BH=previous_BH)
        return HeadOutput(output.logits_BA, extras, memory)

    def as_one_sequence(self, evidence: Evidence[DetailT]) -> Evidence:
        """Returns E, all of the backbone's evidence as one sequence of tokens."""
        tokens_BNH = self.backbone.evidence_tokens(evidence)
        return Evidence(tokens_BNH, self.backbone.evidence_mask(evidence), evidence.action_viewpoint_BA)

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction[SdbDetail]:
        return self._with_terms(self.backbone.encode_instruction(ids_BL, mask_BL))

    def encode_evidence(self, observation: Observation, history: HistoryT) -> tuple[Evidence[DetailT], HistoryT]:
        evidence, history = self.backbone.encode_evidence(observation, history)
        if evidence.instruction:
            evidence = evidence._replace(instruction=self._with_terms(evidence.instruction))
        return evidence, history

    def _with_terms(self, instruction: Instruction) -> Instruction[SdbDetail]:
        detail = SdbDetail(instruction.detail, self.expansion.prepare(instruction.tokens_BLH))
        return Instruction(instruction.tokens_BLH, instruction.mask_BL, detail)

    def prepare(self, instruction: Instruction[SdbDetail]) -> Instruction[SdbDetail]:
        """Adds nothing, since the backbone's head gets other tokens at every step."""
        return instruction

    def begin(self, instruction: Instruction[SdbDetail], seed_B: Tensor) -> tuple[HistoryT, SdbMemory]:
        plain = instruction._replace(detail=instruction.detail.backbone)
        history, backbone_memory = self.backbone.begin(plain, seed_B)
        previous_BH = torch.zeros_like(instruction.tokens_BLH[:, 0])
        average_BK = previous_BH.new_zeros(len(seed_B), self.config.hypotheses)
        return history, SdbMemory(backbone_memory, seed_B, torch.zeros_like(seed_B), previous_BH, average_BK)

    def head_steps(
        self, instruction: Instruction[SdbDetail], evidence: Evidence[DetailT], memory: SdbMemory, steps: Steps
    ) -> HeadOutput[SdbMemory]:
        """Runs `head` on every decision. If the backbone has no memory, only the controller scans the steps."""
        if self.recurrent:
            return super().head_steps(instruction, evidence, memory, steps)
        prepared, memory = select_rows((for_expansion(instruction), memory), steps.episode_D)
        memory = memory._replace(step_B=steps.step_D)
        bank = self.expand(prepared, evidence, memory)
        if isinstance(self.selector, Controller):
            memory = memory._replace(previous_BH=self._previous_descriptors(bank, memory, steps))
        return self.select(bank, evidence, memory)

    @torch.no_grad()
    def _previous_descriptors(self, bank: Bank, memory: SdbMemory, steps: Steps) -> Tensor:
        """Returns the descriptor of the blend that was acted on before each decision."""
        descriptor_TBKH = steps.to_grid(masked_mean(bank.context_BKLH, bank.mask_BL[:, None]))
        logits_DKA = bank.logits_BKA
        logits_TBKA = None if logits_DKA is None else steps.to_grid(logits_DKA)
        previous = [descriptor_TBKH[0, :, 0]]
        for step in range(steps.steps - 1):
            logits_BKA = None if logits_TBKA is None else logits_TBKA[step]
            hypotheses = Hypotheses(descriptor_TBKH[step], previous[-1], logits_BKA)
            weight_BK, _ = self.selector.weigh(hypotheses, memory.step_B, memory.seed_B)
            previous.append((weight_BK[..., None] * descriptor_TBKH[step]).sum(1))
        return steps.from_grid(torch.stack(previous))

    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = {"sdb_expansion": list(self.expansion.parameters())}
        if isinstance(self.selector, Controller):
            groups["sdb_selection"] = list(self.selector.parameters())
        if self.regulariser:
            groups[_LOSS_SCALES] = list(self.regulariser.parameters())
        return groups

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        """Gives omega and m a small rate of their own. The loss only pushes them down, so it sets their decay."""
        own = own_rates(self.config, self.own_groups())
        if self.regulariser:
            own[_LOSS_SCALES] = {"lr": self.config.loss_scale_lr, "weight_decay": 0.0}
        return self.backbone.optimiser_overrides() | own

    def federated_roles(self) -> dict[str, Role]:
        """Shares omega and m, since they play no part in the imitation loss, by which layers are chosen."""
        own: dict[str, Role] = {_LOSS_SCALES: "shared"} if self.regulariser else {}
        return self.backbone.federated_roles() | own

    def logged_scalars(self) -> dict[str, float]:
        own = {}
        if self.regulariser:
            own["sdb_omega"] = F.softplus(self.regulariser.theta_omega)
            own["sdb_floor"] = F.softplus(self.regulariser.theta_floor)
        if isinstance(self.expansion.shifts, ShiftGenerator):
            own["sdb_gamma"] = self.expansion.shifts.theta_gamma.sigmoid()
        return self.backbone.logged_scalars() | {name: value.item() for name, value in own.items()}


def own_rates(config: SdbConfig, groups: Iterable[str]) -> dict[str, dict[str, float]]:
    """Returns the optimiser settings that give these groups `sdb.lr`, if that is set."""
    return {} if config.lr is None else {group: {"lr": config.lr} for group in groups}


def for_expansion(instruction: Instruction[SdbDetail]) -> Instruction[InstructionTerms]:
    """Returns the instruction with only the expansion's part of its detail."""
    return Instruction(instruction.tokens_BLH, instruction.mask_BL, instruction.detail.expansion)


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    was_training = network.training
    if was_training:
        network.eval()
    try:
        yield
    finally:
        if was_training:
            network.train()
