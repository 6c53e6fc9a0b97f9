"""DUET's encoders. Shapes: B episodes, L text tokens, P panorama tokens, O objects, V views, T packed, H width."""

from typing import NamedTuple, cast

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
from habitat_sdb.policies.layers.stored_names import stored_as
from habitat_sdb.policies.layers.transformer import (
    BERT_EPS,
    BertLayer,
    PostNorm,
    PreNormLayer,
    attention_block,
    normed_projection,
)

# The keys and values of a sequence, for each layer of a `CrossEncoder`.
KeyValueCache = tuple[Tensor, ...]


@stored_as(token_types="modalities")
class TextEncoder(nn.Module):
    """BERT's embeddings and its first layers."""

    position_count = 512
    token_type_count = 2

    def __init__(self, config: DuetConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, config.width)
        self.positions = nn.Embedding(self.position_count, config.width)
        self.token_types = nn.Embedding(self.token_type_count, config.width)
        self.norm = nn.LayerNorm(config.width, eps=BERT_EPS)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(BertLayer(*config.layer_sizes) for _ in range(config.text_layers))

    def forward(self, ids_BL: Tensor, mask_BL: Tensor) -> Tensor:
        tokens_BLH = self.words(ids_BL) + (self.positions.weight[: ids_BL.size(1)] + self.token_types.weight[0])
        packing = Packing(mask_BL, tokens_BLH.size(2))
        tokens_TH = self.dropout(self.norm(packing.pack(tokens_BLH)))
        for layer in self.layers:
            tokens_TH = layer(tokens_TH, packing, packing.bias)
        return packing.unpack(tokens_TH)


