"""A policy around another, which passes on whatever it does not change."""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import Evidence, HeadOutput, Instruction, Offer, Policy, Role
from habitat_sdb.policies.steps import Steps


class Wrapper(Policy):
    def __init__(self, host: Policy) -> None:
        super().__init__()
        self.host = host
        self.instruction_width = host.instruction_width
        self.evidence_width = host.evidence_width
        self.thinks = host.thinks
        self.replayable = host.replayable
        self.recurrent = host.recurrent
        self.compiles_text = host.compiles_text

    @abstractmethod
    def own_groups(self) -> dict[str, list[nn.Parameter]]: ...

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        return self.host.encode_instruction(ids_BL, mask_BL)

    def prepare(self, instruction: Instruction) -> Instruction:
        return self.host.prepare(instruction)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[Any, Any]:
        return self.host.begin(instruction, seed_B)

    def encode_evidence(self, observation: Observation, history: Any) -> tuple[Evidence, Any]:
        return self.host.encode_evidence(observation, history)

    def empty_history(self, seed_B: Tensor) -> Any:
        return self.host.empty_history(seed_B)

    def offer_actions(self, observation: Observation, history: Any) -> tuple[Offer, Any]:
        return self.host.offer_actions(observation, history)

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence:
        return self.host.encode_steps(observation, offer, steps)

    def overflowed(self, history: Any) -> Tensor | None:
        return self.host.overflowed(history)

    def evidence_tokens(self, evidence: Evidence) -> Tensor:
        return self.host.evidence_tokens(evidence)

    def head(self, instruction: Instruction, evidence: Evidence, memory: Any) -> HeadOutput:
        return self.host.head(instruction, evidence, memory)

    def think(self, instruction: Instruction, evidence: Evidence) -> list[str]:
        return self.host.think(instruction, evidence)

    def route(
        self, history: Any, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, Any]:
        return self.host.route(history, evidence, logits_BA, action_B, ends_B)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return self.host.parameter_groups() | self.own_groups()

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        return self.host.optimiser_overrides()

    def federated_roles(self) -> dict[str, Role]:
        return self.host.federated_roles()

    def clipped_groups(self) -> list[tuple[str, ...]]:
        """A wrapper's gradients are clipped with those of the host's head."""
        *others, last = self.host.clipped_groups()
        return [*others, (*last, *self.own_groups())]

    def gauges(self) -> dict[str, float]:
        return self.host.gauges()

    def load_pretrained(self) -> None:
        self.host.load_pretrained()


def innermost(policy: Policy) -> Policy:
    return innermost(policy.host) if isinstance(policy, Wrapper) else policy
