"""SDB around any Policy. Shapes: B episodes, K hypotheses, L tokens, H width."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.randomness import SLOT_STREAM, uniform
from habitat_sdb.common.tensors import full_precision, map_tensors, masked_mean, pick, select_rows, zip_tensors
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import AUXILIARY_LOSS, CONTEXT, Evidence, HeadOutput, Instruction, Policy, Role
from habitat_sdb.policies.layers.dropout import dropout_suspended
from habitat_sdb.policies.sdb.expansion import Expansion
from habitat_sdb.policies.sdb.regulariser import Regulariser
from habitat_sdb.policies.sdb.selection import Controller, cues, moving_average, own_cues
from habitat_sdb.policies.steps import Steps
from habitat_sdb.policies.wrapper import Wrapper

# Extras: the weights that decided the step (the moving average, when one slot is chosen) and Eq. 10's cues.
WEIGHTS = "hypothesis_weights"
CUES = "hypothesis_cues"
_LOSS_SCALES = "sdb_loss_scales"


class Memory(NamedTuple):
    backbone: Any
    seed_B: Tensor
    step_B: Tensor
    previous_BH: Tensor
    average_BK: Tensor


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


class Sdb(Wrapper):
    def __init__(self, backbone: Policy, config: SdbConfig) -> None:
        super().__init__(backbone)
        self.config = config
        several = config.hypotheses > 1
        self.expansion = Expansion(config, backbone.instruction_width, backbone.evidence_width)
        self.controller = (
            Controller(3 + len(own_cues(config.cues))) if several and config.selection == "stable" else None
        )
        self.regulariser = Regulariser(config) if several and config.regularise else None

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        return self._prepared(self.backbone.encode_instruction(ids_BL, mask_BL))

    def encode_evidence(self, observation: Observation, history: Any) -> tuple[Evidence, Any]:
        evidence, history = self.backbone.encode_evidence(observation, history)
        return evidence._replace(instruction=evidence.instruction and self._prepared(evidence.instruction)), history

    def _prepared(self, instruction: Instruction) -> Instruction:
        return instruction._replace(detail=(instruction.detail, self.expansion.prepare(instruction.tokens_BLH)))

    def keeps_static_shapes(self) -> bool:
        """Adaptive K weighs the hypotheses of only some episodes, so how many depends on the data."""
        return self.replayable and not self._adapts

    @property
    def _adapts(self) -> bool:
        return self.config.confident is not None and self.config.hypotheses > 1 and not self.training

    def prepare(self, instruction: Instruction) -> Instruction:
        return instruction

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[Any, Memory]:
        history, backbone_memory = self.backbone.begin(instruction._replace(detail=instruction.detail[0]), seed_B)
        previous_BH = torch.zeros_like(instruction.tokens_BLH[:, 0])
        average_BK = previous_BH.new_zeros(len(seed_B), self.config.hypotheses)
        return history, Memory(backbone_memory, seed_B, torch.zeros_like(seed_B), previous_BH, average_BK)

    def head(self, instruction: Instruction, evidence: Evidence, memory: Memory) -> HeadOutput:
        config = self.config
        instruction = instruction._replace(detail=instruction.detail[1])
        if config.confident is not None and self._adapts:
            return self._adapt(instruction, evidence, memory, config.confident)
        bank_BKLH, trials = self._expand(instruction, evidence, memory)
        return self._select(bank_BKLH, instruction.mask_BL, evidence, memory, trials)

    def head_steps(self, instruction: Instruction, evidence: Evidence, memory: Memory, steps: Steps) -> HeadOutput:
        """Around a host with no memory, only the controller depends on earlier steps, so only it goes through them."""
        if self.recurrent:
            return super().head_steps(instruction, evidence, memory, steps)
        instruction, memory = select_rows((instruction._replace(detail=instruction.detail[1]), memory), steps.episode_D)
        memory = memory._replace(step_B=steps.step_D)
        bank_DKLH, trials = self._expand(instruction, evidence, memory)
        if self.controller:
            memory = memory._replace(previous_BH=self._previous_contexts(bank_DKLH, instruction.mask_BL, trials, steps))
        return self._select(bank_DKLH, instruction.mask_BL, evidence, memory, trials)

    @torch.no_grad()
    def _previous_contexts(self, bank_DKLH: Tensor, mask_DL: Tensor, trials: HeadOutput | None, steps: Steps) -> Tensor:
        """Returns the descriptor of the blend that was acted on before each decision."""
        descriptor_TBKH = steps.to_grid(masked_mean(bank_DKLH, mask_DL[:, None]))
        logits_TBKA = steps.to_grid(trials.logits_BA.unflatten(0, bank_DKLH.shape[:2])) if trials else None
        previous = [descriptor_TBKH[0, :, 0]]
        for step in range(steps.steps - 1):
            logits_BKA = None if logits_TBKA is None else logits_TBKA[step]
            weight_BK, _ = self._weigh(descriptor_TBKH[step], previous[-1], logits_BKA)
            previous.append((weight_BK[..., None] * descriptor_TBKH[step]).sum(1))
        return steps.from_grid(torch.stack(previous))

    def _expand(self, instruction: Instruction, evidence: Evidence, memory: Memory) -> tuple[Tensor, HeadOutput | None]:
        """Returns the bank of contexts (Eqs. 1-9) and, if a cue needs it, the host's output on each."""
        bank_BKLH = self.expansion(instruction, self._readable(evidence), memory.step_B, memory.seed_B).float()
        trials = self._try(bank_BKLH, instruction.mask_BL, evidence, memory.backbone) if self._needs_trials else None
        return bank_BKLH, trials

    def _weigh(self, descriptor_BKH: Tensor, previous_BH: Tensor, logits_BKA: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the controller's weights, and the cues that it read (Eqs. 10-12)."""
        assert self.controller is not None
        cues_BK3 = cues(descriptor_BKH, previous_BH, logits_BKA, self.config.cues)
        with full_precision(descriptor_BKH):
            return self.controller(cues_BK3), cues_BK3

    def _readable(self, evidence: Evidence) -> Evidence:
        return Evidence(self.backbone.evidence_tokens(evidence), evidence.mask_BN, evidence.action_viewpoint_BA)

    @property
    def _needs_trials(self) -> bool:
        return bool(self.controller) and "confidence" in self.config.cues

    def _adapt(self, instruction: Instruction, evidence: Evidence, memory: Memory, confident: float) -> HeadOutput:
        """Adaptive K: the anchor decides alone where its likeliest action has at least that probability."""
        mask_BL = instruction.mask_BL
        read = self._readable(evidence)
        anchor_B1LH = self.expansion.contexts(instruction.tokens_BLH[:, None], None, mask_BL, read).float()
        anchor = self.backbone.head(Instruction(anchor_B1LH[:, 0], mask_BL), evidence, memory.backbone)
        extras = {WEIGHTS: F.one_hot(torch.zeros_like(memory.step_B), self.config.hypotheses).float()}
        if self.controller:
            extras[CUES] = memory.average_BK.new_zeros(*memory.average_BK.shape, self.controller.hidden.in_features)
        alone = self._concluded(anchor, extras, anchor_B1LH[:, 0], mask_BL, memory, memory.average_BK)
        rows = (anchor.logits_BA.softmax(1).amax(1) < confident).nonzero()[:, 0]
        if not len(rows):
            return alone

        instruction, evidence, memory, anchor_B1LH, anchor = select_rows(
            (instruction, evidence, memory, anchor_B1LH, anchor), rows
        )
        read = self._readable(evidence)
        shifted = map_tensors(
            lambda slots: slots[:, 1:], self.expansion.hypotheses(instruction, read, memory.step_B, memory.seed_B)
        )
        others_BSLH = self.expansion.contexts(*shifted, instruction.mask_BL, read).float()
        trials = None
        if self._needs_trials:
            trials = zip_tensors(
                lambda first, rest: torch.cat([first[:, None], rest.unflatten(0, (len(rows), -1))], 1).flatten(0, 1),
                anchor,
                self._try(others_BSLH, instruction.mask_BL, evidence, memory.backbone),
            )
        weighed = self._select(torch.cat([anchor_B1LH, others_BSLH], 1), instruction.mask_BL, evidence, memory, trials)
        return zip_tensors(lambda every, some: every.index_copy(0, rows, some), alone, weighed)

    def _select(
        self, bank_BKLH: Tensor, mask_BL: Tensor, evidence: Evidence, memory: Memory, trials: HeadOutput | None
    ) -> HeadOutput:
        config = self.config
        first_B = memory.step_B == 0
        extras = {}
        descriptor_BKH = masked_mean(bank_BKLH, mask_BL[:, None])
        if self.controller:
            logits_BKA = trials.logits_BA.unflatten(0, bank_BKLH.shape[:2]) if trials else None
            previous_BH = torch.where(first_B[:, None], descriptor_BKH[:, 0].detach(), memory.previous_BH)
            weight_BK, extras[CUES] = self._weigh(descriptor_BKH, previous_BH, logits_BKA)
        else:
            slot_B = (uniform(memory.seed_B, memory.step_B, SLOT_STREAM) * config.hypotheses).long()
            weight_BK = F.one_hot(slot_B.clamp_max(config.hypotheses - 1), config.hypotheses).to(bank_BKLH.dtype)

        if self.training or config.execution == "soft":
            with full_precision(bank_BKLH):
                context_BLH = (weight_BK[:, None] @ bank_BKLH.flatten(2)).view_as(bank_BKLH[:, 0])  # Eq. 13
            output = self.backbone.head(Instruction(context_BLH, mask_BL), evidence, memory.backbone)
        else:
            if self.controller:
                weight_BK = moving_average(memory.average_BK, weight_BK, ~memory.average_BK.any(1), config.rho)
            slot_B = weight_BK.argmax(1)
            context_BLH = pick(bank_BKLH, slot_B)
            if trials:
                output = select_rows(
                    trials, torch.arange(len(slot_B), device=slot_B.device) * config.hypotheses + slot_B
                )
            else:
                output = self.backbone.head(Instruction(context_BLH, mask_BL), evidence, memory.backbone)

        extras[WEIGHTS] = weight_BK
        if self.training and self.regulariser:
            with full_precision(bank_BKLH):
                own_B = self.regulariser(descriptor_BKH, weight_BK)
            extras[AUXILIARY_LOSS] = output.extras.get(AUXILIARY_LOSS, 0) + own_B
        return self._concluded(output, extras, context_BLH, mask_BL, memory, weight_BK.detach())

    def _concluded(
        self, output: HeadOutput, extras: dict, context_BLH: Tensor, mask_BL: Tensor, memory: Memory, average_BK: Tensor
    ) -> HeadOutput:
        extras = output.extras | extras | ({CONTEXT: context_BLH} if self.thinks else {})
        used_BH = masked_mean(context_BLH.detach(), mask_BL)
        memory = Memory(output.memory, memory.seed_B, memory.step_B + 1, used_BH, average_BK)
        return HeadOutput(output.logits_BA, extras, memory)

    def _try(self, bank_BKLH: Tensor, mask_BL: Tensor, evidence: Evidence, memory: Any) -> HeadOutput:
        """One call of the host's head on B x K rows. Dropout is off, or entropies would differ mostly by noise."""
        batch, hypotheses = bank_BKLH.shape[:2]
        rows = torch.arange(batch * hypotheses, device=mask_BL.device) // hypotheses
        # A replayable policy has no dropout but ours. Any other may have, so it goes into evaluation mode.
        without_dropout = dropout_suspended() if self.backbone.replayable else _evaluating(self.backbone)
        with without_dropout, nullcontext() if self.config.confidence_grad else torch.no_grad():
            mask_BL, evidence, memory = select_rows((mask_BL, evidence, memory), rows)
            return self.backbone.head(Instruction(bank_BKLH.flatten(0, 1), mask_BL), evidence, memory)

    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        parts = {
            "sdb_expansion": self.expansion,
            "sdb_selection": self.controller,
            _LOSS_SCALES: self.regulariser,
        }
        return {name: list(part.parameters()) for name, part in parts.items() if part}

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        """The loss only ever pushes omega and m down, so their own small rate sets how fast they decay."""
        own = {_LOSS_SCALES: {"lr": self.config.loss_scale_lr, "weight_decay": 0.0}} if self.regulariser else {}
        return self.backbone.optimiser_overrides() | own

    def federated_roles(self) -> dict[str, Role]:
        """omega and m play no part in the imitation loss, by which layers are chosen."""
        own: dict[str, Role] = {_LOSS_SCALES: "shared"} if self.regulariser else {}
        return self.backbone.federated_roles() | own

    def logged_scalars(self) -> dict[str, float]:
        own = {}
        if self.regulariser:
            own["sdb_omega"] = F.softplus(self.regulariser.theta_omega)
            own["sdb_floor"] = F.softplus(self.regulariser.theta_floor)
        if self.expansion.shifts:
            own["sdb_gamma"] = self.expansion.shifts.theta_gamma.sigmoid()
        return self.backbone.logged_scalars() | {name: value.item() for name, value in own.items()}
