"""Back-door and front-door adjustment. Shapes: B episodes, T packed tokens, Z dictionary entries, H width."""

from typing import cast

import torch
from torch import Tensor, nn

from habitat_sdb.policies.duet.encoders import PanoramaEncoder, TextEncoder
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.layers.packing import Packing, padding_bias
from habitat_sdb.policies.layers.transformer import (
    BERT_EPS,
    PostNorm,
    attention_block,
    normed_projection,
    self_attention,
)

ROBERTA_EPS = 1e-5
_MOST_WORDS = 64


class Dictionary(nn.Module):
    """Confounders and their shares. They are frozen parameters, so that a checkpoint holds them."""

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.entries = nn.Parameter(torch.zeros(capacity, width), requires_grad=False)
        self.shares = nn.Parameter(torch.eye(capacity)[0].clone(), requires_grad=False)

    def fill(self, entries_ZH: Tensor, count_Z: Tensor) -> None:
        """Entries that never occur are left out. With none at all, it stays as it is."""
        if count_Z.any():
            self.entries.zero_()[: len(count_Z)] = entries_ZH
            self.shares.zero_()[: len(count_Z)] = count_Z / count_Z.sum()

    def consult(self, block: PostNorm, tokens_TH: Tensor, packing: Packing) -> Tensor:
        key_value_BZH = block.layer.key_value(self.entries).expand(len(packing.mask_BN), -1, -1)
        return block(tokens_TH, packing, key_value_BZH, padding_bias(self.shares[None] > 0))


class Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.adjusted = nn.Linear(width, 1)
        self.original = nn.Linear(width, 1)

    def forward(self, adjusted_TH: Tensor, original_TH: Tensor) -> Tensor:
        share_T1 = (self.adjusted(adjusted_TH) + self.original(original_TH)).sigmoid()
        return original_TH + share_T1 * (adjusted_TH - original_TH)


class TextDoor(nn.Module):
    def __init__(self, config: GoatConfig, capacity: int) -> None:
        super().__init__()
        self.dictionary = Dictionary(capacity, config.width) if capacity else None
        self.attention = attention_block(config.width, config.heads, config.dropout)
        self.projection = Linear(config.width, config.width)
        self.norm = nn.LayerNorm(config.width, eps=ROBERTA_EPS)

    def forward(self, tokens_TH: Tensor, packing: Packing) -> Tensor:
        consult = self.dictionary.consult if self.dictionary else self_attention
        return self.norm(self.projection(consult(self.attention, tokens_TH, packing)))


class AdjustedText(TextEncoder):
    position_count = 514
    modality_count = 1

    def __init__(self, config: GoatConfig, vocabulary_size: int) -> None:
        super().__init__(config, vocabulary_size)
        self.adjusting = config.adjust
        self.norm.eps = ROBERTA_EPS
        sizes = {"direction": _MOST_WORDS, "landmark": _MOST_WORDS, "front": config.clusters}
        if config.object_width:
            # As in the reference's REVERIE agent: no dictionary of directions, and no front door for the text.
            sizes = {"direction": 0, "landmark": _MOST_WORDS}
        self.doors = nn.ModuleDict({kind: TextDoor(config, size) for kind, size in sizes.items()})
        self.gate = Gate(config.width)
        self.adjusted_norm = nn.LayerNorm(config.width, eps=ROBERTA_EPS)

    def forward(self, ids_BL: Tensor, mask_BL: Tensor) -> Tensor:
        tokens_BLH = super().forward(ids_BL, mask_BL)
        if not self.adjusting:
            return tokens_BLH
        packing = Packing(mask_BL, tokens_BLH.size(2))
        tokens_TH = packing.pack(tokens_BLH)
        adjusted_TH = sum(door(tokens_TH, packing) for door in self.doors.values())
        return packing.unpack(self.adjusted_norm(self.gate(adjusted_TH, tokens_TH)))


class AdjustedPanorama(PanoramaEncoder):
    def __init__(self, config: GoatConfig, feature_width: int) -> None:
        super().__init__(config, feature_width)
        width = config.width
        self.adjusting = config.adjust
        self.dictionary = Dictionary(config.room_types, feature_width)
        self.room = normed_projection(feature_width, width)
        self.after_room = Linear(width, width)
        self.after_view = Linear(width, width)
        self.adjusted_norm = nn.LayerNorm(width, eps=BERT_EPS)
        self.salience = nn.Linear(width, 1)
        self.names = nn.Embedding(config.object_names, width) if config.object_names else None
        if config.object_width:
            self.object_picture = normed_projection(config.object_width, width)
        else:
            del self.kinds, self.norm

    def embed_views(self, features_TD: Tensor) -> Tensor:
        views_TH = self.picture(features_TD)
        if not self.adjusting:
            return views_TH
        expected_H = self.dictionary.shares @ self.room(self.dictionary.entries)
        return self.adjusted_norm(self.after_view(views_TH) + self.after_room(expected_H[None]))

    def embed_objects(self, features_TD: Tensor, box_T4: Tensor) -> Tensor:
        projection, norm = cast(nn.Sequential, self.object_picture)
        if not self.names:
            return norm(projection(features_TD))
        return norm(
            projection(features_TD) + self.names(box_T4[..., 4].long().clamp_max(self.names.num_embeddings - 1))
        )

    def mark_kinds(self, tokens_TH: Tensor, kind_T: Tensor, modality_H: Tensor) -> Tensor:
        return self.norm(tokens_TH + self.kinds(kind_T)) if self.object_picture else tokens_TH

    def summarise(self, tokens_BPH: Tensor, mask_BP: Tensor) -> Tensor:
        return weighted_sum(tokens_BPH, self.salience(tokens_BPH).tanh(), mask_BP)


class FrontDoor(nn.Module):
    def __init__(self, config: GoatConfig) -> None:
        super().__init__()
        self.dictionary = Dictionary(config.clusters, config.width)
        self.own, self.across = (attention_block(config.width, config.heads, config.dropout) for _ in range(2))
        self.norm = nn.LayerNorm(config.width, eps=BERT_EPS)
        self.gate = Gate(config.width)

    def forward(self, tokens_BNH: Tensor, mask_BN: Tensor) -> Tensor:
        packing = Packing(mask_BN, tokens_BNH.size(2))
        tokens_TH = packing.pack(tokens_BNH)
        both_TH = self_attention(self.own, tokens_TH, packing) + self.dictionary.consult(
            self.across, tokens_TH, packing
        )
        return packing.unpack(self.gate(self.norm(both_TH), tokens_TH))


def weighted_sum(tokens_BNH: Tensor, score_BN1: Tensor, mask_BN: Tensor) -> Tensor:
    """Unlike in the reference, padding has no weight."""
    return (score_BN1.float().masked_fill(~mask_BN[..., None], -torch.inf).softmax(1) * tokens_BNH).sum(1)
