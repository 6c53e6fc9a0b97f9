"""GOAT as a Policy. Shapes: B episodes, N local tokens, M gmap nodes, H width."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.schema import Config
from habitat_sdb.data.folder import open_data
from habitat_sdb.policies.base import CrossModal, Evidence, HeadOutput, Instruction, Offer, Role, parameters_of
from habitat_sdb.policies.duet.encoders import Panorama
from habitat_sdb.policies.duet.graph_map import GraphMap, GraphMapLayout
from habitat_sdb.policies.duet.map_policy import GmapTokens
from habitat_sdb.policies.duet.policy import Duet, DuetDetail
from habitat_sdb.policies.goat import checkpoint_adapter
from habitat_sdb.policies.goat.adjustments import (
    ROBERTA_EPS,
    STREAMS,
    AdjustedPanorama,
    AdjustedText,
    Dictionary,
    FrontDoor,
    weighted_sum,
)
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.goat.dictionaries import read_published
from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.stored_names import stored_as
from habitat_sdb.policies.layers.transformer import PostNorm, attention_block, self_attention

_MEMBERS_PER_CLUSTER = 16


class PooledFeatures(NamedTuple):
    """One vector of each stream for a whole episode, from cross-modal feature pooling."""

    text_BH: Tensor
    local_BH: Tensor
    global_BH: Tensor
    fused_BH: Tensor


class CfpHead(nn.Module):
    """One stream of cross-modal feature pooling (CFP)."""

    def __init__(self, config: GoatConfig, attends: bool) -> None:
        super().__init__()
        width = config.width
        self.attention = attention_block(width, config.heads, config.dropout) if attends else None
        self.transform = nn.Sequential(Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=ROBERTA_EPS))
        self.query = nn.Parameter(torch.empty(width, 1).uniform_(-0.1, 0.1))

    def forward(self, tokens_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the stream's pooled vector, and its first token."""
        packing = Packing(mask_BN, tokens_BNH.size(2))
        tokens_TH = packing.pack(tokens_BNH)
        tokens_TH = self_attention(self.attention, tokens_TH, packing) if self.attention else tokens_TH
        tokens_BNH = packing.unpack(self.transform(tokens_TH))
        return weighted_sum(tokens_BNH, tokens_BNH.tanh() @ self.query, mask_BN).tanh(), tokens_BNH[:, 0]


