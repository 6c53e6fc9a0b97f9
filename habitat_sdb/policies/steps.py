"""Where each of a rollout's decisions lies. Shapes: D decisions, T steps, B episodes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Steps(NamedTuple):
    """The episode and step of each decision. With static shapes some rows are padding, finite but meaningless."""

    episode_D: Tensor
    step_D: Tensor  # 0 in the padding
    live_D: Tensor
    steps: int
    episodes: int

    def to_grid(self, values_D: Tensor) -> Tensor:
        """Returns the values by step and episode, (T, B, ...), with zeros where an episode has ended."""
        grid = values_D.new_zeros(self.steps + 1, self.episodes, *values_D.shape[1:])
        # Padding is written to an extra step, which is then cut off.
        return grid.index_put((torch.where(self.live_D, self.step_D, self.steps), self.episode_D), values_D)[:-1]

    def from_grid(self, values_TB: Tensor) -> Tensor:
        """Returns each decision's value from a grid of steps and episodes."""
        return values_TB.flatten(0, 1).index_select(0, self.step_D * self.episodes + self.episode_D)

    def running_sum(self, values_D: Tensor) -> Tensor:
        """Returns each decision's sum over its episode up to and including itself."""
        grid_TB = self.to_grid(values_D)
        earlier_TT = grid_TB.new_ones(self.steps, self.steps).tril()
        return self.from_grid((earlier_TT @ grid_TB.flatten(1)).view_as(grid_TB))
