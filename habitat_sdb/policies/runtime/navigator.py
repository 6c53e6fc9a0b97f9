"""A policy at work on a batch of episodes, as pure functions. The rollout and the Habitat agent both call them.

Shapes: B episodes, T steps, A actions, W hops.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.tensors import first_true, pick, to_float32
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import CONTEXT, OBJECT_LOGITS, Evidence, HeadOutput, Instruction, Offer, Policy, Walker
from habitat_sdb.policies.model import Model
from habitat_sdb.policies.steps import Steps
from habitat_sdb.vision.objects import NO_OBJECT


class Tokens(NamedTuple):
    """A batch of tokenized instructions."""

    ids_BL: Tensor
    mask_BL: Tensor


class AgentState(NamedTuple):
    """All that an agent carries from one step to the next."""

    history: Any
    memory: Any
    step_B: Tensor
    # For each step so far, the latest first: where the agent stood, and the object that it would have named there.
    predicted_object_BT2: Tensor


def navigating_policy(model: Model) -> Policy:
    """Returns the model's policy, or raises UserError if its network is not one."""
    if not isinstance(model.policy, Policy):
        raise UserError("This run trained a speaker, which does not navigate. Use it as back_translation.speaker.")
    return model.policy


def before_compiling(policy: Policy, tokens: Tokens) -> Tokens | Instruction:
    """Encodes the text here, eagerly, if a compiled graph cannot."""
    return tokens if policy.compiles_text else policy.encode_instruction(*tokens)


def _instruction(policy: Policy, text: Tokens | Instruction) -> Instruction:
    return policy.prepare(text if isinstance(text, Instruction) else policy.encode_instruction(*text))


def first_state(history: Any, memory: Any, seed_B: Tensor, object_steps: int = 0) -> AgentState:
    """Returns the agent's state before its first step."""
    predicted_BT2 = seed_B.new_full((len(seed_B), object_steps, 2), NO_OBJECT)
    return AgentState(history, to_float32(memory), torch.zeros_like(seed_B), predicted_BT2)


def begin(
    policy: Policy, text: Tokens | Instruction, seed_B: Tensor, object_steps: int
) -> tuple[Instruction, AgentState]:
    """Returns the encoded instruction and the first state. An object may be predicted at up to `object_steps` steps."""
    instruction = _instruction(policy, text)
    history, memory = policy.begin(instruction, seed_B)
    return instruction, first_state(history, memory, seed_B, object_steps)


def forward(
    policy: Policy, instruction: Instruction, state: AgentState, observation: Observation
) -> tuple[Evidence | Offer, HeadOutput, AgentState]:
    """Runs the network for one step. A replayable policy's evidence is cut down to what `route` and a replay read."""
    evidence, history = policy.encode_evidence(observation, state.history)
    output = policy.head(
        evidence.instruction or instruction, evidence._replace(instruction=None, layout=()), state.memory
    )
    # Under bf16, losses and sampling are still worked out in float32, and the state keeps one type throughout.
    output = to_float32(output)
    offer = Offer(evidence.action_viewpoint_BA, evidence.layout) if policy.replayable else evidence
    return offer, output._replace(memory=()), state._replace(history=history, memory=output.memory)


def replay(
    policy: Policy, text: Tokens | Instruction, seed_B: Tensor, observation: Observation, offer: Offer, steps: Steps
) -> HeadOutput:
    """Runs the network on all the decisions of a recorded trajectory, in one pass."""
    instruction = _instruction(policy, text)
    _, memory = policy.begin(instruction, seed_B)
    memory = to_float32(memory)
    evidence = policy.encode_steps(observation, offer, steps)._replace(layout=())
    return to_float32(policy.head_steps(instruction, evidence, memory, steps)._replace(memory=()))


def thoughts(policy: Policy, instruction: Instruction, evidence: Evidence | Offer, output: HeadOutput) -> list[str]:
    """Returns each episode's thought, decoded from the instruction tokens that the policy acted on."""
    if not (policy.thinks and isinstance(evidence, Evidence)):
        raise UserError("Only a policy with a language model, such as navgpt2, has thoughts. Drop eval.thoughts.")
    instruction = evidence.instruction or instruction
    acted_on = Instruction(output.extras.get(CONTEXT, instruction.tokens_BLH), instruction.mask_BL)
    return policy.think(acted_on, evidence._replace(instruction=None))


def act(
    policy: Walker,
    state: AgentState,
    viewpoint_B: Tensor,
    evidence: Evidence | Offer,
    output: HeadOutput,
    action_B: Tensor,
    max_steps: int,
) -> tuple[AgentState, Tensor, Tensor, Tensor]:
    """Returns the next state, each route, whether the episode ends after it, and the object to name there."""
    step_B = state.step_B + 1
    ends_B = (pick(evidence.action_viewpoint_BA, action_B) == NO_VIEWPOINT) | (step_B >= max_steps)
    route_BW, history = policy.route(state.history, evidence, output.logits_BA.detach(), action_B, ends_B)
    predicted_BT2 = state.predicted_object_BT2
    object_B = torch.full_like(step_B, NO_OBJECT)
    if OBJECT_LOGITS in output.extras and predicted_BT2.size(1):
        best_B, object_B = output.extras[OBJECT_LOGITS].max(1)
        latest_B2 = torch.stack([viewpoint_B, object_B.masked_fill(best_B == -torch.inf, NO_OBJECT)], 1)
        predicted_BT2 = torch.cat([latest_B2[:, None], predicted_BT2[:, :-1]], 1)
        # The object to name is the one predicted when the agent last decided at the route's end.
        end_B = pick(torch.cat([viewpoint_B[:, None], route_BW], 1), (route_BW != NO_VIEWPOINT).sum(1))
        seen_B, when_B = first_true(predicted_BT2[..., 0] == end_B[:, None])
        object_B = pick(predicted_BT2[..., 1], when_B).masked_fill(~seen_B, NO_OBJECT)
    return AgentState(history, state.memory, step_B, predicted_BT2), route_BW, ends_B, object_B
