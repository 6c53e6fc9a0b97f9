"""A policy around another, which passes on whatever it does not change."""

from abc import abstractmethod
from typing import Any, cast

from torch import Tensor, nn

from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import Evidence, HeadOutput, Instruction, Offer, Policy, Role
from habitat_sdb.policies.steps import Steps

# The prefix of the backbone's weights in a checkpoint.
_STORED_NAME = "host"


class Wrapper(Policy):
    outlives_its_run = True  # whether a run that starts from this one needs the wrapper too

    def __init__(self, backbone: Policy) -> None:
        super().__init__()
        self.add_module(_STORED_NAME, backbone)
        self.instruction_width = backbone.instruction_width
        self.evidence_width = backbone.evidence_width
        self.thinks = backbone.thinks
        self.replayable = backbone.replayable
        self.recurrent = backbone.recurrent
        self.compiles_text = backbone.compiles_text

    @property
    def backbone(self) -> Policy:
        return cast(Policy, self._modules[_STORED_NAME])

    @abstractmethod
    def own_groups(self) -> dict[str, list[nn.Parameter]]: ...

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        return self.backbone.encode_instruction(ids_BL, mask_BL)

    def prepare(self, instruction: Instruction) -> Instruction:
        return self.backbone.prepare(instruction)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[Any, Any]:
        return self.backbone.begin(instruction, seed_B)

    def encode_evidence(self, observation: Observation, history: Any) -> tuple[Evidence, Any]:
        return self.backbone.encode_evidence(observation, history)

    def empty_history(self, seed_B: Tensor) -> Any:
        return self.backbone.empty_history(seed_B)

    def offer_actions(self, observation: Observation, history: Any) -> tuple[Offer, Any]:
        return self.backbone.offer_actions(observation, history)

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence:
        return self.backbone.encode_steps(observation, offer, steps)

    def overflowed(self, history: Any) -> Tensor | None:
        return self.backbone.overflowed(history)

    def evidence_tokens(self, evidence: Evidence) -> Tensor:
        return self.backbone.evidence_tokens(evidence)

    def head(self, instruction: Instruction, evidence: Evidence, memory: Any) -> HeadOutput:
        return self.backbone.head(instruction, evidence, memory)

    def think(self, instruction: Instruction, evidence: Evidence) -> list[str]:
        return self.backbone.think(instruction, evidence)

    def route(
        self, history: Any, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, Any]:
        return self.backbone.route(history, evidence, logits_BA, action_B, ends_B)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return self.backbone.parameter_groups() | self.own_groups()

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        return self.backbone.optimiser_overrides()

    def federated_roles(self) -> dict[str, Role]:
        return self.backbone.federated_roles()

    def clipped_groups(self) -> list[tuple[str, ...]]:
        """A wrapper's gradients are clipped with those of the host's head."""
        *others, last = self.backbone.clipped_groups()
        return [*others, (*last, *self.own_groups())]

    def logged_scalars(self) -> dict[str, float]:
        return self.backbone.logged_scalars()

    def load_pretrained(self) -> None:
        self.backbone.load_pretrained()


def innermost(policy: Policy) -> Policy:
    return innermost(policy.backbone) if isinstance(policy, Wrapper) else policy
