"""NavGPT-2 as a Policy. Shapes: B episodes, C candidates, Q queries, P prompt tokens, W language width, H width."""

import math
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import gather_tokens, masked_mean
from habitat_sdb.configs.schema import Config
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import Evidence, HeadOutput, Instruction, Offer, Role
from habitat_sdb.policies.duet import graph_map
from habitat_sdb.policies.duet.graph_map import GraphMap
from habitat_sdb.policies.duet.map_policy import MapPolicy, Places, grouped, local_positions, offered
from habitat_sdb.policies.layers.angle_features import view_direction
from habitat_sdb.policies.layers.dropout import Dropout
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import BERT_EPS, PreNormLayer, normed_projection
from habitat_sdb.policies.model import build_policy
from habitat_sdb.policies.navgpt.config import NavGptConfig
from habitat_sdb.policies.navgpt.language import LanguageModel, PromptInput
from habitat_sdb.policies.navgpt.prompt import IMAGE
from habitat_sdb.policies.tokenizer import InstructionTokenizer


class History(NamedTuple):
    map: GraphMap
    ids_BL: Tensor  # the instruction's, padded with -1


class Detail(NamedTuple):
    bias_B1MM: Tensor
    # Outside training, for thoughts: the prompt's states, their mask, and where the instruction lies among them.
    prompt: Any = ()


