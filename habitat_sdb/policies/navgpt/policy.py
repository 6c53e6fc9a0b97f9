"""NavGPT-2 as a Policy. Shapes: B episodes, C candidates, Q queries, P prompt tokens, W language width, H width."""

import math
from pathlib import Path
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import gather_tokens, masked_mean
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import CrossModal, Evidence, HeadOutput, Instruction, Offer, Role, parameters_of
from habitat_sdb.policies.duet import graph_map
from habitat_sdb.policies.duet.graph_map import GraphMap
from habitat_sdb.policies.duet.map_policy import (
    GmapTokens,
    MapPolicy,
    action_mask,
    local_positions,
    masked_logits,
    offer_nodes,
)
from habitat_sdb.policies.layers.angle_features import view_direction
from habitat_sdb.policies.layers.dropout import Dropout
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.stored_names import stored_as
from habitat_sdb.policies.layers.transformer import BERT_EPS, PreNormLayer, normed_projection
from habitat_sdb.policies.model import build_policy
from habitat_sdb.policies.navgpt.checkpoint_adapter import load_qformer
from habitat_sdb.policies.navgpt.config import NavGptConfig
from habitat_sdb.policies.navgpt.language import LanguageModel, PromptInput
from habitat_sdb.policies.navgpt.prompt import IMAGE
from habitat_sdb.policies.tokenizer import InstructionTokenizer


class NavGptHistory(NamedTuple):
    """The graph map, and the instruction that each step's prompt repeats."""

    gmap: GraphMap
    ids_BL: Tensor  # padded with -1


class PromptStates(NamedTuple):
    """The language model's states for a step's prompt, from which a thought is decoded."""

    states_BPW: Tensor
    mask_BP: Tensor
    is_instruction_BP: Tensor


class NavGptDetail(NamedTuple):
    """What goes with the evidence's own tokens, which are the gmap's."""

    bias_B1MM: Tensor
    candidates_BCH: Tensor
    candidate_mask_BC: Tensor
    prompt: PromptStates | None  # None in training


