"""EnvDrop's follower as a Policy. Shapes: B episodes, L tokens, V views, C candidates, H width, F evidence."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import (
    VALUE,
    CrossModal,
    Evidence,
    HeadOutput,
    Instruction,
    Offer,
    Policy,
    Role,
    neighbour_actions,
)
from habitat_sdb.policies.envdrop.config import EnvDropConfig
from habitat_sdb.policies.envdrop.parts import DotAttention, ViewTokens, repeated_angles, views_and_candidates
from habitat_sdb.policies.layers.angle_features import view_direction
from habitat_sdb.policies.layers.cpu_kernels import Linear, linear, lstm_update
from habitat_sdb.policies.layers.dropout import Dropout, FeatureDropout
from habitat_sdb.policies.layers.recurrence import run_packed
from habitat_sdb.policies.steps import Steps

DECODER_GROUPS = ("action_embedding", "visual_attention", "recurrence", "instruction_attention", "candidate_scoring")


class DecoderState(NamedTuple):
    """The state of the decoder's LSTM."""

    attended_BH: Tensor  # h-tilde, the output after attention to the instruction, which replaces the hidden state
    cell_BH: Tensor


class EnvDropDetail(NamedTuple):
    """What the head reads beside the evidence's own tokens, which are the views' features."""

    view_angles_BVA: Tensor
    candidates: ViewTokens
    candidate_mask_BC: Tensor
    pose_BA: Tensor


