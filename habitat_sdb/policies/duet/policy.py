"""DUET as a Policy. Shapes: B episodes, M gmap nodes, N local tokens, C candidates, O objects, A actions, H width."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import pick
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import (
    EMPTY,
    OBJECT_LOGITS,
    CrossModal,
    Evidence,
    HeadOutput,
    Instruction,
    MemoryT,
    Offer,
    Role,
    neighbour_actions,
    parameters_of,
)
from habitat_sdb.policies.duet import checkpoint_adapter, graph_map
from habitat_sdb.policies.duet.config import DuetConfig
from habitat_sdb.policies.duet.encoders import (
    CrossEncoder,
    KeyValueCache,
    Panorama,
    PanoramaEncoder,
    TextEncoder,
    scoring_head,
)
from habitat_sdb.policies.duet.graph_map import GraphMap, GraphMapLayout
from habitat_sdb.policies.duet.map_policy import (
    GmapTokens,
    MapPolicy,
    action_mask,
    local_positions,
    masked_logits,
    offer_nodes,
    with_stop,
)
from habitat_sdb.policies.layers.packing import Packing, padding_bias
from habitat_sdb.policies.layers.transformer import normed_projection
from habitat_sdb.policies.steps import Steps

_EVEN_WEIGHT = 0.5


class TextCache(NamedTuple):
    """An instruction's keys and values for each branch's cross-attention. A branch that never runs has none."""

    local_branch: KeyValueCache
    global_branch: KeyValueCache


class DuetDetail(NamedTuple):
    """What the head reads beside the evidence's own tokens, which are the local branch's: stop, views and objects."""

    gmap: GmapTokens
    candidate_index_BC: Tensor  # each candidate's node in the gmap
    fusion_BM1C: Tensor  # which local logits (stop, then the candidates) are added to each node's
    object_mask_BO: Tensor  # the mask of the last local tokens


class Branches(NamedTuple):
    """The outputs of the two branches. Logits are -inf where masked."""

    fused_logits_BM: Tensor
    global_logits_BM: Tensor
    local_logits_B1C: Tensor
    global_BMH: Tensor
    local_BNH: Tensor


class Duet(MapPolicy[GraphMap, DuetDetail, MemoryT]):
    """The dual-scale graph transformer. It fuses a global branch over the gmap with a local one over the panorama."""

    replayable = True
    recurrent = False
    text_encoder: type[TextEncoder] = TextEncoder
    panorama_encoder: type[PanoramaEncoder] = PanoramaEncoder

    def __init__(self, config: DuetConfig, vocabulary_size: int, feature_width: int) -> None:
        width = config.width
        super().__init__(config, width)
        self.config = config
        self.cross_modal_width = None if config.fusion in ("local", "global") else width
        self.text = self.text_encoder(config, vocabulary_size)
        self.panorama = self.panorama_encoder(config, feature_width)
        self.local_position = normed_projection(14, width)
        self.local_encoder = CrossEncoder(config, width)
        self.local_head = scoring_head(width, width)
        self.fusion_head = scoring_head(2 * width, width) if config.fusion == "dynamic" else None
        self.object_head = scoring_head(width, width) if config.object_width else None
        self.initialise(config.init)

    def encode_instruction(self, ids_BL: Tensor, mask_BL: Tensor) -> Instruction:
        return Instruction(self.text(ids_BL, mask_BL), mask_BL)

    def prepare(self, instruction: Instruction) -> Instruction[TextCache]:
        """Adds the keys and values that each branch's cross-attention reads."""
        packing = Packing(instruction.mask_BL, self.config.width)
        text_TH = packing.pack(instruction.tokens_BLH)
        runs_local = self.config.fusion != "global" or self.object_head is not None
        runs_global = self.config.fusion != "local"
        cache = TextCache(
            self.local_encoder.keys_and_values(text_TH, packing) if runs_local else (),
            self.global_encoder.keys_and_values(text_TH, packing) if runs_global else (),
        )
        return instruction._replace(detail=cache)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[GraphMap, MemoryT]:
        return self.empty_gmap(seed_B, self.config.width), EMPTY

    def encode_evidence(self, observation: Observation, history: GraphMap) -> tuple[Evidence[DuetDetail], GraphMap]:
        """Adds the viewpoint to the gmap, encodes its panorama, and updates the nodes' embeddings with that."""
        offer, gmap = self.offer_actions(observation, history)
        panorama, summary_BH, candidates_BCH = self._encode_panorama(observation)
        gmap = graph_map.update_node_embeddings(gmap, offer.layout.candidate_index_BC, summary_BH, candidates_BCH)
        return self.evidence(panorama, gmap.embedding_BMH, offer), gmap

    def _encode_panorama(self, observation: Observation) -> tuple[Panorama, Tensor, Tensor]:
        """Returns the panorama's tokens, and the gmap's embeddings of the whole panorama and of each candidate."""
        panorama = self.panorama(observation, self.text.token_types.weight[-1])
        summary_BH = self.panorama.summarise(panorama.tokens_BPH, panorama.mask_BP)
        return panorama, summary_BH, panorama.tokens_BPH[:, : observation.candidate_view_BC.size(1)]

    def evidence(self, panorama: Panorama, embedding_BMH: Tensor, offer: Offer[GraphMapLayout]) -> Evidence[DuetDetail]:
        """Returns both branches' inputs. The local branch's are a stop token and the panorama's, with positions."""
        layout = offer.layout
        index_BC = layout.candidate_index_BC
        index_BN = F.pad(index_BC, (1, panorama.mask_BP.size(1) - index_BC.size(1)))
        position_BNH = self.local_position(local_positions(layout.position_BM7, index_BN))
        local_BNH = F.pad(panorama.tokens_BPH, (0, 0, 1, 0)) + position_BNH
        gmap = self.gmap_tokens(embedding_BMH, layout)
        return Evidence(
            tokens_BNH=local_BNH.float(),
            mask_BN=F.pad(panorama.mask_BP, (1, 0), value=True),
            action_viewpoint_BA=offer.action_viewpoint_BA,
            detail=DuetDetail(gmap, index_BC, _fusion_matrix(layout), panorama.object_mask_BO),
            layout=layout,
        )

    def head(self, instruction: Instruction, evidence: Evidence[DuetDetail], memory: MemoryT) -> HeadOutput[MemoryT]:
        if self.config.fusion in ("local", "global"):
            return self._single_branch_head(instruction, evidence)
        return self.score_cross_modal(self.run_cross_modal(instruction, evidence, memory))

    def run_cross_modal(self, instruction: Instruction, evidence: Evidence[DuetDetail], memory: MemoryT) -> CrossModal:
        return CrossModal(self.run_branches(instruction, evidence), evidence, {})

    def score_cross_modal(self, cross_modal: CrossModal) -> HeadOutput[MemoryT]:
        global_BMH, local_BNH = cross_modal.streams
        branches = self.fuse(global_BMH, local_BNH, cross_modal.evidence)
        extras = self.object_extras(local_BNH, cross_modal.evidence)
        return HeadOutput(branches.fused_logits_BM, extras, cross_modal.memory)

    def branches(
        self, instruction: Instruction, evidence: Evidence[DuetDetail], every_local_token: bool = False
    ) -> Branches:
        """Runs both branches, and fuses their logits. Only scored tokens have outputs, unless `every_local_token`."""
        return self.fuse(*self.run_branches(instruction, evidence, every_local_token), evidence)

    def run_branches(
        self, instruction: Instruction, evidence: Evidence[DuetDetail], every_local_token: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns the outputs of the coarse-scale and the fine-scale cross-modal encoders."""
        text: TextCache = instruction.detail or self.prepare(instruction).detail
        text_bias = padding_bias(instruction.mask_BL)
        output_mask = evidence.mask_BN if every_local_token else self._scored_tokens(evidence)
        local_BNH = self.local_branch(evidence, text.local_branch, text_bias, output_mask)
        action_BM = action_mask(evidence.action_viewpoint_BA)
        return self.global_branch(evidence.detail.gmap, text.global_branch, text_bias, action_BM), local_BNH

    def fuse(self, global_BMH: Tensor, local_BNH: Tensor, evidence: Evidence[DuetDetail]) -> Branches:
        """Dynamic fusion: the stop tokens weigh the branches, and the local logits are added to their nodes'."""
        global_action_BM = action_mask(evidence.action_viewpoint_BA)
        local_action_B1C = _local_action_mask(evidence)
        weight_B1 = self.fusion_weight(global_BMH[..., 0, :], local_BNH[..., 0, :])
        local_B1C = _scores(self.local_head, local_BNH[..., : local_action_B1C.size(1), :]) * (1 - weight_B1)
        global_BM = _scores(self.global_head, global_BMH) * weight_B1
        fused_BM = global_BM + (evidence.detail.fusion_BM1C * local_B1C[..., None, :]).sum(-1)
        return Branches(
            fused_logits_BM=masked_logits(fused_BM, global_action_BM),
            global_logits_BM=masked_logits(global_BM, global_action_BM),
            local_logits_B1C=masked_logits(local_B1C, local_action_B1C),
            global_BMH=global_BMH,
            local_BNH=local_BNH,
        )

    def local_branch(
        self, evidence: Evidence[DuetDetail], text: KeyValueCache, text_bias: Tensor, output_mask_BQ: Tensor
    ) -> Tensor:
        """Runs the fine-scale encoder over the panorama, and returns the outputs of the tokens that the mask marks."""
        bias = padding_bias(evidence.mask_BN)
        return self.local_encoder(evidence.tokens_BNH, evidence.mask_BN, bias, text, text_bias, output_mask_BQ)

    def fusion_weight(self, global_stop_BH: Tensor, local_stop_BH: Tensor) -> Tensor | float:
        """Returns the global branch's weight, (B, 1). Without dynamic fusion it is a half."""
        if not self.fusion_head:
            return _EVEN_WEIGHT
        return self.fusion_head(torch.cat([global_stop_BH, local_stop_BH], -1)).float().sigmoid()

    def object_extras(self, local_BNH: Tensor, evidence: Evidence[DuetDetail]) -> dict[str, Tensor]:
        """Returns the object grounding logits as a head's extras, or no extras if there are no objects."""
        if not self.object_head:
            return {}
        mask_BO = evidence.detail.object_mask_BO
        objects_BOH = local_BNH[..., -mask_BO.size(1) :, :]
        return {OBJECT_LOGITS: masked_logits(_scores(self.object_head, objects_BOH), mask_BO)}

    def _scored_tokens(self, evidence: Evidence[DuetDetail]) -> Tensor:
        """Returns the mask of the local tokens that get a logit: stop, the candidates and any objects."""
        local_action_B1C = _local_action_mask(evidence)
        if not self.object_head:
            return local_action_B1C
        mask_BO = evidence.detail.object_mask_BO
        other_views = evidence.mask_BN.size(1) - local_action_B1C.size(1) - mask_BO.size(1)
        return torch.cat([F.pad(local_action_B1C, (0, other_views)), mask_BO], 1)

    def _single_branch_head(self, instruction: Instruction, evidence: Evidence[DuetDetail]) -> HeadOutput[MemoryT]:
        """The paper's ablations, fusion=local and fusion=global. Objects are grounded by the local branch in both."""
        text: TextCache = instruction.detail or self.prepare(instruction).detail
        text_bias = padding_bias(instruction.mask_BL)
        action_BA = action_mask(evidence.action_viewpoint_BA)
        extras = {}
        if text.local_branch:
            local_BNH = self.local_branch(evidence, text.local_branch, text_bias, self._scored_tokens(evidence))
            extras = self.object_extras(local_BNH, evidence)
        if self.config.fusion == "local":
            logits_BA = _scores(self.local_head, local_BNH[:, : action_BA.size(1)])
        else:
            global_BMH = self.global_branch(evidence.detail.gmap, text.global_branch, text_bias, action_BA)
            logits_BA = _scores(self.global_head, global_BMH)
        # The reference halves a lone branch's logits too.
        return HeadOutput(masked_logits(logits_BA * _EVEN_WEIGHT, action_BA), extras)

    def offer_actions(self, observation: Observation, history: GraphMap) -> tuple[Offer[GraphMapLayout], GraphMap]:
        """Offers the unvisited nodes. With fusion=local it offers the neighbours, until no node is left unvisited."""
        offer, gmap = offer_nodes(observation, history)
        if self.config.fusion == "local":
            explored_B1 = (offer.action_viewpoint_BA == NO_VIEWPOINT).all(1, keepdim=True)
            offer = Offer(neighbour_actions(observation).masked_fill(explored_B1, NO_VIEWPOINT), offer.layout)
        return offer, gmap

    def route(
        self, history: GraphMap, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, GraphMap]:
        if self.config.fusion == "local":
            action_B = pick(F.pad(evidence.layout.candidate_index_BC, (1, 0)), action_B)
        # A route on the map passes only through visited nodes, so it has at most a hop for each step.
        return graph_map.route_or_backtrack(history, action_B, logits_BA, ends_B, self.max_steps)

    def empty_history(self, seed_B: Tensor) -> GraphMap:
        return self.empty_gmap(seed_B, width=0)

    def overflowed(self, history: GraphMap) -> Tensor:
        return history.viewpoint_BM[:, -1] != NO_VIEWPOINT

    def evidence_tokens(self, evidence: Evidence[DuetDetail]) -> Tensor:
        """Returns the local tokens and then the gmap's."""
        return torch.cat([evidence.tokens_BNH, evidence.detail.gmap.tokens_BMH], 1)

    def evidence_mask(self, evidence: Evidence[DuetDetail]) -> Tensor:
        return torch.cat([evidence.mask_BN, evidence.detail.gmap.mask_BM], 1)

    def encode_steps(self, observation: Observation, offer: Offer, steps: Steps) -> Evidence[DuetDetail]:
        panorama, embedding_DMH = self.embed_steps(observation, offer, steps)
        return self.evidence(panorama, embedding_DMH, offer)

    def embed_steps(self, observation: Observation, offer: Offer, steps: Steps) -> tuple[Panorama, Tensor]:
        """Returns each decision's encoded panorama, and the embeddings of its gmap's nodes."""
        panorama, summary_DH, candidates_DCH = self._encode_panorama(observation)
        return panorama, graph_map.node_embeddings_of_steps(offer.layout, summary_DH, candidates_DCH, steps)

    def load_pretrained(self) -> None:
        self.load_language_model(self)

    def load_language_model(self, network: nn.Module) -> None:
        """Loads the model that `policy.bert` names, if any, into this policy or into a wrapper around it."""
        if self.config.bert:
            checkpoint_adapter.load_bert_or_lxmert(network, self.config.bert)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        text = self.text
        return {
            "text": parameters_of(text.words, text.positions, text.token_types, text.norm, text.layers[:-1]),
            "projection": parameters_of(text.layers[-1:]),
            "panorama": parameters_of(self.panorama),
            "local": parameters_of(self.local_position, self.local_encoder),
            "global": self.global_parameters(),
            "heads": parameters_of(self.local_head, self.global_head, self.fusion_head, self.object_head),
        }

    def federated_roles(self) -> dict[str, Role]:
        return {"text": "shared", "projection": "fused"}


def _scores(head: nn.Module, tokens_BNH: Tensor) -> Tensor:
    return head(tokens_BNH)[..., 0].float()


def _local_action_mask(evidence: Evidence[DuetDetail]) -> Tensor:
    """Returns the mask of the local branch's actions: stop, and then the candidates."""
    return with_stop(F.pad(evidence.detail.candidate_index_BC, (1, 0)) > 0)


def _fusion_matrix(layout: GraphMapLayout) -> Tensor:
    """Returns which local logits each node takes, (B, M, 1 + C).

    Stop takes stop's and a candidate takes its own. Any other node is reached by backtracking, so it takes the sum
    over the visited candidates.
    """
    index_BC = layout.candidate_index_BC
    index_M1 = torch.arange(layout.step_BM.size(1), device=index_BC.device)[:, None]
    own_BMC = (index_M1 == index_BC[:, None]) & (index_M1 > 0)
    visited_B1C = layout.step_BM.gather(1, index_BC)[:, None] > 0
    taken_BMC = torch.where(own_BMC.any(2, keepdim=True), own_BMC, visited_B1C & (index_M1 > 0))
    return torch.cat([(index_M1 == 0).expand(len(index_BC), -1, -1), taken_BMC], 2).float()