@stored_as(local_front_door="local_door", global_front_door="global_door", cfp_heads="pooling")
class Goat(Duet[Tensor]):
    """DUET with causal adjustments of its inputs. Its memory is one token, made of the last step's outputs."""

    recurrent = True
    text_encoder = AdjustedText
    panorama_encoder = AdjustedPanorama
    config: GoatConfig
    text: AdjustedText
    panorama: AdjustedPanorama

    def __init__(self, config: GoatConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        width = config.width
        self.local_encoder.cross_attention_first = False
        self.global_encoder.cross_attention_first = False
        self.local_front_door = FrontDoor(config)
        self.global_front_door = FrontDoor(config)
        self.poolers = nn.ModuleList(Linear(width, width) for _ in STREAMS)
        self.memory = nn.Sequential(Linear(3 * width, width), nn.LayerNorm(width, eps=ROBERTA_EPS))
        self.cfp_heads = nn.ModuleDict({stream: CfpHead(config, attends=stream != "text") for stream in STREAMS})
        # Some of each cluster's members, from which the front doors' entries are redrawn.
        members = torch.zeros(len(STREAMS), config.clusters, _MEMBERS_PER_CLUSTER, width)
        self.dictionary_members = nn.Parameter(members, requires_grad=False)
        for module in self.modules():
            if isinstance(module, PostNorm):
                module.norm.eps = ROBERTA_EPS
        self.initialise(config.init)

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[GraphMap, Tensor]:
        return self.empty_gmap(seed_B, self.config.width), torch.zeros_like(instruction.tokens_BLH[:, 0])

    def evidence(self, panorama: Panorama, embedding_BMH: Tensor, offer: Offer[GraphMapLayout]) -> Evidence[DuetDetail]:
        """Returns DUET's evidence, with the gmap already adjusted unless it must first take the memory."""
        evidence = super().evidence(panorama, embedding_BMH, offer)
        # A gmap that does not depend on the memory passes its front door once, however often the head is called.
        return evidence if self.object_head else self._adjust_gmap(evidence)

    def run_cross_modal(self, instruction: Instruction, evidence: Evidence[DuetDetail], memory: Tensor) -> CrossModal:
        """Adds the memory token, adjusts the inputs, runs DUET's branches, and pools the next memory from them."""
        if self.object_head:
            # As in the reference, only REVERIE's gmap has a memory node.
            evidence = self._adjust_gmap(_with_memory_node(evidence, memory))
        evidence = self._adjust_panorama(_with_memory_token(evidence, memory))
        streams = self.run_branches(instruction, evidence)
        pooled_streams = zip(self.poolers, (*streams, instruction.tokens_BLH), strict=True)
        pooled = [pooler(tokens[:, 0]).tanh() for pooler, tokens in pooled_streams]
        return CrossModal(streams, evidence, {}, self.memory(torch.cat(pooled, 1)))

    def score_cross_modal(self, cross_modal: CrossModal) -> HeadOutput[Tensor]:
        """Scores as DUET does, and leaves out the memory node, which is no action."""
        output = super().score_cross_modal(cross_modal)
        return output._replace(logits_BA=output.logits_BA[..., :-1]) if self.object_head else output

    def _adjust_gmap(self, evidence: Evidence[DuetDetail]) -> Evidence[DuetDetail]:
        if not self.panorama.adjusting:
            return evidence
        gmap = evidence.detail.gmap
        adjusted = gmap._replace(tokens_BMH=self.global_front_door(gmap.tokens_BMH, gmap.mask_BM))
        return evidence._replace(detail=evidence.detail._replace(gmap=adjusted))

    def _adjust_panorama(self, evidence: Evidence[DuetDetail]) -> Evidence[DuetDetail]:
        if not self.panorama.adjusting:
            return evidence
        return evidence._replace(tokens_BNH=self.local_front_door(evidence.tokens_BNH, evidence.mask_BN))

    def pool(self, instruction: Instruction, evidence: Evidence[DuetDetail]) -> PooledFeatures:
        """Pools the text and each branch's input into a vector, and fuses those of the two branches."""
        gmap = evidence.detail.gmap
        local_BH, local_stop_BH = self.cfp_heads["local"](evidence.tokens_BNH, evidence.mask_BN)
        global_BH, global_stop_BH = self.cfp_heads["global"](gmap.tokens_BMH, gmap.mask_BM)
        fused_BH = local_BH + self.fusion_weight(global_stop_BH, local_stop_BH) * (global_BH - local_BH)
        text_BH, _ = self.cfp_heads["text"](instruction.tokens_BLH, instruction.mask_BL)
        return PooledFeatures(text_BH, local_BH, global_BH, fused_BH)

    @property
    def dictionaries(self) -> dict[str, Dictionary]:
        """The back doors' dictionaries (room, direction, landmark) and the front doors' (one for each of STREAMS)."""
        found = {
            "room": self.panorama.dictionary,
            "local": self.local_front_door.dictionary,
            "global": self.global_front_door.dictionary,
        }
        for kind, adjustment in self.text.adjustments.items():
            if isinstance(adjustment.dictionary, Dictionary):
                found["text" if kind == "front" else kind] = adjustment.dictionary
        return found

    @contextmanager
    def unadjusted(self) -> Iterator[None]:
        """Switches the causal adjustments off within the block, as they are in pretraining."""
        self.text.adjusting = self.panorama.adjusting = False
        try:
            yield
        finally:
            self.text.adjusting = self.panorama.adjusting = self.config.adjust

    def load_language_model(self, network: nn.Module) -> None:
        """Loads RoBERTa or METER, as `policy.bert` names, into this policy or into a wrapper around it."""
        if self.config.bert:
            checkpoint_adapter.load_roberta_or_meter(network, self.config.bert)

    def before_training(self, config: Config) -> None:
        """Reads any dictionary files. A federation cannot build the others, so it is refused if any is empty."""
        read_published(self, open_data(config.data, config.benchmark.name), config.seed)
        empty = [kind for kind, dictionary in self.dictionaries.items() if dictionary.is_empty]
        if empty and self.config.adjust and config.is_federated:
            raise UserError(
                f"GOAT's dictionaries ({', '.join(empty)}) are empty, and building them would pool the clients' data. "
                "Give train.init=A_FINE_TUNED_GOAT, or policy.image_dictionary, policy.text_dictionary and "
                "policy.front_dictionary, or set policy.adjust=false."
            )

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return super().parameter_groups() | {
            "text_adjustment": parameters_of(self.text.adjustments, self.text.gate, self.text.adjusted_norm),
            "front_doors": parameters_of(self.local_front_door, self.global_front_door),
            "memory": parameters_of(self.poolers, self.memory),
            "pooling": [*self.cfp_heads.parameters(), self.dictionary_members],
        }

    def federated_roles(self) -> dict[str, Role]:
        """Keeps the CFP heads local, since no navigation loss reaches them."""
        return super().federated_roles() | {"pooling": "local"}


def _with_memory_token(evidence: Evidence[DuetDetail], memory_BH: Tensor) -> Evidence[DuetDetail]:
    """Inserts the memory, at the stop token's position, between the views and the objects."""
    views = evidence.mask_BN.size(1) - evidence.detail.object_mask_BO.size(1)
    views_BNH, objects_BOH = evidence.tokens_BNH.tensor_split([views], 1)
    view_mask_BN, object_mask_BO = evidence.mask_BN.tensor_split([views], 1)
    memory_B1H = views_BNH[:, :1] + memory_BH[:, None]
    return evidence._replace(
        tokens_BNH=torch.cat([views_BNH, memory_B1H, objects_BOH], 1),
        mask_BN=torch.cat([F.pad(view_mask_BN, (0, 1), value=True), object_mask_BO], 1),
    )


def _with_memory_node(evidence: Evidence[DuetDetail], memory_BH: Tensor) -> Evidence[DuetDetail]:
    """Appends the memory to the gmap as one more node, which lies where stop does and cannot be chosen."""
    detail = evidence.detail
    gmap = detail.gmap
    nodes = gmap.mask_BM.size(1)
    index_M = torch.arange(nodes + 1, device=memory_BH.device) % nodes
    extended = GmapTokens(
        tokens_BMH=torch.cat([gmap.tokens_BMH, gmap.tokens_BMH[:, :1] + memory_BH[:, None]], 1),
        mask_BM=F.pad(gmap.mask_BM, (0, 1), value=True),
        bias_B1MM=gmap.bias_B1MM[:, :, index_M][..., index_M],
    )
    return evidence._replace(
        action_viewpoint_BA=evidence.action_viewpoint_BA[:, index_M],
        detail=detail._replace(gmap=extended, fusion_BM1C=detail.fusion_BM1C[:, index_M]),
    )
