"""What every policy with DUET's map shares. Shapes: B episodes, M map slots, C candidates, H width."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from habitat_sdb.common.tensors import gather_tokens
from habitat_sdb.envs.observation import NO_VIEWPOINT, Observation
from habitat_sdb.policies.base import Evidence, Offer, Policy
from habitat_sdb.policies.duet import graph_map
from habitat_sdb.policies.duet.config import MapPolicyConfig
from habitat_sdb.policies.duet.encoders import CrossEncoder, scoring_head
from habitat_sdb.policies.duet.graph_map import START_SLOT, GraphMap, GraphMapLayout
from habitat_sdb.policies.layers.packing import Packing, padding_bias
from habitat_sdb.policies.layers.transformer import initialise, normed_projection

_MAX_STEPS = 100


class Places(NamedTuple):
    tokens_BMH: Tensor
    mask_BM: Tensor
    bias_B1MM: Tensor  # padding and the distances between places
    action_viewpoint_BM: Tensor


class MapPolicy(Policy):
    """Holds the global branch."""

    def __init__(self, config: MapPolicyConfig, instruction_width: int) -> None:
        super().__init__()
        self.max_steps = config.max_steps
        self.instruction_width = instruction_width
        self.evidence_width = (width := config.width)
        self.global_position = normed_projection(7, width)
        self.global_encoder = CrossEncoder(config, instruction_width)
        self.global_steps = nn.Embedding(_MAX_STEPS, width)
        self.distance_bias = nn.Linear(1, 1)
        self.global_head = scoring_head(width, width)

    @torch.no_grad()
    def initialise(self, style: str) -> None:
        """`content_first` is for small models with no pretraining: words and pictures start louder than positions.

        From BERT's initialisation such a model learns the routes' geometry and never matches words to views.
        """
        initialise(self, 0.02 if style == "paper" else 0.7 * self.evidence_width**-0.5)
        for name, weight in self.named_parameters() if style != "paper" else ():
            if name.endswith(("positions.weight", "location.1.weight", "_position.1.weight")):
                weight.mul_(0.3)
            elif ".reading." in name:
                weight.mul_(2 if weight.dim() == 2 else 1)
            elif name.endswith(("output.weight", "head.3.weight")):
                weight.mul_(0.1)
            elif "modalit" in name:
                weight.zero_()

    def global_parts(self) -> list[nn.Module | None]:
        return [self.global_position, self.global_encoder, self.global_steps, self.distance_bias]

    def empty_history(self, seed_B: Tensor) -> Any:
        return self.empty_map(seed_B, width=0)

    def empty_map(self, seed_B: Tensor, width: int) -> GraphMap:
        return graph_map.empty_map(len(seed_B), width, self.max_steps, seed_B.device)

    def offer_actions(self, observation: Observation, history: Any) -> tuple[Offer, Any]:
        """Action i leads to the place in slot i, if that is unvisited."""
        map, slot_BC = graph_map.arrive(history, observation)
        action_viewpoint_BM = map.viewpoint_BM.masked_fill(map.step_BM > 0, NO_VIEWPOINT)
        return Offer(action_viewpoint_BM, graph_map.layout_of(map, slot_BC, observation.view_B)), map

    def route(
        self, history: Any, evidence: Evidence | Offer, logits_BA: Tensor, action_B: Tensor, ends_B: Tensor
    ) -> tuple[Tensor, Any]:
        # A route on the map passes only through visited places, so it has at most a hop for each step.
        return graph_map.go(history, action_B, logits_BA, ends_B, self.max_steps)

    def overflowed(self, history: Any) -> Tensor:
        return history.viewpoint_BM[:, -1] != NO_VIEWPOINT

    def places(self, embedding_BMH: Tensor, offer: Offer) -> Places:
        layout: GraphMapLayout = offer.layout
        # An ended episode that waits in a static batch goes on counting steps.
        steps_BMH = self.global_steps(layout.step_BM.clamp_max(_MAX_STEPS - 1))
        tokens_BMH = embedding_BMH + steps_BMH + self.global_position(layout.position_BM7)
        mask_BM = with_stop(layout.occupied_BM)
        by_distance_B1MM = layout.distance_BMM[:, None] * self.distance_bias.weight
        bias_B1MM = by_distance_B1MM + (padding_bias(mask_BM) + self.distance_bias.bias)
        return Places(tokens_BMH, mask_BM, bias_B1MM, offer.action_viewpoint_BA)

    def read_map(self, places: Places, text: tuple[Tensor, ...], text_bias: Tensor) -> Tensor:
        """(B, M, H). The last layer works out only the places on offer."""
        packing, wanted = (
            Packing(mask, self.evidence_width) for mask in (places.mask_BM, offered(places.action_viewpoint_BM))
        )
        return wanted.unpack(self.global_encoder(places.tokens_BMH, packing, places.bias_B1MM, text, text_bias, wanted))


def with_stop(mask_BA: Tensor) -> Tensor:
    """Returns the mask with its first column set. Inductor's CPU code cannot pad a comparison of integers."""
    return mask_BA | (torch.arange(mask_BA.size(1), device=mask_BA.device) == 0)


def offered(action_viewpoint_BA: Tensor) -> Tensor:
    return with_stop(action_viewpoint_BA != NO_VIEWPOINT)


def local_positions(position_BM7: Tensor, slot_BN: Tensor) -> Tensor:
    """(B, N, 14): the start's position beside each token's own, which is zeros for a token of slot 0."""
    own_BN7 = gather_tokens(position_BM7, slot_BN) * (slot_BN > 0)[..., None]
    return torch.cat([position_BM7[:, START_SLOT, None].expand_as(own_BN7), own_BN7], 2)


def grouped(parts: dict[str, list[nn.Module | None]]) -> dict[str, list[nn.Parameter]]:
    return {name: [p for part in group if part for p in part.parameters()] for name, group in parts.items()}
