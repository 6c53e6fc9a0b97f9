"""GOAT's back-door (BACL) and front-door (FACL) adjustments. Shapes: B episodes, T tokens, Z entries, H width."""

from typing import cast

import torch
from torch import Tensor, nn

from habitat_sdb.policies.duet.encoders import PanoramaEncoder, TextEncoder
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.layers.packing import Packing, padding_bias
from habitat_sdb.policies.layers.stored_names import stored_as
from habitat_sdb.policies.layers.transformer import (
    BERT_EPS,
    PostNorm,
    attention_block,
    normed_projection,
    self_attention,
)

ROBERTA_EPS = 1e-5
# The three kinds of features that the front doors adjust, in the order of the reference's files.
STREAMS = ("text", "local", "global")
_MAX_WORDS = 64


@stored_as(prior="shares")
class Dictionary(nn.Module):
    """A confounder dictionary with its prior P(z). Both are frozen parameters, so that a checkpoint holds them."""

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.entries = nn.Parameter(torch.zeros(capacity, width), requires_grad=False)
        self.prior = nn.Parameter(torch.eye(capacity)[0].clone(), requires_grad=False)

    def fill(self, entries_ZH: Tensor, count_Z: Tensor) -> None:
        """Stores entries and how often each occurs. One that never occurs is masked. If none does, nothing changes."""
        if count_Z.any():
            self.entries.zero_()[: len(count_Z)] = entries_ZH
            self.prior.zero_()[: len(count_Z)] = count_Z / count_Z.sum()

    @property
    def is_empty(self) -> bool:
        """Whether it has never been filled."""
        return not self.entries.any()

    def cross_attention(self, block: PostNorm, tokens_TH: Tensor, packing: Packing) -> Tensor:
        """Runs an attention block with the tokens as its queries and the entries as its keys and values."""
        key_value_BZH = block.layer.key_value(self.entries).expand(len(packing.mask_BN), -1, -1)
        return block(tokens_TH, packing, key_value_BZH, padding_bias(self.prior[None] > 0))


class Gate(nn.Module):
    """Mixes each adjusted token with its original, by a learned weight."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.adjusted = nn.Linear(width, 1)
        self.original = nn.Linear(width, 1)

    def forward(self, adjusted_TH: Tensor, original_TH: Tensor) -> Tensor:
        weight_T1 = (self.adjusted(adjusted_TH) + self.original(original_TH)).sigmoid()
        return original_TH + weight_T1 * (adjusted_TH - original_TH)


class TextAdjustment(nn.Module):
    """The instruction's attention to one dictionary, or to itself where there is none."""

    def __init__(self, config: GoatConfig, capacity: int) -> None:
        super().__init__()
        self.dictionary = Dictionary(capacity, config.width) if capacity else None
        self.attention = attention_block(config.width, config.heads, config.dropout)
        self.projection = Linear(config.width, config.width)
        self.norm = nn.LayerNorm(config.width, eps=ROBERTA_EPS)

    def forward(self, tokens_TH: Tensor, packing: Packing) -> Tensor:
        attend = self.dictionary.cross_attention if self.dictionary else self_attention
        return self.norm(self.projection(attend(self.attention, tokens_TH, packing)))


@stored_as(adjustments="doors")
class AdjustedText(TextEncoder):
    """RoBERTa's first layers, then BACL over direction and landmark words and FACL over instruction features."""

    position_count = 514
    token_type_count = 1

    def __init__(self, config: GoatConfig, vocabulary_size: int) -> None:
        super().__init__(config, vocabulary_size)
        self.adjusting = config.adjust
        self.norm.eps = ROBERTA_EPS
        sizes = {"direction": _MAX_WORDS, "landmark": _MAX_WORDS, "front": config.clusters}
        if config.object_width:
            # As in the reference's REVERIE agent: no dictionary of directions, and no front door for the text.
            sizes = {"direction": 0, "landmark": _MAX_WORDS}
        self.adjustments = nn.ModuleDict({kind: TextAdjustment(config, size) for kind, size in sizes.items()})
        self.gate = Gate(config.width)
        self.adjusted_norm = nn.LayerNorm(config.width, eps=ROBERTA_EPS)

    def forward(self, ids_BL: Tensor, mask_BL: Tensor) -> Tensor:
        tokens_BLH = super().forward(ids_BL, mask_BL)
        if not self.adjusting:
            return tokens_BLH
        packing = Packing(mask_BL, tokens_BLH.size(2))
        tokens_TH = packing.pack(tokens_BLH)
        adjusted_TH = sum(adjust(tokens_TH, packing) for adjust in self.adjustments.values())
        return packing.unpack(self.adjusted_norm(self.gate(adjusted_TH, tokens_TH)))


