"""GOAT as a Policy. Shapes: B episodes, N tokens, H width."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.policies.base import OBJECT_LOGITS, Evidence, HeadOutput, Instruction, Offer, Role
from habitat_sdb.policies.duet.graph_map import GraphMap
from habitat_sdb.policies.duet.map_policy import grouped
from habitat_sdb.policies.duet.policy import Duet, Panorama
from habitat_sdb.policies.goat.adjustments import (
    ROBERTA_EPS,
    AdjustedPanorama,
    AdjustedText,
    Dictionary,
    FrontDoor,
    weighted_sum,
)
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import PostNorm, attention_block, self_attention

STREAMS = ("text", "local", "global")
_MEMBERS = 16


class Pooler(nn.Module):
    """One stream of cross-modal feature pooling (CFP)."""

    def __init__(self, config: GoatConfig, attends: bool) -> None:
        super().__init__()
        width = config.width
        self.attention = attention_block(width, config.heads, config.dropout) if attends else None
        self.transform = nn.Sequential(Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=ROBERTA_EPS))
        self.query = nn.Parameter(torch.empty(width, 1).uniform_(-0.1, 0.1))

    def forward(self, tokens_BNH: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled vector, and the first token."""
        packing = Packing(mask_BN, tokens_BNH.size(2))
        tokens_TH = packing.pack(tokens_BNH)
        tokens_TH = self_attention(self.attention, tokens_TH, packing) if self.attention else tokens_TH
        tokens_BNH = packing.unpack(self.transform(tokens_TH))
        return weighted_sum(tokens_BNH, tokens_BNH.tanh() @ self.query, mask_BN).tanh(), tokens_BNH[:, 0]


