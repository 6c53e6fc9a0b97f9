"""DUET's networks. Shapes: B episodes, L text tokens, P panorama tokens, C candidates, V views, T packed, H width."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.shapes import largest
from habitat_sdb.common.tensors import gather_tokens, masked_mean
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.envs.observation import OBJECT_BOXES, OBJECT_FEATURES, Observation
from habitat_sdb.policies.duet.config import DuetConfig, MapPolicyConfig
from habitat_sdb.policies.layers.angle_features import angle_features, view_direction
from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.layers.dropout import Dropout, FeatureDropout
from habitat_sdb.policies.layers.packing import Packing
from habitat_sdb.policies.layers.transformer import (
    BERT_EPS,
    BertLayer,
    PostNorm,
    PreNormLayer,
    attention_block,
    normed_projection,
)


class TextEncoder(nn.Module):
    position_count = 512
    modality_count = 2

    def __init__(self, config: DuetConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, config.width)
        self.positions = nn.Embedding(self.position_count, config.width)
        self.modalities = nn.Embedding(self.modality_count, config.width)
        self.norm = nn.LayerNorm(config.width, eps=BERT_EPS)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(BertLayer(*config.layer_sizes) for _ in range(config.text_layers))

    def forward(self, ids_BL: Tensor, mask_BL: Tensor) -> Tensor:
        tokens_BLH = self.words(ids_BL) + (self.positions.weight[: ids_BL.size(1)] + self.modalities.weight[0])
        packing = Packing(mask_BL, tokens_BLH.size(2))
        tokens_TH = self.dropout(self.norm(packing.pack(tokens_BLH)))
        for layer in self.layers:
            tokens_TH = layer(tokens_TH, packing, packing.bias)
        return packing.unpack(tokens_TH)


def view_order(observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
    """Each view token's place among the candidates and then the 36 views, the view that it shows, and its mask."""
    candidate_BC = observation.candidate_mask_BC
    candidate_view_BC = observation.candidate_view_BC
    view_BV = torch.arange(VIEWS, device=candidate_BC.device).expand(len(candidate_BC), -1)
    used_BV = ((view_BV[..., None] == candidate_view_BC[:, None]) & candidate_BC[:, None]).any(2)
    present = torch.cat([candidate_BC, ~used_BV], 1)
    order_BP = present.byte().argsort(dim=1, descending=True, stable=True)[
        :, : largest(present.sum(1), present.size(1) - 1)
    ]
    return order_BP, torch.cat([candidate_view_BC, view_BV], 1).gather(1, order_BP), present.gather(1, order_BP)