def view_order(observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each view token's index among the candidates and then the 36 views, its view, and its mask."""
    candidate_BC = observation.candidate_mask_BC
    candidate_view_BC = observation.candidate_view_BC
    view_BV = torch.arange(VIEWS, device=candidate_BC.device).expand(len(candidate_BC), -1)
    used_BV = ((view_BV[..., None] == candidate_view_BC[:, None]) & candidate_BC[:, None]).any(2)
    present = torch.cat([candidate_BC, ~used_BV], 1)
    tokens = largest(present.sum(1), present.size(1) - 1)
    order_BP = present.byte().argsort(dim=1, descending=True, stable=True)[:, :tokens]
    return order_BP, torch.cat([candidate_view_BC, view_BV], 1).gather(1, order_BP), present.gather(1, order_BP)


class Panorama(NamedTuple):
    """An encoded panorama. Its tokens are the candidates, the views that no candidate uses, and then the objects."""

    tokens_BPH: Tensor
    mask_BP: Tensor
    object_mask_BO: Tensor  # the mask's last columns


class PanoramaEncoder(nn.Module):
    """A transformer over a viewpoint's views and objects, each with its direction from the agent."""

    def __init__(self, config: DuetConfig, feature_width: int) -> None:
        super().__init__()
        self.width = config.width
        self.feature_dropout = FeatureDropout(config.feature_dropout)
        self.picture = normed_projection(feature_width, config.width)
        self.location = normed_projection(7, config.width)
        self.kinds = nn.Embedding(3, config.width)  # DUET's navigation types: view, candidate, object
        self.norm = nn.LayerNorm(config.width, eps=BERT_EPS)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(PreNormLayer(*config.layer_sizes) for _ in range(config.panorama_layers))
        self.final_norm = nn.LayerNorm(config.width, eps=BERT_EPS) if self.layers else nn.Identity()
        self._object_limit = config.max_objects if config.object_width else 0
        projects_objects_apart = config.object_width not in (0, feature_width)
        self.object_picture = normed_projection(config.object_width, config.width) if projects_objects_apart else None

    def forward(self, observation: Observation, token_type_H: Tensor) -> Panorama:
        """Returns the panorama's tokens, given the token type embedding that marks them as pictures."""
        order_BP, view_BP, mask_BP = view_order(observation)
        view_BV = torch.arange(VIEWS, device=view_BP.device).expand(len(view_BP), -1)
        facing_B12 = view_direction(observation.view_B)[:, None]
        directions = torch.cat([observation.candidate_direction_BC2, view_direction(view_BV)], 1)
        location_BP7 = F.pad(angle_features(gather_tokens(directions, order_BP) - facing_B12), (0, 3), value=1.0)
        kind_BP = (order_BP < observation.candidate_view_BC.size(1)).long()
        packing = Packing(mask_BP, self.width)
        features_TD = self.feature_dropout(packing.pack(gather_tokens(observation.features_BVD, view_BP)))
        pictures_TH = self.embed_views(features_TD)

        object_mask_BO = mask_BP[:, :0]
        if self._object_limit:
            objects_BOH, location_BO7, object_mask_BO = self._objects(observation, facing_B12)
            pictures_BPH = torch.cat([packing.unpack(pictures_TH), objects_BOH], 1)
            location_BP7 = torch.cat([location_BP7, location_BO7], 1)
            mask_BP = torch.cat([mask_BP, object_mask_BO], 1)
            kind_BP = F.pad(kind_BP, (0, object_mask_BO.size(1)), value=2)
            packing = Packing(mask_BP, self.width)
            pictures_TH = packing.pack(pictures_BPH)

        tokens_TH = pictures_TH + self.location(packing.pack(location_BP7))
        tokens_TH = self.dropout(self.add_types(tokens_TH, packing.pack(kind_BP), token_type_H))
        for layer in self.layers:
            tokens_TH = layer(tokens_TH, packing)
        return Panorama(packing.unpack(self.final_norm(tokens_TH)), mask_BP, object_mask_BO)

    def _objects(self, observation: Observation, facing_B12: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the objects' embeddings, location features and mask. Only training limits their number."""
        mask_BO = observation.object_mask_BO
        if self.training:
            mask_BO = mask_BO[:, : self._object_limit]
        count = max(largest(mask_BO.sum(1), mask_BO.size(1)), 1)
        mask_BO = mask_BO[:, :count]
        features_BOD = observation.sensors[OBJECT_FEATURES][:, :count]
        box_BO4 = observation.sensors[OBJECT_BOXES][:, :count]
        size_BO2 = box_BO4[..., 2:4]
        angle_BO4 = angle_features(box_BO4[..., :2] - facing_B12)
        location_BO7 = torch.cat([angle_BO4, size_BO2, size_BO2.prod(2, keepdim=True)], 2)
        # The first object always counts as real here, so that a batch with no objects still has rows.
        packing = Packing(F.pad(mask_BO[:, 1:], (1, 0), value=True), self.width)
        objects_TH = self.embed_objects(self.feature_dropout(packing.pack(features_BOD)), packing.pack(box_BO4))
        return packing.unpack(objects_TH), location_BO7, mask_BO

    def embed_views(self, features_TD: Tensor) -> Tensor:
        """Projects the views' features."""
        return self.picture(features_TD)

    def embed_objects(self, features_TD: Tensor, box_T4: Tensor) -> Tensor:
        """Projects the objects' features, with the views' projection if they are as wide."""
        return (self.object_picture or self.picture)(features_TD)

    def add_types(self, tokens_TH: Tensor, kind_T: Tensor, token_type_H: Tensor) -> Tensor:
        """Adds the embeddings of each token's navigation type and of the pictures' token type."""
        return self.norm(tokens_TH + F.embedding(kind_T, self.kinds.weight + token_type_H))

    def summarise(self, tokens_BPH: Tensor, mask_BP: Tensor) -> Tensor:
        """Returns the one vector that stands for a panorama in the graph map: the mean of its tokens."""
        return masked_mean(tokens_BPH, mask_BP)


@stored_as(cross_attention="reading")
class CrossEncoder(nn.Module):
    """DUET's cross-modal encoder. Each layer has cross-attention to the instruction, and self-attention."""

    cross_attention_first = True

    def __init__(self, config: MapPolicyConfig, instruction_width: int) -> None:
        super().__init__()
        self.width = config.width
        self.cross_attention = nn.ModuleList(
            attention_block(config.width, config.heads, config.dropout, instruction_width)
            for _ in range(config.cross_layers)
        )
        self.layers = nn.ModuleList(BertLayer(*config.layer_sizes) for _ in range(config.cross_layers))

    def keys_and_values(self, tokens_TH: Tensor, packing: Packing) -> KeyValueCache:
        """Projects a packed sequence for each layer's cross-attention. An instruction's serve a whole episode."""
        blocks = [cast(PostNorm, block) for block in self.cross_attention]
        return tuple(block.layer.keys_and_values(tokens_TH, packing) for block in blocks)

    def forward(
        self,
        tokens_BNH: Tensor,
        mask_BN: Tensor,
        bias: Tensor,
        text: KeyValueCache,
        text_bias: Tensor,
        output_mask_BQ: Tensor,
    ) -> Tensor:
        """Returns the outputs of the first Q tokens. The last layer skips those that `output_mask_BQ` leaves out."""
        packing = Packing(mask_BN, self.width)
        outputs = Packing(output_mask_BQ, self.width)
        tokens_TH = packing.pack(tokens_BNH)
        for cross_attention, layer, key_value_BLH in zip(self.cross_attention, self.layers, text, strict=True):
            layer = cast(BertLayer, layer)
            queries = outputs if layer is self.layers[-1] else None
            if self.cross_attention_first:
                tokens_TH = cross_attention(tokens_TH, packing, key_value_BLH, text_bias)
                tokens_TH = layer(tokens_TH, packing, bias, queries)
            else:
                tokens_TH = layer.self_attention(tokens_TH, packing, bias, queries)
                tokens_TH = cross_attention(tokens_TH, queries or packing, key_value_BLH, text_bias)
                tokens_TH = layer.feedforward(tokens_TH)
        return outputs.unpack(tokens_TH)


def scoring_head(source_width: int, width: int, outputs: int = 1) -> nn.Sequential:
    """Returns DUET's two-layer prediction head."""
    return nn.Sequential(
        Linear(source_width, width), nn.ReLU(), nn.LayerNorm(width, eps=BERT_EPS), nn.Linear(width, outputs)
    )