class Goat(Duet):
    recurrent = True
    text_encoder = AdjustedText
    panorama_encoder = AdjustedPanorama
    config: GoatConfig
    text: AdjustedText
    panorama: AdjustedPanorama

    def __init__(self, config: GoatConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        width = config.width
        self.local_encoder.reads_first = self.global_encoder.reads_first = False
        self.local_door = FrontDoor(config)
        self.global_door = FrontDoor(config)
        self.poolers = nn.ModuleList(Linear(width, width) for _ in STREAMS)
        self.memory = nn.Sequential(Linear(3 * width, width), nn.LayerNorm(width, eps=ROBERTA_EPS))
        self.pooling = nn.ModuleDict({stream: Pooler(config, stream != "text") for stream in STREAMS})
        # Some of each cluster's members, from which the front doors' entries are redrawn.
        self.dictionary_members = nn.Parameter(torch.zeros(len(STREAMS), config.clusters, _MEMBERS, width), False)
        for module in self.modules():
            if isinstance(module, PostNorm):
                module.norm.eps = ROBERTA_EPS
        self.initialise(config.init)

    @property
    def dictionaries(self) -> dict[str, Dictionary]:
        doors: dict[str, Any] = {"room": self.panorama, "local": self.local_door, "global": self.global_door}
        doors |= {"text" if kind == "front" else kind: door for kind, door in self.text.doors.items()}
        return {kind: door.dictionary for kind, door in doors.items() if door.dictionary}

    @contextmanager
    def unadjusted(self) -> Iterator[None]:
        """As in pretraining."""
        self.text.adjusting = self.panorama.adjusting = False
        try:
            yield
        finally:
            self.text.adjusting = self.panorama.adjusting = self.config.adjust

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        own = grouped(
            {
                "text_adjustment": [self.text.doors, self.text.gate, self.text.adjusted_norm],
                "front_doors": [self.local_door, self.global_door],
                "memory": [self.poolers, self.memory],
                "pooling": [self.pooling],
            }
        )
        own["pooling"].append(self.dictionary_members)
        return super().parameter_groups() | own

    def federated_roles(self) -> dict[str, Role]:
        """No navigation loss reaches the pooling heads."""
        return super().federated_roles() | {"pooling": "local"}

    def begin(self, instruction: Instruction, seed_B: Tensor) -> tuple[GraphMap, Any]:
        return super().begin(instruction, seed_B)[0], torch.zeros_like(instruction.tokens_BLH[:, 0])

    def evidence(self, panorama: Panorama, embedding_BMH: Tensor, offer: Offer) -> Evidence:
        evidence = super().evidence(panorama, embedding_BMH, offer)
        # A map that does not depend on the memory passes its front door once, however often the head is called.
        return evidence if self.object_head else self._through_global_door(evidence)

    def _through_global_door(self, evidence: Evidence) -> Evidence:
        if not self.panorama.adjusting:
            return evidence
        slots = evidence.action_viewpoint_BA.size(1)
        places_BMH = self.global_door(evidence.tokens_BNH[:, -slots:], evidence.mask_BN[:, -slots:])
        return evidence._replace(tokens_BNH=torch.cat([evidence.tokens_BNH[:, :-slots], places_BMH], 1))

    def _with_global_memory(self, evidence: Evidence, memory_BH: Tensor) -> Evidence:
        """One more slot, which lies where stop does and cannot be chosen."""
        layout = evidence.detail
        slots = evidence.action_viewpoint_BA.size(1)
        slot_M = torch.arange(slots + 1, device=memory_BH.device) % slots
        return Evidence(
            torch.cat([evidence.tokens_BNH, (evidence.tokens_BNH[:, -slots] + memory_BH)[:, None]], 1),
            F.pad(evidence.mask_BN, (0, 1), value=True),
            evidence.action_viewpoint_BA[:, slot_M],
            layout._replace(
                global_bias_B1MM=layout.global_bias_B1MM[:, :, slot_M][..., slot_M],
                fusion_BM1C=layout.fusion_BM1C[:, slot_M],
            ),
        )

    def head(self, instruction: Instruction, evidence: Evidence, memory: Any) -> HeadOutput:
        """The memory token stands between views and objects. As in the reference, only REVERIE's map also reads it."""
        actions = evidence.action_viewpoint_BA.size(1)
        if self.object_head:
            evidence = self._through_global_door(self._with_global_memory(evidence, memory))
        tokens_BNH = evidence.tokens_BNH
        mask_BN = evidence.mask_BN
        slots = evidence.action_viewpoint_BA.size(1)
        views = mask_BN.size(1) - slots - evidence.detail.object_mask_BO.size(1)
        remembered_B1H = tokens_BNH[:, :1] + memory[:, None]
        local_BNH = torch.cat([tokens_BNH[:, :views], remembered_B1H, tokens_BNH[:, views:-slots]], 1)
        mask_BN = torch.cat([F.pad(mask_BN[:, :views], (0, 1), value=True), mask_BN[:, views:]], 1)
        if self.panorama.adjusting:
            local_BNH = self.local_door(local_BNH, mask_BN[:, :-slots])
        tokens_BNH = torch.cat([local_BNH, tokens_BNH[:, -slots:]], 1)
        branches = self.branches(instruction, evidence._replace(tokens_BNH=tokens_BNH, mask_BN=mask_BN))
        firsts = branches.global_stop_BH, branches.local_BNH[:, 0], instruction.tokens_BLH[:, 0]
        pooled = [pooler(first).tanh() for pooler, first in zip(self.poolers, firsts, strict=True)]
        extras = {OBJECT_LOGITS: branches.object_BO} if self.object_head else {}
        return HeadOutput(branches.fused_BA[:, :actions], extras, self.memory(torch.cat(pooled, 1)))

    def pool(self, instruction: Instruction, evidence: Evidence) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A (B, H) vector for each of STREAMS, and the blend of the local and the global one."""
        slots = evidence.detail.fusion_BM1C.size(1)
        (local_BH, local_first), (global_BH, global_first) = (
            self.pooling[stream](evidence.tokens_BNH[:, span], evidence.mask_BN[:, span])
            for stream, span in (("local", slice(-slots)), ("global", slice(-slots, None)))
        )
        blend_BH = local_BH + self.global_share(global_first, local_first) * (global_BH - local_BH)
        return self.pooling["text"](*instruction[:2])[0], local_BH, global_BH, blend_BH
