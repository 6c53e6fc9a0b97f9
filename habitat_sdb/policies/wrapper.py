"""A policy around another, which passes on whatever it does not change."""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import (
    CrossModal,
    DetailT,
    Evidence,
    HeadOutput,
    HistoryT,
    Instruction,
    MemoryT,
    Offer,
    Policy,
    Role,
)
from habitat_sdb.policies.layers.stored_names import stored_as
from habitat_sdb.policies.steps import Steps

# The prefix of the backbone's weights in a checkpoint.
BACKBONE_KEY = "host"


@stored_as(backbone=BACKBONE_KEY)
class Wrapper(Policy[HistoryT, DetailT, MemoryT]):
    """A policy that hands every call to its backbone. A subclass overrides those that it changes."""

    outlives_its_run = True  # whether a run that starts from this one needs the wrapper too

    def __init__(self, backbone: Policy[HistoryT, DetailT, Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self.instruction_width = backbone.instruction_width
        self.evidence_width = backbone.evidence_width
        self.cross_modal_width = backbone.cross_modal_width
        self.thinks = backbone.thinks
        self.replayable = backbone.replayable
        self.recurrent = backbone.recurrent
        self.compiles_text = backbone.compiles_text

    @abstractmethod
    def own_groups(self) -> dict[str, list[nn.Parameter]]:
        """Returns the groups of the parameters that the wrapper adds to its backbone's."""

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        return self.backbone.encode_instruction(ids_BL, mask_BL)

    def prepare(self, instruction: Instruction) -> Instruction:
        return self.backbone.prepare(instruction)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[HistoryT, MemoryT]:
        return self.backbone.begin(instruction, seed_B)

    def encode_evidence(self, observation: Observation, history: HistoryT) -> tuple[Evidence[DetailT], HistoryT]:
        return self.backbone.encode_evidence(observation, history)

    def empty_history(self, seed_B: Tensor) -> HistoryT:
        return self.backbone.empty_history(seed_B)

    def offer_actions(self, observation: Observation, history: HistoryT) -> tuple[Offer, HistoryT]:
        return self.backbone.offer_actions(observation, history)

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence[DetailT]:
        return self.backbone.encode_steps(observation, offer, steps)

    def overflowed(self, history: HistoryT) -> Tensor | None:
        return self.backbone.overflowed(history)

    def evidence_tokens(self, evidence: Evidence[DetailT]) -> Tensor:
        return self.backbone.evidence_tokens(evidence)

    def evidence_mask(self, evidence: Evidence[DetailT]) -> Tensor:
        return self.backbone.evidence_mask(evidence)

    def head(self, instruction: Instruction, evidence: Evidence[DetailT], memory: MemoryT) -> HeadOutput[MemoryT]:
        return self.backbone.head(instruction, evidence, memory)

    def run_cross_modal(self, instruction: Instruction, evidence: Evidence[DetailT], memory: MemoryT) -> CrossModal:
        return self.backbone.run_cross_modal(instruction, evidence, memory)

    def score_cross_modal(self, cross_modal: CrossModal) -> HeadOutput[MemoryT]:
        return self.backbone.score_cross_modal(cross_modal)

    def think(self, instruction: Instruction, evidence: Evidence[DetailT]) -> list[str]:
        return self.backbone.think(instruction, evidence)

    def route(
        self, history: HistoryT, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, HistoryT]:
        return self.backbone.route(history, evidence, logits_BA, action_B, ends_B)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return self.backbone.parameter_groups() | self.own_groups()

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        return self.backbone.optimiser_overrides()

    def federated_roles(self) -> dict[str, Role]:
        return self.backbone.federated_roles()

    def clipped_groups(self) -> list[tuple[str, ...]]:
        """Clips the wrapper's gradients together with those of the backbone's head."""
        *others, last = self.backbone.clipped_groups()
        return [*others, (*last, *self.own_groups())]

    def logged_scalars(self) -> dict[str, float]:
        return self.backbone.logged_scalars()

    def load_pretrained(self) -> None:
        self.backbone.load_pretrained()

    def before_training(self, config: Config) -> None:
        self.backbone.before_training(config)


def innermost(policy: Policy) -> Policy:
    """Returns the policy inside all of its wrappers."""
    return innermost(policy.backbone) if isinstance(policy, Wrapper) else policy
