"""The graphs of many houses as one set of tensors. Shapes: N nodes, C candidates.

A node is a viewpoint's index among those of all the houses, laid end to end.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.transfer import upload
from habitat_sdb.data.houses import House


class Candidates(NamedTuple):
    """Each node's neighbours in the simulator's order. Padding has the viewpoint -1 and zeros elsewhere."""

    viewpoint_NC: Tensor
    view_NC: Tensor
    position_NC3: Tensor
    direction_NC2: Tensor


class NavGraphs:
    """The navigation graphs of several houses, with all shortest routes, as tensors on one device."""

    def __init__(self, houses: Sequence[House], device: torch.device) -> None:
        self.houses = houses
        self.device = device
        self._pinned = False
        self.house_named = {house.scan: house for house in houses}
        sizes = np.array([len(house) for house in houses])
        firsts = np.cumsum(sizes) - sizes
        self.first_node = {house.scan: int(first) for house, first in zip(houses, firsts, strict=True)}
        self._first_N = np.repeat(firsts, sizes)
        self.viewpoint_N = self._tensor(np.arange(sizes.sum()) - self._first_N)
        self.position_N3 = self._tensor(np.concatenate([house.position_N3 for house in houses]))
        # Pair tables hold only pairs within a house, row after row.
        row_lengths = np.repeat(sizes, sizes)
        self._row_N = self._tensor(np.cumsum(row_lengths) - row_lengths - self._first_N)
        self._distances = self._tensor(np.concatenate([house.distance_NN.ravel() for house in houses]))

    def distance(self, origin: Tensor, target: Tensor) -> Tensor:
        """Returns the metres along the graph between nodes of one house. The arguments broadcast."""
        return self._distances[self._row_N[origin] + target]

    def first_hop(self, origin: Tensor, target: Tensor) -> Tensor:
        """Returns the node after `origin` on the shortest route to `target`."""
        return self._first_hops[self._row_N[origin] + target]

    def node_in_house_of(self, node: Tensor, viewpoint: Tensor) -> Tensor:
        """Returns the node that `viewpoint` is in the house of `node`."""
        return node - self.viewpoint_N[node] + viewpoint

    @cached_property
    def candidates(self) -> Candidates:
        """Every node's navigable neighbours."""
        source, target, view, heading, elevation = map(
            np.concatenate, zip(*(h.edges for h in self.houses), strict=True)
        )
        first = np.repeat(list(self.first_node.values()), [len(house.edges.source_E) for house in self.houses])
        source = source + first
        rank = np.arange(len(source)) - np.searchsorted(source, source)
        position = self.position_N3.cpu().numpy()[target + first]
        tables = []
        for values, padding in (
            (target, -1),
            (view, 0),
            (position, 0),
            (np.stack([heading, elevation], 1), 0),
        ):
            table = np.full((len(self._first_N), rank.max(initial=0) + 1, *values.shape[1:]), padding, values.dtype)
            table[source, rank] = values
            tables.append(self._tensor(table))
        return Candidates(*tables)

    @cached_property
    def _first_hops(self) -> Tensor:
        hops = [house.first_hop_NN.ravel().astype(np.int64) + self.first_node[house.scan] for house in self.houses]
        return self._tensor(np.concatenate(hops))

    @cached_property
    def most_hops(self) -> int:
        """The number of edges in the longest of all shortest routes."""
        most = 0
        for house in self.houses:
            distance_NN = house.distance_NN
            first_hop_NN = house.first_hop_NN
            place, target = np.nonzero(np.isfinite(distance_NN))
            hops = 0
            while (place != target).any():
                moving = place != target
                target = target[moving]
                place = first_hop_NN[place[moving], target]
                hops += 1
            most = max(most, hops)
        return most

    def pin_for_compiling(self, with_hops: bool) -> None:
        """Builds what a compiled step reads, and tells CUDA graphs that the tables never move, so none is copied."""
        if with_hops:
            _ = self.most_hops
        if not self._pinned:
            pairs = self._row_N, self._distances, self._first_hops
            for table in (self.viewpoint_N, self.position_N3, *pairs, *self.candidates):
                torch._dynamo.mark_static_address(table, guard=False)
            self._pinned = True

    def nodes(self, scans: Sequence[str], walks: Sequence[Sequence[int]], width: int = 0) -> tuple[Tensor, Tensor]:
        """Returns walks as (B, T) nodes, padded to at least `width` by repeating the last, and their lengths."""
        longest = max(width, *map(len, walks))
        padded = np.array([[*walk, *[walk[-1]] * (longest - len(walk))] for walk in walks])
        first = np.array([self.first_node[scan] for scan in scans])
        lengths = np.array([len(walk) for walk in walks])
        return upload(padded + first[:, None], self.device), upload(lengths, self.device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