class PanoramaEncoder(nn.Module):
    def __init__(self, config: DuetConfig, feature_width: int) -> None:
        super().__init__()
        self.width = config.width
        self.feature_dropout = FeatureDropout(config.feature_dropout)
        self.picture = normed_projection(feature_width, config.width)
        self.location = normed_projection(7, config.width)
        self.kinds = nn.Embedding(3, config.width)  # view, candidate, object
        self.norm = nn.LayerNorm(config.width, eps=BERT_EPS)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(PreNormLayer(*config.layer_sizes) for _ in range(config.panorama_layers))
        self.final_norm = nn.LayerNorm(config.width, eps=BERT_EPS) if self.layers else nn.Identity()
        self._object_limit = config.max_objects if config.object_width else 0
        own_width = config.object_width not in (0, feature_width)
        self.object_picture = normed_projection(config.object_width, config.width) if own_width else None

    def forward(self, observation: Observation, modality_H: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens and their mask: the candidates, the views that no candidate uses, then objects; and theirs."""
        order_BP, view_BP, mask_BP = view_order(observation)
        view_BV = torch.arange(VIEWS, device=view_BP.device).expand(len(view_BP), -1)
        facing_B12 = view_direction(observation.view_B)[:, None]
        directions = torch.cat([observation.candidate_direction_BC2, view_direction(view_BV)], 1)
        location_BP7 = F.pad(angle_features(gather_tokens(directions, order_BP) - facing_B12), (0, 3), value=1.0)
        kind_BP = (order_BP < observation.candidate_view_BC.size(1)).long()
        packing = Packing(mask_BP, self.width)
        features_TD = self.feature_dropout(packing.pack(gather_tokens(observation.features_BVD, view_BP)))
        pictures_TH = self.embed_views(features_TD)
        object_BO = mask_BP[:, :0]
        if self._object_limit:
            object_BO = observation.object_mask_BO[:, : self._object_limit if self.training else None]
            object_BO = object_BO[:, : max(largest(object_BO.sum(1), object_BO.size(1)), 1)]
            features_BOD, box_BO4 = (
                observation.sensors[uuid][:, : object_BO.size(1)] for uuid in (OBJECT_FEATURES, OBJECT_BOXES)
            )
            sizes = [box_BO4[..., 2:4], box_BO4[..., 2:4].prod(2, keepdim=True)]
            location_BO7 = torch.cat([angle_features(box_BO4[..., :2] - facing_B12), *sizes], 2)
            objects = Packing(F.pad(object_BO[:, 1:], (1, 0), value=True), self.width)
            objects_TH = self.embed_objects(self.feature_dropout(objects.pack(features_BOD)), objects.pack(box_BO4))
            pictures_BPH = torch.cat([packing.unpack(pictures_TH), objects.unpack(objects_TH)], 1)
            location_BP7 = torch.cat([location_BP7, location_BO7], 1)
            mask_BP = torch.cat([mask_BP, object_BO], 1)
            kind_BP = F.pad(kind_BP, (0, object_BO.size(1)), value=2)
            packing = Packing(mask_BP, self.width)
            pictures_TH = packing.pack(pictures_BPH)

        tokens_TH = pictures_TH + self.location(packing.pack(location_BP7))
        tokens_TH = self.dropout(self.mark_kinds(tokens_TH, packing.pack(kind_BP), modality_H))
        for layer in self.layers:
            tokens_TH = layer(tokens_TH, packing)
        return packing.unpack(self.final_norm(tokens_TH)), mask_BP, object_BO

    def embed_views(self, features_TD: Tensor) -> Tensor:
        return self.picture(features_TD)

    def embed_objects(self, features_TD: Tensor, box_T4: Tensor) -> Tensor:
        return (self.object_picture or self.picture)(features_TD)

    def mark_kinds(self, tokens_TH: Tensor, kind_T: Tensor, modality_H: Tensor) -> Tensor:
        return self.norm(tokens_TH + F.embedding(kind_T, self.kinds.weight + modality_H))

    def summarise(self, tokens_BPH: Tensor, mask_BP: Tensor) -> Tensor:
        return masked_mean(tokens_BPH, mask_BP)


class CrossEncoder(nn.Module):
    """Each layer reads the instruction, which it never changes, and attends among its own tokens."""

    reads_first = True

    def __init__(self, config: MapPolicyConfig, instruction_width: int) -> None:
        super().__init__()
        sizes = config.width, config.heads, config.dropout, instruction_width
        self.reading = nn.ModuleList(attention_block(*sizes) for _ in range(config.cross_layers))
        self.layers = nn.ModuleList(BertLayer(*config.layer_sizes) for _ in range(config.cross_layers))

    def read(self, text_TH: Tensor, packing: Packing) -> tuple[Tensor, ...]:
        """Each layer's keys and values of an instruction."""
        return tuple(cast(PostNorm, reading).layer.keys_and_values(text_TH, packing) for reading in self.reading)

    def forward(
        self,
        tokens_BNH: Tensor,
        packing: Packing,
        bias: Tensor,
        text: tuple[Tensor, ...],
        text_bias: Tensor,
        wanted: Packing,
    ) -> Tensor:
        """The outputs of the `wanted` tokens, packed."""
        tokens_TH = packing.pack(tokens_BNH)
        for reading, layer, key_value_BLH in zip(self.reading, self.layers, text, strict=True):
            layer, kept = cast(BertLayer, layer), wanted if layer is self.layers[-1] else None
            if self.reads_first:
                tokens_TH = layer(reading(tokens_TH, packing, key_value_BLH, text_bias), packing, bias, kept)
            else:
                tokens_TH = layer.attend(tokens_TH, packing, bias, kept)
                tokens_TH = layer.feedforward(reading(tokens_TH, kept or packing, key_value_BLH, text_bias))
        return tokens_TH


def scoring_head(source_width: int, width: int, outputs: int = 1) -> nn.Sequential:
    hidden = Linear(source_width, width), nn.ReLU(), nn.LayerNorm(width, eps=BERT_EPS)
    return nn.Sequential(*hidden, nn.Linear(width, outputs))
