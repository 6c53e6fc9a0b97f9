"""What every policy with DUET's graph map (gmap) shares. Shapes: B episodes, M nodes, A actions, H width."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from habitat_sdb.common.tensors import gather_tokens
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import DetailT, HistoryT, MemoryT, Offer, Policy, parameters_of
from habitat_sdb.policies.duet import graph_map
from habitat_sdb.policies.duet.config import MapPolicyConfig
from habitat_sdb.policies.duet.encoders import CrossEncoder, KeyValueCache, scoring_head
from habitat_sdb.policies.duet.graph_map import START_NODE, GraphMap, GraphMapLayout
from habitat_sdb.policies.layers.packing import padding_bias
from habitat_sdb.policies.layers.transformer import initialise, normed_projection

_MAX_STEPS = 100


class GmapTokens(NamedTuple):
    """The graph map as the global branch's input."""

    tokens_BMH: Tensor
    mask_BM: Tensor
    bias_B1MM: Tensor  # for graph-aware self-attention: the distances between nodes, and the padding


class MapPolicy(Policy[HistoryT, DetailT, MemoryT]):
    """A policy that keeps a graph map, and whose actions are its nodes. It holds the global branch."""

    def __init__(self, config: MapPolicyConfig, instruction_width: int) -> None:
        super().__init__()
        width = config.width
        self.max_steps = config.max_steps
        self.instruction_width = instruction_width
        self.evidence_width = width
        self.global_position = normed_projection(7, width)
        self.global_encoder = CrossEncoder(config, instruction_width)
        self.global_steps = nn.Embedding(_MAX_STEPS, width)
        self.distance_bias = nn.Linear(1, 1)  # DUET's sprel_linear
        self.global_head = scoring_head(width, width)

    @torch.no_grad()
    def initialise(self, style: str) -> None:
        """Initialises the weights as BERT does, or in the `content_first` style for small models with no pretraining.

        From BERT's initialisation such a model learns the routes' geometry and never matches words to views. So
        `content_first` makes the position embeddings small beside the words and pictures, and cross-attention large.
        """
        if style == "paper":
            initialise(self)
            return
        initialise(self, 0.7 * self.evidence_width**-0.5)
        # These are the weights' stored names, in which cross-attention is `reading` and token types are `modalities`.
        for name, weight in self.named_parameters():
            if name.endswith(("positions.weight", "location.1.weight", "_position.1.weight")):
                weight.mul_(0.3)
            elif ".reading." in name:
                weight.mul_(2 if weight.dim() == 2 else 1)
            elif name.endswith(("output.weight", "head.3.weight")):
                weight.mul_(0.1)
            elif "modalities" in name:
                weight.zero_()

    def global_parameters(self) -> list[nn.Parameter]:
        """Returns the global branch's parameters, without those of its scoring head."""
        return parameters_of(self.global_position, self.global_encoder, self.global_steps, self.distance_bias)

    def empty_gmap(self, seed_B: Tensor, width: int) -> GraphMap:
        """Returns a graph map with no nodes for each episode, for embeddings of this width."""
        return graph_map.empty_gmap(len(seed_B), width, self.max_steps, seed_B.device)

    def gmap_tokens(self, embedding_BMH: Tensor, layout: GraphMapLayout) -> GmapTokens:
        """Returns the global branch's input: each node's embedding plus those of its last visit and its position."""
        # An ended episode that waits in a static batch goes on counting steps.
        steps_BMH = self.global_steps(layout.step_BM.clamp_max(_MAX_STEPS - 1))
        tokens_BMH = embedding_BMH + steps_BMH + self.global_position(layout.position_BM7)
        mask_BM = with_stop(layout.mask_BM)
        by_distance_B1MM = layout.distance_BMM[:, None] * self.distance_bias.weight
        bias_B1MM = by_distance_B1MM + (padding_bias(mask_BM) + self.distance_bias.bias)
        return GmapTokens(tokens_BMH, mask_BM, bias_B1MM)

    def global_branch(self, gmap: GmapTokens, text: KeyValueCache, text_bias: Tensor, action_BM: Tensor) -> Tensor:
        """Runs the coarse-scale encoder over the map, and returns the outputs of the nodes that `action_BM` marks."""
        return self.global_encoder(gmap.tokens_BMH, gmap.mask_BM, gmap.bias_B1MM, text, text_bias, action_BM)


def offer_nodes(observation: Observation, gmap: GraphMap) -> tuple[Offer[GraphMapLayout], GraphMap]:
    """Returns the actions and the updated graph map. Action i leads to node i, if that is unvisited."""
    gmap, index_BC = graph_map.update_graph(gmap, observation)
    action_viewpoint_BM = gmap.viewpoint_BM.masked_fill(gmap.step_BM > 0, NO_VIEWPOINT)
    return Offer(action_viewpoint_BM, graph_map.layout_of(gmap, index_BC, observation.view_B)), gmap


def with_stop(mask_BA: Tensor) -> Tensor:
    """Returns the mask with its first column set. Inductor's CPU code cannot pad a comparison of integers."""
    return mask_BA | (torch.arange(mask_BA.size(1), device=mask_BA.device) == 0)


def action_mask(action_viewpoint_BA: Tensor) -> Tensor:
    """Returns which actions may be chosen: stop, and those that lead to a viewpoint."""
    return with_stop(action_viewpoint_BA != NO_VIEWPOINT)


def masked_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Returns the logits with -inf wherever the mask is false."""
    return logits.masked_fill(~mask, -torch.inf)


def local_positions(position_BM7: Tensor, index_BN: Tensor) -> Tensor:
    """Returns the start's position features beside those of each token's node, (B, N, 14). Node 0's are zeros."""
    own_BN7 = gather_tokens(position_BM7, index_BN).where(index_BN[..., None] > 0, 0)
    return torch.cat([position_BM7[:, START_NODE, None].expand_as(own_BN7), own_BN7], 2)