class EnvDrop(Policy[Tensor, EnvDropDetail, DecoderState]):
    """A BiLSTM instruction encoder and an attentive LSTM decoder, with a critic."""

    replayable = True
    compiles_text = False

    def __init__(self, config: EnvDropConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.instruction_width = width
        self.cross_modal_width = width
        self.evidence_width = feature_width + config.angle_width
        self.dropout = Dropout(config.dropout)
        self.feature_dropout = FeatureDropout(config.feature_dropout)
        words = nn.Embedding(vocabulary_size, config.word_width, padding_idx=0)
        lstm = nn.LSTM(config.word_width, width // 2, batch_first=True, bidirectional=True)
        self.text = nn.ModuleDict({"words": words, "lstm": lstm})
        self.projection = nn.Linear(width, width)
        self.action_embedding = nn.Linear(config.angle_width, config.action_width)
        self.visual_attention = DotAttention(width, self.evidence_width, has_output=False)
        self.recurrence = nn.LSTMCell(config.action_width + self.evidence_width, width)
        self.instruction_attention = DotAttention(width, width)
        self.candidate_scoring = DotAttention(width, self.evidence_width, has_output=False)
        self.critic = nn.Sequential(Linear(width, width), nn.ReLU(), Dropout(config.dropout), nn.Linear(width, 1))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        names = ("text", "projection", *DECODER_GROUPS, "critic")
        return {name: list(self.get_submodule(name).parameters()) for name in names}

    def federated_roles(self) -> dict[str, Role]:
        return {"text": "shared", "projection": "fused", "critic": "local"}

    def clipped_groups(self) -> list[tuple[str, ...]]:
        return [("text", "projection"), DECODER_GROUPS]

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction[DecoderState]:
        context_BLH, cells = run_packed(self.text["lstm"], self.dropout(self.text["words"](ids_BL)), mask_BL)
        # The reference's maximum includes the zero padding up to the batch's longest text, so it depends on the batch.
        pooled_BL = mask_BL.any(0, keepdim=True) if self.config.max_over_padding else mask_BL
        pooled = context_BLH.masked_fill(~pooled_BL[..., None], -torch.inf)
        first_state = DecoderState(self.projection(pooled.amax(1)).tanh(), torch.cat([cells[1], cells[0]], 1))
        return Instruction(self.dropout(context_BLH), mask_BL, first_state)

    def empty_history(self, seed_B: Tensor) -> Tensor:
        """Returns room for the visited viewpoints, latest first. It has no columns unless they are to be masked."""
        return seed_B.new_full((len(seed_B), self.config.max_steps if self.config.mask_visited else 0), NO_VIEWPOINT)

    def begin(self, instruction: Instruction[DecoderState], seed_B: Tensor) -> tuple[Tensor, DecoderState]:
        return self.empty_history(seed_B), instruction.detail

    def offer_actions(self, observation: Observation, history: Tensor) -> tuple[Offer, Tensor]:
        action_viewpoint_BA = neighbour_actions(observation)
        if self.config.mask_visited:
            history = torch.cat([observation.viewpoint_B[:, None], history[:, :-1]], 1)
            action_viewpoint_BA = action_viewpoint_BA.masked_fill(
                (action_viewpoint_BA[..., None] == history[:, None]).any(2), NO_VIEWPOINT
            )
        return Offer(action_viewpoint_BA), history

    def encode_evidence(self, observation: Observation, history: Tensor) -> tuple[Evidence[EnvDropDetail], Tensor]:
        offer, history = self.offer_actions(observation, history)
        return self._evidence(observation, offer), history

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence[EnvDropDetail]:
        return self._evidence(observation, offer)

    def _evidence(self, observation: Observation, offer: Offer) -> Evidence[EnvDropDetail]:
        views, candidates = views_and_candidates(observation, self.config.angle_width, self.feature_dropout)
        mask_BV = observation.candidate_mask_BC.new_ones(views.features_BND.shape[:2])
        pose_BA = repeated_angles(view_direction(observation.view_B), self.config.angle_width)
        detail = EnvDropDetail(views.angles_BNA, candidates, observation.candidate_mask_BC, pose_BA)
        return Evidence(views.features_BND, mask_BV, offer.action_viewpoint_BA, detail)

    def evidence_tokens(self, evidence: Evidence[EnvDropDetail]) -> Tensor:
        """Returns the views and then the candidates, each as its feature joined to its angles."""
        views = ViewTokens(evidence.tokens_BNH, evidence.detail.view_angles_BVA)
        return torch.cat([views.joined(), evidence.detail.candidates.joined()], 1)

    def evidence_mask(self, evidence: Evidence[EnvDropDetail]) -> Tensor:
        return torch.cat([evidence.mask_BN, evidence.detail.candidate_mask_BC], 1)

    def head(
        self, instruction: Instruction, evidence: Evidence[EnvDropDetail], memory: DecoderState
    ) -> HeadOutput[DecoderState]:
        return self.score_cross_modal(self.run_cross_modal(instruction, evidence, memory))

    def run_cross_modal(
        self, instruction: Instruction, evidence: Evidence[EnvDropDetail], memory: DecoderState
    ) -> CrossModal:
        """Runs the decoder for one step: it attends to the views, updates its LSTM and attends to the text."""
        drop = self.dropout
        lstm = self.recurrence
        detail = evidence.detail
        action_BE = drop(self.action_embedding(detail.pose_BA).tanh())
        views = ViewTokens(evidence.tokens_BNH, detail.view_angles_BVA)
        visual_BF = views.attend(self.visual_attention.query(drop(memory.attended_BH)[:, None]))[:, 0]

        input_BI = torch.cat([action_BE, visual_BF], 1)
        gates = linear(input_BI, lstm.weight_ih) + linear(memory.attended_BH, lstm.weight_hh)
        hidden_BH, cell_BH = lstm_update(gates + (lstm.bias_ih + lstm.bias_hh), memory.cell_BH)
        attended_B1H = self.instruction_attention(drop(hidden_BH)[:, None], instruction.tokens_BLH, instruction.mask_BL)
        dropped_B1H = drop(attended_B1H)
        extras = {VALUE: self.critic(hidden_BH)[:, 0]} if self.training else {}
        return CrossModal((dropped_B1H,), evidence, extras, DecoderState(attended_B1H[:, 0], cell_BH))

    def score_cross_modal(self, cross_modal: CrossModal) -> HeadOutput[DecoderState]:
        (attended_B1H,) = cross_modal.streams
        evidence = cross_modal.evidence
        scores_BC = evidence.detail.candidates.scores(self.candidate_scoring.query(attended_B1H))[..., 0, :]
        scores_BC = scores_BC.masked_fill(evidence.action_viewpoint_BA[:, 1:] == NO_VIEWPOINT, -torch.inf)
        # Stop is a candidate of all zeros, so its logit is 0.
        return HeadOutput(F.pad(scores_BC, (1, 0)), cross_modal.extras, cross_modal.memory)