@stored_as(token_types="modalities")
class CandidateEncoder(nn.Module):
    """Merges each candidate's image tokens into one, and lets the candidates attend to each other."""

    def __init__(self, config: NavGptConfig, language_width: int, queries: int) -> None:
        super().__init__()
        width = config.width
        self.per_token = normed_projection(language_width, width)
        self.merge = nn.Conv1d(queries, 1, 1)
        self.picture = normed_projection(width, width)
        self.location = normed_projection(14, width)
        self.token_types = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps=BERT_EPS)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(PreNormLayer(*config.layer_sizes) for _ in range(config.panorama_layers))
        self.final_norm = nn.LayerNorm(width, eps=BERT_EPS) if self.layers else nn.Identity()
        nn.init.constant_(self.merge.weight, 1 / queries)

    def forward(self, states_XQW: Tensor, position_BC14: Tensor, candidate_BC: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the candidates' tokens and their mask. A viewpoint with no neighbour gets one blank token."""
        pictures_XH = self.picture((self.merge.weight * self.per_token(states_XQW)).sum(1) + self.merge.bias)
        pictures_BCH = pictures_XH.new_zeros(*candidate_BC.shape, pictures_XH.size(1))
        tokens_BCH = pictures_BCH.masked_scatter(candidate_BC[..., None], pictures_XH) + self.location(position_BC14)
        packing = Packing(F.pad(candidate_BC[:, 1:], (1, 0), value=True), tokens_BCH.size(2))
        tokens_TH = self.dropout(self.norm(packing.pack(tokens_BCH) + self.token_types.weight[1]))
        for layer in self.layers:
            tokens_TH = layer(tokens_TH, packing)
        return packing.unpack(self.final_norm(tokens_TH)), packing.mask_BN


class NavGpt(MapPolicy[NavGptHistory, NavGptDetail, tuple]):
    """DUET's global branch, with the states of a frozen vision-language model as its text and its panoramas."""

    thinks = True

    def __init__(self, config: NavGptConfig, vocabulary_size: int, feature_width: int) -> None:
        language = LanguageModel(config, vocabulary_size, feature_width)
        super().__init__(config, language.width)
        self.config = config
        self.cross_modal_width = config.width
        self.candidates = CandidateEncoder(config, language.width, language.queries)
        self.initialise(config.init)
        self.language = language

    def set_tokenizer(self, tokenizer: InstructionTokenizer) -> None:
        self.language.set_tokenizer(tokenizer)

    def load_pretrained(self) -> None:
        if self.config.qformer:
            load_qformer(self.language.bridge, Path(self.config.qformer).expanduser())

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        projection = self.candidates.per_token
        return {
            "language": parameters_of(self.language),
            "projection": parameters_of(projection),
            "heads": parameters_of(self.global_head),
            "panorama": parameters_of(*(part for part in self.candidates.children() if part is not projection)),
            "global": self.global_parameters(),
        }

    def federated_roles(self) -> dict[str, Role]:
        return {"projection": "fused"}

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction[Tensor]:
        """Only keeps the ids, since the instruction's tokens come with each step's evidence."""
        blank_B1W = torch.zeros(len(ids_BL), 1, self.instruction_width, device=ids_BL.device)
        return Instruction(blank_B1W, mask_BL[:, :1], ids_BL.masked_fill(~mask_BL, -1))

    def begin(self, instruction: Instruction[Tensor], seed_B: Tensor) -> tuple[NavGptHistory, tuple]:
        return NavGptHistory(self.empty_gmap(seed_B, self.evidence_width), instruction.detail), ()

    def prompt_inputs(self, observation: Observation, ids_BL: Tensor) -> list[PromptInput]:
        """Returns each episode's instruction, with its candidates' headings and pictures."""
        heading_BC = observation.candidate_direction_BC2[..., 0]
        facing_B1 = view_direction(observation.view_B)[:, :1]
        if self.config.wrap_headings:
            heading_BC = (heading_BC - facing_B1 + math.pi) % math.tau - math.pi
        else:
            heading_BC = (heading_BC + math.pi / 2) % math.tau - math.pi / 2 - facing_B1
        rows = zip(
            self.language.tokenizer.decode([[id for id in row if id >= 0] for row in ids_BL.tolist()]),
            heading_BC.rad2deg().tolist(),
            gather_tokens(observation.features_BVD, observation.candidate_view_BC),
            observation.candidate_mask_BC.sum(1).tolist(),
            strict=True,
        )
        return [PromptInput(text, headings[:count], pictures[:count]) for text, headings, pictures, count in rows]

    def encode_evidence(
        self, observation: Observation, history: NavGptHistory
    ) -> tuple[Evidence[NavGptDetail], NavGptHistory]:
        """Runs the language model on the prompt, and takes the instruction and the candidates from its states."""
        prompts, states_BPW, mask_BP = self.language.states(self.prompt_inputs(observation, history.ids_BL))
        length = mask_BP.size(1)
        device = mask_BP.device
        ids_BP = torch.tensor([[*prompt.ids, *[0] * (length - len(prompt.ids))] for prompt in prompts], device=device)
        start_B1, end_B1 = torch.tensor([(prompt.start, prompt.end) for prompt in prompts], device=device).split(1, 1)
        index_BL = start_B1 + torch.arange(max(prompt.end - prompt.start for prompt in prompts), device=device)
        instruction = Instruction(gather_tokens(states_BPW, index_BL.clamp_max(length - 1)).float(), index_BL < end_B1)
        states_XQW = states_BPW[ids_BP == IMAGE].float().view(-1, self.language.queries, self.instruction_width)

        offer, gmap = offer_nodes(observation, history.gmap)
        index_BC = offer.layout.candidate_index_BC
        position_BC14 = local_positions(offer.layout.position_BM7, index_BC)
        candidates_BCH, mask_BC = self.candidates(states_XQW, position_BC14, observation.candidate_mask_BC)
        gmap = graph_map.update_node_embeddings(gmap, index_BC, masked_mean(candidates_BCH, mask_BC), candidates_BCH)
        nodes = self.gmap_tokens(gmap.embedding_BMH, offer.layout)

        prompt = None
        if not self.training:
            index_P = torch.arange(length, device=device)
            prompt = PromptStates(states_BPW, mask_BP, (index_P >= start_B1) & (index_P < end_B1))
        detail = NavGptDetail(nodes.bias_B1MM, candidates_BCH, mask_BC, prompt)
        evidence = Evidence(nodes.tokens_BMH, nodes.mask_BM, offer.action_viewpoint_BA, detail, instruction)
        return evidence, history._replace(gmap=gmap)

    def evidence_tokens(self, evidence: Evidence[NavGptDetail]) -> Tensor:
        """Returns the gmap's tokens and then the candidates'."""
        return torch.cat([evidence.tokens_BNH, evidence.detail.candidates_BCH], 1)

    def evidence_mask(self, evidence: Evidence[NavGptDetail]) -> Tensor:
        return torch.cat([evidence.mask_BN, evidence.detail.candidate_mask_BC], 1)

    def head(self, instruction: Instruction, evidence: Evidence[NavGptDetail], memory: tuple) -> HeadOutput[tuple]:
        return self.score_cross_modal(self.run_cross_modal(instruction, evidence, memory))

    def run_cross_modal(self, instruction: Instruction, evidence: Evidence[NavGptDetail], memory: tuple) -> CrossModal:
        packing = Packing(instruction.mask_BL, self.evidence_width)
        text = self.global_encoder.keys_and_values(packing.pack(instruction.tokens_BLH), packing)
        gmap = GmapTokens(evidence.tokens_BNH, evidence.mask_BN, evidence.detail.bias_B1MM)
        global_BMH = self.global_branch(gmap, text, packing.bias, action_mask(evidence.action_viewpoint_BA))
        return CrossModal((global_BMH,), evidence, {})

    def score_cross_modal(self, cross_modal: CrossModal) -> HeadOutput[tuple]:
        (global_BMH,) = cross_modal.streams
        action_BM = action_mask(cross_modal.evidence.action_viewpoint_BA)
        return HeadOutput(masked_logits(self.global_head(global_BMH)[..., 0].float(), action_BM), {})

    def think(self, instruction: Instruction, evidence: Evidence[NavGptDetail]) -> list[str]:
        """Decodes from the prompt's states, with the instruction's replaced by the tokens that the policy acted on."""
        prompt = cast(PromptStates, evidence.detail.prompt)
        states_BPW = prompt.states_BPW
        if self.config.thought_source == "context":
            acted_on_TW = instruction.tokens_BLH[instruction.mask_BL].to(states_BPW.dtype)
            states_BPW = states_BPW.masked_scatter(prompt.is_instruction_BP[..., None], acted_on_TW)
        return self.language.decode(states_BPW, prompt.mask_BP)

    def route(
        self, history: NavGptHistory, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, NavGptHistory]:
        route_BW, gmap = graph_map.route_or_backtrack(history.gmap, action_B, logits_BA, ends_B, self.max_steps)
        return route_BW, history._replace(gmap=gmap)


def reasoning_network(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> NavGpt:
    """Returns NavGPT-2 with only the parts that its first stage trains left unfrozen."""
    policy = cast(NavGpt, build_policy(config, tokenizer, feature_width))
    policy.requires_grad_(False)
    policy.language.unfreeze_bridge()
    return policy
