"""Transformer parts that several policies share. Shapes: B episodes, Q queries, K keys, T packed tokens, H width."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from habitat_sdb.policies.layers.cpu_kernels import Linear
from habitat_sdb.policies.layers.dropout import Dropout
from habitat_sdb.policies.layers.packing import Packing

BERT_EPS = 1e-12


def initialise(network: nn.Module, std: float = 0.02) -> None:
    """Initialises every linear and embedding layer as BERT does: normal weights and zero biases."""
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=std)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)


class Attention(nn.Module):
    """Multi-head self-attention or cross-attention. Keys and values are projected apart, so that they can be cached."""

    def __init__(
        self, width: int, heads: int, dropout: float = 0.0, source_width: int | None = None, inner: int | None = None
    ) -> None:
        super().__init__()
        inner = inner or width
        self.heads = heads
        self.dropout = Dropout(dropout)
        self.query = Linear(width, inner)
        self.key_value = Linear(source_width or width, 2 * inner)
        self.output = Linear(inner, width)

    def keys_and_values(self, source_TH: Tensor, packing: Packing) -> Tensor:
        """Returns the source's keys and values, (B, K, 2H), which any number of queries may then attend to."""
        return packing.unpack(self.key_value(source_TH))

    def forward(self, tokens_TH: Tensor, packing: Packing, key_value_BKH: Tensor, bias: Tensor) -> Tensor:
        return self.attend(packing.unpack(self.query(tokens_TH)), packing, key_value_BKH, bias)

    def attend(self, query_BQH: Tensor, packing: Packing, key_value_BKH: Tensor, bias: Tensor) -> Tensor:
        """Does what `forward` does, for queries that are already projected."""
        query = query_BQH.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = key_value_BKH.unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.dropout.active and (torch.compiler.is_compiling() or not query.is_cuda):
            # Fused attention would fix the rate in a compiled graph, and on a CPU has no kernel with dropout.
            attended = self.dropout(torch.add(bias, query @ key.mT, alpha=query.size(-1) ** -0.5).softmax(-1)) @ value
        else:
            rate = self.dropout.p if self.dropout.active else 0.0
            attended = F.scaled_dot_product_attention(query, key, value, bias, rate)
        return self.output(packing.pack(attended.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    """A transformer's two linear layers, with GELU between them."""

    def __init__(self, width: int, inner: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.expand = Linear(width, inner)
        self.dropout = Dropout(dropout)
        self.output = Linear(inner, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.dropout(F.gelu(self.expand(tokens))))


class PostNorm(nn.Module):
    """BERT's residual block around an attention or feed-forward layer."""

    def __init__(self, layer: Attention | FeedForward, width: int, dropout: float) -> None:
        super().__init__()
        self.layer: Any = layer
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(width, eps=BERT_EPS)

    def forward(self, tokens: Tensor, *rest: Packing | Tensor) -> Tensor:
        return self.norm(self.dropout.add_to(tokens, self.layer(tokens, *rest)))


def attention_block(width: int, heads: int, dropout: float, source_width: int | None = None) -> PostNorm:
    """Returns an attention layer inside BERT's residual block."""
    return PostNorm(Attention(width, heads, dropout, source_width), width, dropout)


def self_attention(block: PostNorm, tokens_TH: Tensor, packing: Packing) -> Tensor:
    """Runs an attention block with the tokens as their own keys and values."""
    return block(tokens_TH, packing, block.layer.keys_and_values(tokens_TH, packing), packing.bias)


class BertLayer(nn.Module):
    """BERT's layer: self-attention and then a feed-forward layer, each followed by a norm."""

    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.attention = attention_block(width, heads, dropout)
        self.feedforward = PostNorm(FeedForward(width, inner), width, dropout)

    def forward(self, tokens_TH: Tensor, packing: Packing, bias: Tensor, queries: Packing | None = None) -> Tensor:
        """Returns the tokens' outputs. With `queries`, a packing of some of the leading tokens, it returns theirs."""
        return self.feedforward(self.self_attention(tokens_TH, packing, bias, queries))

    def self_attention(self, tokens_TH: Tensor, packing: Packing, bias: Tensor, queries: Packing | None) -> Tensor:
        """Runs the layer's first half alone."""
        key_value_BKH = self.attention.layer.keys_and_values(tokens_TH, packing)
        if queries:
            leading = queries.mask_BN.size(1)
            tokens_TH = queries.pack(packing.unpack(tokens_TH)[:, :leading])
            bias = bias[:, :, :leading]
        return self.attention(tokens_TH, queries or packing, key_value_BKH, bias)


class PreNormLayer(nn.Module):
    """A transformer layer that normalises before each half, as DUET's panorama encoder does."""

    def __init__(self, width: int, heads: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout)
        self.feedforward_norm = nn.LayerNorm(width)
        self.feedforward = FeedForward(width, inner, dropout)
        self.dropout = Dropout(dropout)

    def forward(self, tokens_TH: Tensor, packing: Packing) -> Tensor:
        normed_TH = self.attention_norm(tokens_TH)
        key_value_BKH = self.attention.keys_and_values(normed_TH, packing)
        tokens_TH = self.dropout.add_to(tokens_TH, self.attention(normed_TH, packing, key_value_BKH, packing.bias))
        return self.dropout.add_to(tokens_TH, self.feedforward(self.feedforward_norm(tokens_TH)))


def normed_projection(source_width: int, width: int) -> nn.Sequential:
    """Returns a linear layer followed by a layer norm."""
    return nn.Sequential(Linear(source_width, width), nn.LayerNorm(width, eps=BERT_EPS))
