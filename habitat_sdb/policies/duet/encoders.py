"""DUET's networks. Shapes: B episodes, L text tokens, P panorama tokens, C candidates, V views, H width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.common.tensors import gather_tokens
from habitat_sdb.configs.schema import DuetConfig
from habitat_sdb.data.angles import VIEWS
from habitat_sdb.envs.observation import Observation
from habitat_sdb.policies.base import Instruction
from habitat_sdb.policies.bearings import angle_features, view_direction
from habitat_sdb.policies.dropout import Dropout, FeatureDropout
from habitat_sdb.policies.layers import (
    BERT_EPS,
    Attention,
    BertLayer,
    PostNorm,
    PreNormLayer,
    normed_projection,
    padding_bias,
)

_MAX_POSITIONS = 512


def _sizes(config: DuetConfig) -> tuple[int, int, int, float]:
    return config.width, config.heads, config.feedforward_width, config.dropout


class TextEncoder(nn.Module):
    def __init__(self, config: DuetConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, config.width)
        self.positions = nn.Embedding(_MAX_POSITIONS, config.width)
        self.modalities = nn.Embedding(2, config.width)
        self.norm, self.dropout = nn.LayerNorm(config.width, eps=BERT_EPS), Dropout(config.dropout)
        self.layers = nn.ModuleList(BertLayer(*_sizes(config)) for _ in range(config.text_layers))

    def forward(self, ids_BL: Tensor, mask_BL: Tensor) -> Tensor:
        tokens_BLH = self.words(ids_BL) + (self.positions.weight[: ids_BL.size(1)] + self.modalities.weight[0])
        tokens_BLH, bias = self.dropout(self.norm(tokens_BLH)), padding_bias(mask_BL)
        for layer in self.layers:
            tokens_BLH = layer(tokens_BLH, bias)
        return tokens_BLH


class PanoramaEncoder(nn.Module):
    def __init__(self, config: DuetConfig, feature_width: int) -> None:
        super().__init__()
        self.feature_dropout = FeatureDropout(config.feature_dropout)
        self.picture = normed_projection(feature_width, config.width)
        self.location = normed_projection(7, config.width)
        self.kinds = nn.Embedding(3, config.width)  # view, candidate, object
        self.norm, self.dropout = nn.LayerNorm(config.width, eps=BERT_EPS), Dropout(config.dropout)
        self.layers = nn.ModuleList(PreNormLayer(*_sizes(config)) for _ in range(config.panorama_layers))
        self.final_norm = nn.LayerNorm(config.width, eps=BERT_EPS) if self.layers else nn.Identity()

    def forward(self, observation: Observation, modality_H: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and their mask: the candidates first, then the views that no candidate uses."""
        candidate_BC, candidate_view_BC = observation.candidate_mask_BC, observation.candidate_view_BC
        view_BV = torch.arange(VIEWS, device=candidate_BC.device).expand(len(candidate_BC), -1)
        used_BV = ((view_BV[..., None] == candidate_view_BC[:, None]) & candidate_BC[:, None]).any(2)
        present = torch.cat([candidate_BC, ~used_BV], 1)
        order_BP = present.byte().argsort(dim=1, descending=True, stable=True)[:, : int(present.sum(1).max())]

        view_BP = torch.cat([candidate_view_BC, view_BV], 1).gather(1, order_BP)
        directions = torch.cat([observation.candidate_direction_BC2, view_direction(view_BV)], 1)
        direction_BP2 = gather_tokens(directions, order_BP) - view_direction(observation.view_B)[:, None]
        tokens_BPH = (
            self.picture(self.feature_dropout(gather_tokens(observation.features_BVD, view_BP)))
            + self.location(F.pad(angle_features(direction_BP2), (0, 3), value=1.0))
            + F.embedding((order_BP < candidate_BC.size(1)).long(), self.kinds.weight + modality_H)
        )
        mask_BP = present.gather(1, order_BP)
        tokens_BPH, bias = self.dropout(self.norm(tokens_BPH)), padding_bias(mask_BP)
        for layer in self.layers:
            tokens_BPH = layer(tokens_BPH, bias)
        return self.final_norm(tokens_BPH), mask_BP


class CrossEncoder(nn.Module):
    """Each layer reads the instruction, which never changes, and then attends among its own tokens."""

    def __init__(self, config: DuetConfig) -> None:
        super().__init__()
        self.reading = nn.ModuleList(
            PostNorm(Attention(config.width, config.heads, config.dropout), config.width, config.dropout)
            for _ in range(config.cross_layers)
        )
        self.layers = nn.ModuleList(BertLayer(*_sizes(config)) for _ in range(config.cross_layers))

    def forward(self, tokens: Tensor, bias: Tensor, instruction: Instruction, outputs: int | None = None) -> Tensor:
        text_bias = padding_bias(instruction.mask_BL)
        for reading, layer in zip(self.reading, self.layers, strict=True):
            tokens = reading(tokens, instruction.tokens_BLH, text_bias)
            tokens = layer(tokens, bias, outputs if layer is self.layers[-1] else None)
        return tokens


def scoring_head(source_width: int, width: int) -> nn.Sequential:
    hidden = nn.Linear(source_width, width), nn.ReLU(), nn.LayerNorm(width, eps=BERT_EPS)
    return nn.Sequential(*hidden, nn.Linear(width, 1))