class CandidateEncoder(nn.Module):
    def __init__(self, config: NavGptConfig, language_width: int, queries: int) -> None:
        super().__init__()
        width = config.width
        self.per_token = normed_projection(language_width, width)
        self.merge = nn.Conv1d(queries, 1, 1)
        self.picture = normed_projection(width, width)
        self.location = normed_projection(14, width)
        self.modalities = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps=BERT_EPS)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(PreNormLayer(*config.layer_sizes) for _ in range(config.panorama_layers))
        self.final_norm = nn.LayerNorm(width, eps=BERT_EPS) if self.layers else nn.Identity()
        nn.init.constant_(self.merge.weight, 1 / queries)

    def forward(self, states_XQW: Tensor, position_BC14: Tensor, candidate_BC: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens, and their mask. A viewpoint with no neighbour gets one blank token."""
        pictures_XH = self.picture((self.merge.weight * self.per_token(states_XQW)).sum(1) + self.merge.bias)
        pictures_BCH = pictures_XH.new_zeros(*candidate_BC.shape, pictures_XH.size(1))
        tokens_BCH = pictures_BCH.masked_scatter(candidate_BC[..., None], pictures_XH) + self.location(position_BC14)
        packing = Packing(F.pad(candidate_BC[:, 1:], (1, 0), value=True), tokens_BCH.size(2))
        tokens_TH = self.dropout(self.norm(packing.pack(tokens_BCH) + self.modalities.weight[1]))
        for layer in self.layers:
            tokens_TH = layer(tokens_TH, packing)
        return packing.unpack(self.final_norm(tokens_TH)), packing.mask_BN


class NavGpt(MapPolicy):
    thinks = True

    def __init__(self, config: NavGptConfig, vocabulary_size: int, feature_width: int) -> None:
        language = LanguageModel(config, vocabulary_size, feature_width)
        super().__init__(config, language.width)
        self.config = config
        self.candidates = CandidateEncoder(config, language.width, language.queries)
        self.initialise(config.init)
        self.language = language

    def set_tokenizer(self, tokenizer: InstructionTokenizer) -> None:
        self.language.set_tokenizer(tokenizer)

    def load_pretrained(self) -> None:
        if self.config.qformer:
            self.language.bridge.load_released(Path(self.config.qformer).expanduser())

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        candidates = self.candidates
        rest: list[nn.Module | None] = [part for part in candidates.children() if part is not candidates.per_token]
        parts = {"language": [self.language], "projection": [candidates.per_token], "heads": [self.global_head]}
        return grouped({**parts, "panorama": rest, "global": self.global_parts()})  # type: ignore[dict-item]

    def federated_roles(self) -> dict[str, Role]:
        return {"projection": "fused"}

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        """Only keeps the ids: the instruction's tokens come with each step's evidence."""
        blank_B1W = torch.zeros(len(ids_BL), 1, self.instruction_width, device=ids_BL.device)
        return Instruction(blank_B1W, mask_BL[:, :1], ids_BL.masked_fill(~mask_BL, -1))

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[History, tuple]:
        return History(self.empty_map(seed_B, self.evidence_width), instruction.detail), ()

    def sights(self, observation: Observation, ids_BL: Tensor) -> list[PromptInput]:
        heading_BC = observation.candidate_direction_BC2[..., 0]
        facing_B1 = view_direction(observation.view_B)[:, :1]
        if self.config.wrap_headings:
            heading_BC = (heading_BC - facing_B1 + math.pi) % math.tau - math.pi
        else:
            heading_BC = (heading_BC + math.pi / 2) % math.tau - math.pi / 2 - facing_B1
        texts = self.language.tokenizer.decode([[id for id in row if id >= 0] for row in ids_BL.tolist()])
        columns = heading_BC.rad2deg().tolist(), gather_tokens(observation.features_BVD, observation.candidate_view_BC)
        counts = observation.candidate_mask_BC.sum(1).tolist()
        return [
            PromptInput(text, headings[:count], pictures[:count])
            for text, headings, pictures, count in zip(texts, *columns, counts, strict=True)
        ]

    def encode_evidence(self, observation: Observation, history: History) -> tuple[Evidence, History]:
        prompts, states_BPW, mask_BP = self.language.states(self.sights(observation, history.ids_BL))
        length = mask_BP.size(1)
        device = mask_BP.device
        ids_BP = torch.tensor([[*prompt.ids, *[0] * (length - len(prompt.ids))] for prompt in prompts], device=device)
        start_B1, end_B1 = torch.tensor([prompt[1:] for prompt in prompts], device=device).split(1, 1)
        place_BL = start_B1 + torch.arange(max(prompt.end - prompt.start for prompt in prompts), device=device)
        tokens_BLW = gather_tokens(states_BPW, place_BL.clamp_max(length - 1)).float()
        states_XQW = states_BPW[ids_BP == IMAGE].float().view(-1, self.language.queries, self.instruction_width)

        offer, map = self.offer_actions(observation, history.map)
        slot_BC = offer.layout.candidate_slot_BC
        position_BC14 = local_positions(offer.layout.position_BM7, slot_BC)
        candidates_BCH, mask_BC = self.candidates(states_XQW, position_BC14, observation.candidate_mask_BC)
        map = graph_map.embed(map, slot_BC, masked_mean(candidates_BCH, mask_BC), candidates_BCH)
        places = self.places(map.embedding_BMH, offer)
        place_P = torch.arange(length, device=device)
        prompt = () if self.training else (states_BPW, mask_BP, (place_P >= start_B1) & (place_P < end_B1))
        evidence = Evidence(
            torch.cat([places.tokens_BMH, candidates_BCH], 1),
            torch.cat([places.mask_BM, mask_BC], 1),
            places.action_viewpoint_BM,
            Detail(places.bias_B1MM, prompt),
            Instruction(tokens_BLW, place_BL < end_B1),
        )
        return evidence, history._replace(map=map)

    def head(self, instruction: Instruction, evidence: Evidence, memory: tuple) -> HeadOutput:
        text = Packing(instruction.mask_BL, self.evidence_width)
        slots = evidence.action_viewpoint_BA.size(1)
        tokens_BMH = evidence.tokens_BNH[:, :slots]
        mask_BM = evidence.mask_BN[:, :slots]
        read = self.global_encoder.read(text.pack(instruction.tokens_BLH), text)
        places_BMH = self.read_map(
            Places(tokens_BMH, mask_BM, evidence.detail.bias_B1MM, evidence.action_viewpoint_BA), read, text.bias
        )
        logits_BA = self.global_head(places_BMH)[..., 0].float()
        return HeadOutput(logits_BA.masked_fill(~offered(evidence.action_viewpoint_BA), -torch.inf), {})

    def think(self, instruction: Instruction, evidence: Evidence) -> list[str]:
        """Decodes from the prompt's states, with the instruction's replaced by the tokens that the policy acted on."""
        states_BPW, mask_BP, span_BP = evidence.detail.prompt
        if self.config.thought_source == "context":
            acted_on_TW = instruction.tokens_BLH[instruction.mask_BL].to(states_BPW.dtype)
            states_BPW = states_BPW.masked_scatter(span_BP[..., None], acted_on_TW)
        return self.language.decode(states_BPW, mask_BP)

    def route(
        self, history: History, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, History]:
        route_BW, map = super().route(history.map, evidence, logits_BA, action_B, ends_B)
        return route_BW, history._replace(map=map)


def reasoning_network(config: Config, tokenizer: InstructionTokenizer, feature_width: int) -> NavGpt:
    """Returns NavGPT-2 with only the parts that its first stage trains left unfrozen."""
    policy = cast(NavGpt, build_policy(config, tokenizer, feature_width))
    policy.requires_grad_(False)
    policy.language.learn()
    return policy
