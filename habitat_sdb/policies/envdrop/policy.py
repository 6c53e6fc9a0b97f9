"""EnvDrop's follower as a Policy. Shapes: B episodes, L tokens, V views, C candidates, H width, F evidence."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.data.angles import VIEWS
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import VALUE, Evidence, HeadOutput, Instruction, Offer, Policy, Role
from habitat_sdb.policies.envdrop.config import EnvDropConfig
from habitat_sdb.policies.envdrop.parts import DotAttention, Tokens, repeated_angles, views_and_candidates
from habitat_sdb.policies.foreign import load_renamed
from habitat_sdb.policies.layers.angle_features import view_direction
from habitat_sdb.policies.layers.cpu_kernels import Linear, linear, lstm_update
from habitat_sdb.policies.layers.dropout import Dropout, FeatureDropout
from habitat_sdb.policies.layers.recurrence import run_packed
from habitat_sdb.policies.steps import Steps

_REFERENCE_NAMES = {
    "text.words": "encoder.embedding",
    "text.lstm": "encoder.lstm",
    "projection": "encoder.encoder2decoder",
    "action_embedding": "decoder.embedding.0",
    "visual_attention.query": "decoder.feat_att_layer.linear_in",
    "recurrence": "decoder.lstm",
    "instruction_attention.query": "decoder.attention_layer.linear_in",
    "instruction_attention.output": "decoder.attention_layer.linear_out",
    "candidate_scoring.query": "decoder.candidate_att_layer.linear_in",
    "critic.0": "critic.state2value.0",
    "critic.3": "critic.state2value.3",
}
_NEVER_USED = {"decoder.feat_att_layer.linear_out.weight", "decoder.candidate_att_layer.linear_out.weight"}
DECODER_GROUPS = ("action_embedding", "visual_attention", "recurrence", "instruction_attention", "candidate_scoring")


class Memory(NamedTuple):
    mixed_BH: Tensor  # the LSTM is fed its output after attention to the instruction, not its own hidden state
    cell_BH: Tensor


class Detail(NamedTuple):
    """With the views' features, which are the evidence's tokens, all that the head reads."""

    view_angles_BVA: Tensor
    candidates: Tokens
    pose_BA: Tensor


class EnvDrop(Policy):
    replayable = True
    compiles_text = False

    def __init__(self, config: EnvDropConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        self.instruction_width = width = config.width
        self.evidence_width = feature_width + config.angle_width
        self.dropout = Dropout(config.dropout)
        self.feature_dropout = FeatureDropout(config.feature_dropout)
        words = nn.Embedding(vocabulary_size, config.word_width, padding_idx=0)
        lstm = nn.LSTM(config.word_width, width // 2, batch_first=True, bidirectional=True)
        self.text = nn.ModuleDict({"words": words, "lstm": lstm})
        self.projection = nn.Linear(width, width)
        self.action_embedding = nn.Linear(config.angle_width, config.action_width)
        self.visual_attention = DotAttention(width, self.evidence_width, mixing=False)
        self.recurrence = nn.LSTMCell(config.action_width + self.evidence_width, width)
        self.instruction_attention = DotAttention(width, width)
        self.candidate_scoring = DotAttention(width, self.evidence_width, mixing=False)
        self.critic = nn.Sequential(Linear(width, width), nn.ReLU(), Dropout(config.dropout), nn.Linear(width, 1))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        names = ("text", "projection", *DECODER_GROUPS, "critic")
        return {name: list(self.get_submodule(name).parameters()) for name in names}

    def federated_roles(self) -> dict[str, Role]:
        return {"text": "shared", "projection": "fused", "critic": "local"}

    def clipped_groups(self) -> list[tuple[str, ...]]:
        return [("text", "projection"), DECODER_GROUPS]

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        context_BLH, cells = run_packed(self.text["lstm"], self.dropout(self.text["words"](ids_BL)), mask_BL)
        # The reference's maximum includes the zero padding up to the batch's longest text, so it depends on the batch.
        pooled_BL = mask_BL.any(0, keepdim=True) if self.config.max_over_padding else mask_BL
        pooled = context_BLH.masked_fill(~pooled_BL[..., None], -torch.inf)
        first_memory = self.projection(pooled.amax(1)).tanh(), torch.cat([cells[1], cells[0]], 1)
        return Instruction(self.dropout(context_BLH), mask_BL, first_memory)

    def empty_history(self, seed_B: Tensor) -> Tensor:
        """The history is the viewpoints visited, latest first, if they are to be masked."""
        return seed_B.new_full((len(seed_B), self.config.max_steps if self.config.mask_visited else 0), NO_VIEWPOINT)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[Tensor, Memory]:
        return self.empty_history(seed_B), Memory(*instruction.detail)

    def offer_actions(self, observation: Observation, history: Tensor) -> tuple[Offer, Tensor]:
        action_viewpoint_BA = super().offer_actions(observation, history)[0].action_viewpoint_BA
        if self.config.mask_visited:
            history = torch.cat([observation.viewpoint_B[:, None], history[:, :-1]], 1)
            action_viewpoint_BA = action_viewpoint_BA.masked_fill(
                (action_viewpoint_BA[..., None] == history[:, None]).any(2), NO_VIEWPOINT
            )
        return Offer(action_viewpoint_BA), history

    def encode_evidence(self, observation: Observation, history: Tensor) -> tuple[Evidence, Tensor]:
        offer, history = self.offer_actions(observation, history)
        return self._evidence(observation, offer), history

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence:
        return self._evidence(observation, offer)

    def _evidence(self, observation: Observation, offer: Offer) -> Evidence:
        views, candidates = views_and_candidates(observation, self.config.angle_width, self.feature_dropout)
        mask_BN = F.pad(observation.candidate_mask_BC, (VIEWS, 0), value=True)
        pose = repeated_angles(view_direction(observation.view_B), self.config.angle_width)
        return Evidence(
            views.features_BND, mask_BN, offer.action_viewpoint_BA, Detail(views.angles_BNA, candidates, pose)
        )

    def evidence_tokens(self, evidence: Evidence) -> Tensor:
        views = Tokens(evidence.tokens_BNH, evidence.detail.view_angles_BVA)
        return torch.cat([views.joined(), evidence.detail.candidates.joined()], 1)

    def head(self, instruction: Instruction, evidence: Evidence, memory: Memory) -> HeadOutput:
        drop = self.dropout
        lstm = self.recurrence
        view_angles_BVA, candidates, pose_BA = evidence.detail
        action = drop(self.action_embedding(pose_BA).tanh())
        views = Tokens(evidence.tokens_BNH, view_angles_BVA)
        seen_BF = views.summary(self.visual_attention.query(drop(memory.mixed_BH)[:, None]))[:, 0]
        gates = linear(torch.cat([action, seen_BF], 1), lstm.weight_ih) + linear(memory.mixed_BH, lstm.weight_hh)
        hidden_BH, cell_BH = lstm_update(gates + (lstm.bias_ih + lstm.bias_hh), memory.cell_BH)
        mixed_B1H = self.instruction_attention(drop(hidden_BH)[:, None], *instruction[:2])
        scores_BC = candidates.scores(self.candidate_scoring.query(drop(mixed_B1H)))[:, 0]
        # Stop is a candidate of all zeros, so its logit is 0.
        logits_BA = F.pad(
            scores_BC.masked_fill(evidence.action_viewpoint_BA[:, 1:] == NO_VIEWPOINT, -torch.inf), (1, 0)
        )
        extras = {VALUE: self.critic(hidden_BH)[:, 0]} if self.training else {}
        return HeadOutput(logits_BA, extras, Memory(mixed_B1H[:, 0], cell_BH))

    def load_reference(self, weights: Mapping[str, Tensor], source: str = "The state dict") -> None:
        """The reference implementation's state dicts, behind `encoder.`, `decoder.` and `critic.`."""

        def their_names(ours: str) -> list[str]:
            part, _, kind = ours.rpartition(".")
            return [f"{_REFERENCE_NAMES[part]}.{kind}"]

        load_renamed(self, weights, their_names, source, _NEVER_USED.__contains__)
