"""The interface that every policy implements. Shapes: B episodes, L tokens, N evidence, A actions, H width.

All state is explicit: nested tuples of tensors whose first dimension is the episode. That is what lets the
rollout drop finished episodes, and SDB run a head on K hypotheses at once, without knowing the policy.
"""

from abc import ABC, abstractmethod
from operator import itemgetter
from typing import Any, Generic, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import NamedTuple, TypeVar

from habitat_sdb.common.tensors import concatenate, map_tensors, pick, select_rows
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.steps import Steps
from habitat_sdb.policies.tokenizer import InstructionTokenizer

# The keys of a head's extras that the losses and the traces read.
AUXILIARY_LOSS = "auxiliary_loss"  # (B,), added to the loss
VALUE = "value"  # (B,), a critic's estimate for the actor-critic objective
OBJECT_LOGITS = "object_logits"  # (B, objects), over the observation's first objects, -inf where there is none
CONTEXT = "context"  # (B, L, H), the instruction tokens that a wrapper gave to a policy that thinks
HYPOTHESIS_WEIGHTS = "hypothesis_weights"  # (B, K), the weights that decided among several readings of the instruction
HYPOTHESIS_CUES = "hypothesis_cues"  # (B, K, cues), what those weights were worked out from
HYPOTHESIS_LOGITS = "hypothesis_logits"  # (B, K, A), the action logits under each reading; all -inf if it was not tried
HYPOTHESIS_CHOICE = "hypothesis_choice"  # (B, K), largest at the one reading that was acted on; absent for a blend
HYPOTHESIS_EXTRAS = (HYPOTHESIS_WEIGHTS, HYPOTHESIS_CUES, HYPOTHESIS_LOGITS, HYPOTHESIS_CHOICE)

# How pFedNavi treats a parameter group. A shared one is taken from the global model, a selectable one is fused with
# the client's own if alpha says so, a fused one always is, and a local one is never sent.
Role = Literal["shared", "selectable", "fused", "local"]

# Each policy chooses these types. With the defaults, a subclass need not name them.
HistoryT = TypeVar("HistoryT", default=Any)
DetailT = TypeVar("DetailT", default=Any)
MemoryT = TypeVar("MemoryT", default=Any)
LayoutT = TypeVar("LayoutT", default=Any)

# The value of a history, a detail or a memory that a policy does not have.
EMPTY: Any = ()


class Instruction(NamedTuple, Generic[DetailT]):
    """An encoded instruction."""

    tokens_BLH: Tensor
    mask_BL: Tensor
    detail: DetailT = EMPTY  # whatever the encoder can work out once for the whole episode


class Offer(NamedTuple, Generic[LayoutT]):
    """The actions at a step, which a replayable policy knows without running its network."""

    action_viewpoint_BA: Tensor
    layout: LayoutT = EMPTY  # all else that `encode_steps` needs from the history; padding with zeros changes nothing


class Evidence(NamedTuple, Generic[DetailT]):
    """The encoded observation and history at a step, and the actions that are open: DUET's `nav_inputs`."""

    tokens_BNH: Tensor
    mask_BN: Tensor
    action_viewpoint_BA: Tensor  # the viewpoint that each action leads to; NO_VIEWPOINT for stop (0) and where masked
    detail: DetailT = EMPTY  # whatever else the policy's head reads
    instruction: Instruction | None = None  # from a policy whose instruction tokens change at every step
    layout: Any = EMPTY  # the `Offer.layout` of a replayable policy, which the rollout records


class HeadOutput(NamedTuple, Generic[MemoryT]):
    """A step's action logits, any named extras, and the head's next memory."""

    logits_BA: Tensor  # -inf where masked
    extras: dict[str, Tensor]
    memory: MemoryT = EMPTY


class CrossModal(NamedTuple, Generic[DetailT, MemoryT]):
    """What a head has worked out from the instruction and the evidence, before it scores the actions."""

    streams: tuple[Tensor, ...]  # each (B, tokens, H), whose first token stands for the whole
    evidence: Evidence[DetailT]
    extras: dict[str, Tensor]
    memory: MemoryT = EMPTY


class Trainable(nn.Module, ABC):
    """A network that a trainer can optimise, alone or in a federation."""

    @abstractmethod
    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """Returns named groups that together hold each parameter exactly once."""

    def federated_roles(self) -> dict[str, Role]:
        """Returns how pFedNavi treats each parameter group. A group that is not named is selectable."""
        return {}

    def clipped_groups(self) -> list[tuple[str, ...]]:
        """Returns the sets of parameter groups whose gradient norms are clipped together."""
        return [tuple(self.parameter_groups())]

    def optimiser_overrides(self) -> dict[str, dict[str, float]]:
        """Returns the optimiser settings, by parameter group, that differ from the run's."""
        return {}

    def logged_scalars(self) -> dict[str, float]:
        """Returns learned scalars for the training log."""
        return {}

    def load_pretrained(self) -> None:
        """Loads the weights that a run starts from when it has no `train.init`."""

    def before_training(self, config: Config) -> None:
        """Runs once in a new run, when its first weights are in place. It may read files, or raise UserError."""


