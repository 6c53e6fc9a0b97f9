"""Transformer parts that several policies share. Shapes: B episodes, Q queries, K keys, H width."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.policies.dropout import Dropout

BERT_EPS = 1e-12


def padding_bias(mask_BK: Tensor) -> Tensor:
    """What to add to attention scores so that padding is ignored, (B, 1, 1, K)."""
    return torch.where(mask_BK, 0.0, -torch.inf)[:, None, None]


def initialise(network: nn.Module, std: float = 0.02) -> None:
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=std)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)


class Attention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float = 0.0,
        source_width: int | None = None,
        inner: int | None = None,
    ) -> None:
        super().__init__()
        inner = inner or width
        self.heads, self.dropout = heads, Dropout(dropout)
        self.query = nn.Linear(width, inner)
        self.key_value = nn.Linear(source_width or width, 2 * inner)
        self.output = nn.Linear(inner, width)

    def forward(self, tokens_BQH: Tensor, source_BKH: Tensor, bias: Tensor) -> Tensor:
        return self.attend(self.query(tokens_BQH), source_BKH, bias)

    def attend(self, query_BQH: Tensor, source_BKH: Tensor, bias: Tensor) -> Tensor:
        """The same, for queries that are already projected."""
        query = query_BQH.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(source_BKH).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, bias, self.dropout.p if self.training else 0.0)
        return self.output(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.expand, self.dropout, self.output = (
            nn.Linear(width, inner),
            Dropout(dropout),
            nn.Linear(inner, width),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.dropout(F.gelu(self.expand(tokens))))


class PostNorm(nn.Module):
    """BERT's residual block around an attention or feed-forward layer."""

    def __init__(self, layer: nn.Module, width: int, dropout: float) -> None:
        super().__init__()
        self.layer, self.dropout, self.norm = layer, Dropout(dropout), nn.LayerNorm(width, eps=BERT_EPS)

    def forward(self, tokens: Tensor, *rest: Tensor) -> Tensor:
        return self.norm(tokens + self.dropout(self.layer(tokens, *rest)))


class BertLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.attention = PostNorm(Attention(width, heads, dropout), width, dropout)
        self.feedforward = PostNorm(FeedForward(width, inner), width, dropout)

    def forward(self, tokens_BKH: Tensor, bias: Tensor, outputs: int | None = None) -> Tensor:
        """With `outputs`, only that many leading tokens are worked out."""
        return self.feedforward(self.attention(tokens_BKH[:, :outputs], tokens_BKH, bias[:, :, :outputs]))


class PreNormLayer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads, dropout)
        self.feedforward_norm, self.feedforward = nn.LayerNorm(width), FeedForward(width, inner, dropout)
        self.dropout = Dropout(dropout)

    def forward(self, tokens_BKH: Tensor, bias: Tensor) -> Tensor:
        normed_BKH = self.attention_norm(tokens_BKH)
        tokens_BKH = tokens_BKH + self.dropout(self.attention(normed_BKH, normed_BKH, bias))
        return tokens_BKH + self.dropout(self.feedforward(self.feedforward_norm(tokens_BKH)))


def normed_projection(source_width: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(source_width, width), nn.LayerNorm(width, eps=BERT_EPS))
