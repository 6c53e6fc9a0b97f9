"""DUET as a Policy. Shapes: B episodes, M map slots, P panorama tokens, C candidates, H width."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import pick
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import OBJECT_LOGITS, Evidence, HeadOutput, Instruction, Offer, Role
from habitat_sdb.policies.duet import graph_map
from habitat_sdb.policies.duet.config import DuetConfig
from habitat_sdb.policies.duet.encoders import CrossEncoder, PanoramaEncoder, TextEncoder, scoring_head
from habitat_sdb.policies.duet.foreign_weights import load_language_model
from habitat_sdb.policies.duet.graph_map import GraphMap, GraphMapLayout
from habitat_sdb.policies.duet.map_policy import MapPolicy, Places, grouped, local_positions, offered, with_stop
from habitat_sdb.policies.layers.packing import Packing, padding_bias
from habitat_sdb.policies.layers.transformer import normed_projection
from habitat_sdb.policies.steps import Steps


class Panorama(NamedTuple):
    tokens_BPH: Tensor
    mask_BP: Tensor
    object_mask_BO: Tensor  # the last tokens


class Layout(NamedTuple):
    """What the head needs beside the tokens, worked out once a step."""

    global_bias_B1MM: Tensor
    candidate_slot_BC: Tensor
    # How much of each local logit (stop, then the candidates) goes to each slot.
    fusion_BM1C: Tensor
    object_mask_BO: Tensor  # the last local tokens


class Branches(NamedTuple):
    """Logits are -inf where masked. A branch that the fusion leaves out has the fused ones."""

    fused_BA: Tensor
    global_BM: Tensor
    local_B1C: Tensor
    object_BO: Tensor
    local_BNH: Tensor
    global_stop_BH: Tensor


class Duet(MapPolicy):
    replayable = True
    recurrent = False
    text_encoder: type[TextEncoder] = TextEncoder
    panorama_encoder: type[PanoramaEncoder] = PanoramaEncoder

    def __init__(self, config: DuetConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, width := config.width)
        self.config = config
        self._runs = config.fusion != "global" or bool(config.object_width), config.fusion != "local"
        self.text = self.text_encoder(config, vocabulary_size)
        self.panorama = self.panorama_encoder(config, feature_width)
        self.local_position = normed_projection(14, width)
        self.local_encoder = CrossEncoder(config, width)
        self.local_head = scoring_head(width, width)
        self.fusion_head = scoring_head(2 * width, width) if config.fusion == "dynamic" else None
        self.object_head = scoring_head(width, width) if config.object_width else None
        self.initialise(config.init)

    def load_pretrained(self) -> None:
        if self.config.bert:
            load_language_model(self, self.config.bert, self.config.name)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        parts: dict[str, list[nn.Module | None]] = {
            "text": [self.text.words, self.text.positions, self.text.modalities, self.text.norm, self.text.layers[:-1]],
            "projection": [self.text.layers[-1:]],
            "panorama": [self.panorama],
            "local": [self.local_position, self.local_encoder],
            "global": self.global_parts(),
            "heads": [self.local_head, self.global_head, self.fusion_head, self.object_head],
        }
        return grouped(parts)

    def federated_roles(self) -> dict[str, Role]:
        return {"text": "shared", "projection": "fused"}

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        return Instruction(self.text(ids_BL, mask_BL), mask_BL)

    def prepare(self, instruction: Instruction) -> Instruction:
        """Adds the keys and values that each branch's layers read."""
        packing = Packing(instruction.mask_BL, self.config.width)
        text_TH = packing.pack(instruction.tokens_BLH)
        branches = zip((self.local_encoder, self.global_encoder), self._runs, strict=True)
        read = tuple(branch.read(text_TH, packing) if runs else () for branch, runs in branches)
        return instruction._replace(detail=read)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[GraphMap, Any]:
        return self.empty_map(seed_B, self.config.width), ()

    def offer_actions(self, observation: Observation, history: GraphMap) -> tuple[Offer, GraphMap]:
        offer, map = super().offer_actions(observation, history)
        if self.config.fusion == "local":
            action_viewpoint_BA = F.pad(observation.candidate_viewpoint_BC, (1, 0), value=NO_VIEWPOINT)
            explored_B1 = (offer.action_viewpoint_BA == NO_VIEWPOINT).all(1, keepdim=True)
            offer = offer._replace(action_viewpoint_BA=action_viewpoint_BA.masked_fill(explored_B1, NO_VIEWPOINT))
        return offer, map

    def encode_evidence(self, observation: Observation, history: GraphMap) -> tuple[Evidence, GraphMap]:
        offer, map = self.offer_actions(observation, history)
        panorama, summary_BH, candidates_BCH = self._encode_panorama(observation)
        map = graph_map.embed(map, offer.layout.candidate_slot_BC, summary_BH, candidates_BCH)
        return self.evidence(panorama, map.embedding_BMH, offer), map

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence:
        return self.evidence(*self.embed_steps(observation, offer, steps), offer)

    def embed_steps(self, observation: Observation, offer: Offer, steps: Steps) -> tuple[Panorama, Tensor]:
        """Returns each decision's encoded panorama, and the embeddings of its map's places."""
        panorama, summary_DH, candidates_DCH = self._encode_panorama(observation)
        return panorama, graph_map.embed_steps(offer.layout, summary_DH, candidates_DCH, steps)

    def _encode_panorama(self, observation: Observation) -> tuple[Panorama, Tensor, Tensor]:
        """Also returns the embeddings that the map takes: of the whole panorama, and of each candidate."""
        panorama = Panorama(*self.panorama(observation, self.text.modalities.weight[-1]))
        summary_BH = self.panorama.summarise(panorama.tokens_BPH, panorama.mask_BP)
        return panorama, summary_BH, panorama.tokens_BPH[:, : observation.candidate_view_BC.size(1)]

    def evidence(self, panorama: Panorama, embedding_BMH: Tensor, offer: Offer) -> Evidence:
        """The tokens are the local branch's, stop first, and then the global branch's."""
        slot_BC = offer.layout.candidate_slot_BC
        slot_BN = F.pad(slot_BC, (1, panorama.mask_BP.size(1) - slot_BC.size(1)))
        position_BNH = self.local_position(local_positions(offer.layout.position_BM7, slot_BN))
        local_BNH = F.pad(panorama.tokens_BPH, (0, 0, 1, 0)) + position_BNH
        places = self.places(embedding_BMH, offer)
        return Evidence(
            tokens_BNH=torch.cat([local_BNH, places.tokens_BMH], 1),
            mask_BN=torch.cat([F.pad(panorama.mask_BP, (1, 0), value=True), places.mask_BM], 1),
            action_viewpoint_BA=offer.action_viewpoint_BA,
            detail=Layout(places.bias_B1MM, slot_BC, _fusion_matrix(offer.layout), panorama.object_mask_BO),
            layout=offer.layout,
        )

    def head(self, instruction: Instruction, evidence: Evidence, memory: tuple) -> HeadOutput:
        branches = self.branches(instruction, evidence)
        return HeadOutput(branches.fused_BA, {OBJECT_LOGITS: branches.object_BO} if self.object_head else {})

    def branches(self, instruction: Instruction, evidence: Evidence, every_local_token: bool = False) -> Branches:
        """Each branch's last layer works out only the tokens that are scored."""
        layout = evidence.detail
        fusion = self.config.fusion
        width = self.config.width
        local_text, global_text = instruction.detail or self.prepare(instruction).detail
        slots = layout.fusion_BM1C.size(1)
        text_bias = padding_bias(instruction.mask_BL)
        offered_BA = offered(evidence.action_viewpoint_BA)
        nearby_B1C = with_stop(F.pad(layout.candidate_slot_BC, (1, 0)) > 0)
        object_BO = layout.object_mask_BO
        local_BNH = places_BMH = evidence.tokens_BNH
        if self._runs[0]:
            packing = Packing(evidence.mask_BN[:, :-slots], width)
            wanted_BN = nearby_B1C
            if every_local_token:
                wanted_BN = packing.mask_BN
            elif self.object_head:
                unwanted = packing.mask_BN.size(1) - nearby_B1C.size(1) - object_BO.size(1)
                wanted_BN = torch.cat([F.pad(nearby_B1C, (0, unwanted)), object_BO], 1)
            tokens_BNH = evidence.tokens_BNH[:, :-slots]
            wanted = Packing(wanted_BN, width)
            local_BNH = wanted.unpack(
                self.local_encoder(tokens_BNH, packing, packing.bias, local_text, text_bias, wanted)
            )
        if self._runs[1]:
            tokens_BMH = evidence.tokens_BNH[:, -slots:]
            mask_BM = evidence.mask_BN[:, -slots:]
            places = Places(tokens_BMH, mask_BM, layout.global_bias_B1MM, evidence.action_viewpoint_BA)
            places_BMH = self.read_map(places, global_text, text_bias)

        share = self.global_share(places_BMH[:, 0], local_BNH[:, 0])
        local_B1C = global_BM = None
        if fusion != "global":
            fused_BA = local_B1C = self.local_head(local_BNH[:, : nearby_B1C.size(1)])[..., 0].float() * (1 - share)
        if fusion != "local":
            fused_BA = global_BM = self.global_head(places_BMH)[..., 0].float() * share
        if local_B1C is not None and global_BM is not None:
            fused_BA = global_BM + (layout.fusion_BM1C * local_B1C[:, None]).sum(2)
        objects_BOH = local_BNH[:, local_BNH.size(1) - object_BO.size(1) :]
        fused_BA = _masked(fused_BA, offered_BA)
        return Branches(
            fused_BA,
            fused_BA if global_BM is None else _masked(global_BM, offered_BA),
            fused_BA if local_B1C is None else _masked(local_B1C, nearby_B1C),
            _masked(self.object_head(objects_BOH)[..., 0].float(), object_BO) if self.object_head else fused_BA[:, :0],
            local_BNH,
            places_BMH[:, 0],
        )

    def global_share(self, global_BH: Tensor, local_BH: Tensor) -> Tensor | float:
        return self.fusion_head(torch.cat([global_BH, local_BH], 1)).float().sigmoid() if self.fusion_head else 0.5

    def route(
        self, history: GraphMap, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, GraphMap]:
        if self.config.fusion == "local":
            action_B = pick(F.pad(evidence.layout.candidate_slot_BC, (1, 0)), action_B)
        return super().route(history, evidence, logits_BA, action_B, ends_B)


def _masked(logits: Tensor, allowed: Tensor) -> Tensor:
    return logits.masked_fill(~allowed, -torch.inf)


def _fusion_matrix(map: GraphMapLayout) -> Tensor:
    """Stop takes stop's logit, a candidate its own, and any other place the sum over visited candidates."""
    slot_BC = map.candidate_slot_BC
    slot_M1 = torch.arange(map.step_BM.size(1), device=slot_BC.device)[:, None]
    own_BMC = (slot_M1 == slot_BC[:, None]) & (slot_M1 > 0)
    backtracks_B1C = map.step_BM.gather(1, slot_BC)[:, None] > 0
    shares_BMC = torch.where(own_BMC.any(2, keepdim=True), own_BMC, backtracks_B1C & (slot_M1 > 0))
    return torch.cat([(slot_M1 == 0).expand(len(slot_BC), -1, -1), shares_BMC], 2).float()
