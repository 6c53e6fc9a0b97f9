"""The interface that every policy implements. Shapes: B episodes, L tokens, N evidence, A actions, H width.

All state is explicit: nested tuples of tensors whose first dimension is the episode. That is what lets the
rollout drop finished episodes, and SDB run a head on K hypotheses at once, without knowing the policy.
"""

from abc import ABC, abstractmethod
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import concatenate, map_tensors, pick, select_rows
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.steps import Steps
from habitat_sdb.policies.tokenizer import InstructionTokenizer

# Keys of a head's extras: a per-episode loss of its own, and a critic's estimate for the actor-critic objective.
AUXILIARY_LOSS = "auxiliary_loss"
VALUE = "value"
# And (B, objects) logits over the first objects of the observation, -inf where there is none.
OBJECT_LOGITS = "object_logits"
# And, from a wrapper around a policy that thinks, the instruction tokens that it acted on.
CONTEXT = "context"

# Taken from the global model; fused with the client's own if alpha says so; always fused; never sent.
Role = Literal["shared", "selectable", "fused", "local"]


class Instruction(NamedTuple):
    tokens_BLH: Tensor
    mask_BL: Tensor
    detail: Any = ()  # whatever the encoder can work out once for the whole episode


class Evidence(NamedTuple):
    tokens_BNH: Tensor
    mask_BN: Tensor
    action_viewpoint_BA: Tensor  # the viewpoint that each action leads to; NO_VIEWPOINT for stop (0) and where masked
    detail: Any = ()
    instruction: Any = ()  # an Instruction, from a policy whose tokens change at every step
    layout: Any = ()  # the Offer's


class Offer(NamedTuple):
    """What a replayable policy knows of a step without running its network."""

    action_viewpoint_BA: Tensor
    layout: Any = ()  # all else that `encode_steps` needs from the history; padding it with zeros changes nothing


class HeadOutput(NamedTuple):
    logits_BA: Tensor  # -inf where masked
    extras: dict[str, Tensor]
    memory: Any = ()


class Trainable(nn.Module, ABC):
    """What a trainer needs to know of any network."""

    @abstractmethod
    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Named parts that together hold each parameter exactly once."""

    def federated_roles(self) -> dict[str, Role]:
        """How pFedNavi treats each parameter group. One that is not named is selectable."""
        return {}

    def clipped_groups(self) -> list[tuple[str, ...]]:
        """Sets of parameter groups whose gradient norms are clipped together."""
        return [tuple(self.parameter_groups())]

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        """Optimiser settings of its own for any of the parameter groups."""
        return {}

    def logged_scalars(self) -> dict[str, float]:
        """Learned scalars worth a line in the training log."""
        return {}

    def load_pretrained(self) -> None:
        """Fetches the weights that a fresh run starts from."""


class Walker(nn.Module):
    """The part of a policy that needs no network. By itself, it moves to neighbours one hop at a time."""

    def empty_history(self, seed_B: Tensor) -> Any:
        """Returns the first history of a rollout in which the network does not run."""
        return ()

    def offer_actions(self, observation: Observation, history: Any) -> tuple[Offer, Any]:
        """Returns the actions that `encode_evidence` would offer, and the next history."""
        return Offer(F.pad(observation.candidate_viewpoint_BC, (1, 0), value=NO_VIEWPOINT)), history

    def route(
        self, history: Any, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, Any]:
        """The viewpoints to walk through, (B, hops) padded with NO_VIEWPOINT, and the next history."""
        return torch.where(ends_B, NO_VIEWPOINT, pick(evidence.action_viewpoint_BA, action_B))[:, None], history

    def overflowed(self, history: Any) -> Tensor | None:
        """With static shapes: which episodes' histories have outgrown their room, if they can."""
        return None


class Policy(Trainable, Walker):
    """`history` is the evidence encoder's state, such as a map; `memory` is the head's, such as an LSTM's.

    A `replayable` policy implements `offer_actions` and `encode_steps`, and keeps to static shapes when asked. It can
    then be compiled, and learn from a whole trajectory in one pass. Any other runs eagerly, step by step.
    """

    instruction_width: int
    evidence_width: int
    thinks = False
    replayable = False
    recurrent = True  # whether `head` must see an episode's steps in order
    compiles_text = True  # torch.compile cannot trace an LSTM

    def set_tokenizer(self, tokenizer: InstructionTokenizer) -> None:
        """Called once, with the tokenizer that the ids will come from."""

    @abstractmethod
    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction: ...

    def prepare(self, instruction: Instruction) -> Instruction:
        """Adds what `head` would otherwise work out at every step. SDB, which changes the tokens, never calls it."""
        return instruction

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[Any, Any]:
        """The first history and memory. `seed_B` keys any randomness, so that it is per episode."""
        return (), ()

    @abstractmethod
    def encode_evidence(self, observation: Observation, history: Any) -> tuple[Evidence, Any]: ...

    def evidence_tokens(self, evidence: Evidence) -> Tensor:
        """What SDB reads, under the evidence's mask. For a policy whose own head needs them in another form."""
        return evidence.tokens_BNH

    @abstractmethod
    def head(self, instruction: Instruction, evidence: Evidence, memory: Any) -> HeadOutput:
        """Has no side effects, and may be called several times a step with different instruction tokens."""

    def think(self, instruction: Instruction, evidence: Evidence) -> list[str]:
        """Each episode's thought at this step, if the policy `thinks`. It never affects the action."""
        raise NotImplementedError

    def keeps_static_shapes(self) -> bool:
        """Whether it can in its present mode, training or evaluation."""
        return self.replayable

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence:
        """Returns the evidence of every recorded decision at once. Each argument has a row for each decision."""
        raise NotImplementedError

    def head_steps(self, instruction: Instruction, evidence: Evidence, memory: Any, steps: Steps) -> HeadOutput:
        """Runs `head` on every decision, given each episode's instruction and first memory.

        A recurrent policy's decisions are a full grid, one step after another.
        """
        if not self.recurrent:
            instruction, memory = select_rows((instruction, memory), steps.episode_D)
            return self.head(instruction, evidence, memory)
        outputs = []
        for start in range(0, len(steps.episode_D), steps.episodes):
            rows = slice(start, start + steps.episodes)
            # torch.compiler.nested_compile_region would compile this once, but gives wrong gradients in PyTorch 2.14.
            output = self.head(instruction, map_tensors(itemgetter(rows), evidence), memory)
            memory = output.memory
            outputs.append(output._replace(memory=()))
        return concatenate(outputs)