@stored_as(room_output="after_room", view_output="after_view", pooling_score="salience", object_names="names")
class AdjustedPanorama(PanoramaEncoder):
    """DUET's panorama encoder with BACL over room types, objects' names, and adaptive pooling."""

    def __init__(self, config: GoatConfig, feature_width: int) -> None:
        super().__init__(config, feature_width)
        width = config.width
        self.adjusting = config.adjust
        self.dictionary = Dictionary(config.room_types, feature_width)
        self.room = normed_projection(feature_width, width)
        self.room_output = Linear(width, width)
        self.view_output = Linear(width, width)
        self.adjusted_norm = nn.LayerNorm(width, eps=BERT_EPS)
        self.pooling_score = nn.Linear(width, 1)
        self.object_names = nn.Embedding(config.object_names, width) if config.object_names else None
        if config.object_width:
            self.object_picture = normed_projection(config.object_width, width)
        else:
            del self.kinds
            del self.norm

    def embed_views(self, features_TD: Tensor) -> Tensor:
        views_TH = self.picture(features_TD)
        if not self.adjusting:
            return views_TH
        expected_H = self.dictionary.prior @ self.room(self.dictionary.entries)
        return self.adjusted_norm(self.view_output(views_TH) + self.room_output(expected_H[None]))

    def embed_objects(self, features_TD: Tensor, box_T4: Tensor) -> Tensor:
        projection, norm = cast(nn.Sequential, self.object_picture)
        if not self.object_names:
            return norm(projection(features_TD))
        name_T = box_T4[..., 4].long().clamp_max(self.object_names.num_embeddings - 1)
        return norm(projection(features_TD) + self.object_names(name_T))

    def add_types(self, tokens_TH: Tensor, kind_T: Tensor, token_type_H: Tensor) -> Tensor:
        return self.norm(tokens_TH + self.kinds(kind_T)) if self.object_picture else tokens_TH

    def summarise(self, tokens_BPH: Tensor, mask_BP: Tensor) -> Tensor:
        return weighted_sum(tokens_BPH, self.pooling_score(tokens_BPH).tanh(), mask_BP)


@stored_as(self_attention="own", cross_attention="across")
class FrontDoor(nn.Module):
    """FACL for a branch's input: the tokens attend to each other and to a dictionary of other episodes' features."""

    def __init__(self, config: GoatConfig) -> None:
        super().__init__()
        self.dictionary = Dictionary(config.clusters, config.width)
        self.self_attention = attention_block(config.width, config.heads, config.dropout)
        self.cross_attention = attention_block(config.width, config.heads, config.dropout)
        self.norm = nn.LayerNorm(config.width, eps=BERT_EPS)
        self.gate = Gate(config.width)

    def forward(self, tokens_BNH: Tensor, mask_BN: Tensor) -> Tensor:
        packing = Packing(mask_BN, tokens_BNH.size(2))
        tokens_TH = packing.pack(tokens_BNH)
        in_sample_TH = self_attention(self.self_attention, tokens_TH, packing)
        cross_sample_TH = self.dictionary.cross_attention(self.cross_attention, tokens_TH, packing)
        return packing.unpack(self.gate(self.norm(in_sample_TH + cross_sample_TH), tokens_TH))


def weighted_sum(tokens_BNH: Tensor, score_BN1: Tensor, mask_BN: Tensor) -> Tensor:
    """Returns the tokens' mean under the softmax of their scores. Unlike in the reference, padding has no weight."""
    return (score_BN1.float().masked_fill(~mask_BN[..., None], -torch.inf).softmax(1) * tokens_BNH).sum(1)