class Walker(nn.Module, Generic[HistoryT]):
    """The part of a policy that needs no network. By itself, it moves to neighbours one hop at a time."""

    def empty_history(self, seed_B: Tensor) -> HistoryT:
        """Returns the first history of a rollout in which the network does not run."""
        return EMPTY

    def offer_actions(self, observation: Observation, history: HistoryT) -> tuple[Offer, HistoryT]:
        """Returns the actions that `encode_evidence` would offer, and the next history."""
        return Offer(neighbour_actions(observation)), history

    def route(
        self, history: HistoryT, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, HistoryT]:
        """Returns the viewpoints to walk through, (B, hops) padded with NO_VIEWPOINT, and the next history."""
        return torch.where(ends_B, NO_VIEWPOINT, pick(evidence.action_viewpoint_BA, action_B))[:, None], history

    def overflowed(self, history: HistoryT) -> Tensor | None:
        """Returns which episodes' histories have outgrown their static shapes, or None if none ever can."""
        return None


class Policy(Trainable, Walker[HistoryT], Generic[HistoryT, DetailT, MemoryT]):
    """A navigation policy, generic over its history, its evidence's detail and its memory.

    The history is the evidence encoder's state, such as a graph map. The memory is the head's, such as an LSTM's.

    A `replayable` policy implements `offer_actions` and `encode_steps`, and keeps to static shapes when asked. It can
    then be compiled, and learn from a whole trajectory in one pass. Any other runs eagerly, step by step.
    """

    instruction_width: int
    evidence_width: int
    cross_modal_width: int | None = None  # that of its streams, if it implements `run_cross_modal`
    thinks = False  # whether it implements `think`
    replayable = False
    recurrent = True  # whether `head` must see an episode's steps in order
    compiles_text = True  # torch.compile cannot trace an LSTM

    def set_tokenizer(self, tokenizer: InstructionTokenizer) -> None:
        """Receives the tokenizer that the ids will come from. It is called once, when the policy is built."""

    @abstractmethod
    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        """Encodes the instruction's token ids, once for the whole episode."""

    def prepare(self, instruction: Instruction) -> Instruction:
        """Adds what `head` would otherwise work out at every step. SDB, which changes the tokens, never calls it."""
        return instruction

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[HistoryT, MemoryT]:
        """Returns the first history and memory. `seed_B` keys any randomness, so that it is per episode."""
        return EMPTY, EMPTY

    @abstractmethod
    def encode_evidence(self, observation: Observation, history: HistoryT) -> tuple[Evidence[DetailT], HistoryT]:
        """Returns the encoded observation with the actions that are open, and the next history."""

    def evidence_tokens(self, evidence: Evidence[DetailT]) -> Tensor:
        """Returns all of the evidence as one sequence, for SDB. A policy that keeps some in `detail` joins it here."""
        return evidence.tokens_BNH

    def evidence_mask(self, evidence: Evidence[DetailT]) -> Tensor:
        """Returns the mask of `evidence_tokens`."""
        return evidence.mask_BN

    @abstractmethod
    def head(self, instruction: Instruction, evidence: Evidence[DetailT], memory: MemoryT) -> HeadOutput[MemoryT]:
        """Scores the actions. It has no side effects, and may be called several times a step with other tokens."""

    def run_cross_modal(self, instruction: Instruction, evidence: Evidence[DetailT], memory: MemoryT) -> CrossModal:
        """Runs `head` up to its scoring layers. Only SDB's late form needs a head in two parts."""
        raise NotImplementedError

    def score_cross_modal(self, cross_modal: CrossModal) -> HeadOutput[MemoryT]:
        """Runs the rest of `head`. The streams may have a leading dimension of K, which the logits then have too."""
        raise NotImplementedError

    def think(self, instruction: Instruction, evidence: Evidence[DetailT]) -> list[str]:
        """Returns each episode's thought at this step, if the policy `thinks`. It never affects the action."""
        raise NotImplementedError

    def keeps_static_shapes(self) -> bool:
        """Returns whether the policy can keep to static shapes in its present mode, training or evaluation."""
        return self.replayable

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence[DetailT]:
        """Returns the evidence of every recorded decision at once. Each argument has a row for each decision."""
        raise NotImplementedError

    def head_steps(
        self, instruction: Instruction, evidence: Evidence[DetailT], memory: MemoryT, steps: Steps
    ) -> HeadOutput[MemoryT]:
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
            outputs.append(output._replace(memory=EMPTY))
        return concatenate(outputs)


def neighbour_actions(observation: Observation) -> Tensor:
    """Returns the viewpoint behind each action when the actions are stop and then the candidates."""
    return F.pad(observation.candidate_viewpoint_BC, (1, 0), value=NO_VIEWPOINT)


def parameters_of(*modules: nn.Module | None) -> list[nn.Parameter]:
    """Returns the parameters of those modules that are not None, as one parameter group."""
    return [parameter for module in modules if module is not None for parameter in module.parameters()]
