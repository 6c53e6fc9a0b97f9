"""A federation's models behind one network: a house's own where there is one, the global one elsewhere."""

from collections.abc import Callable, Collection, Mapping

from torch import Tensor, nn


class PersonalModels:
    def __init__(
        self,
        network: nn.Module,
        global_weights: Mapping[str, Tensor],
        houses: Collection[str],
        weights_of: Callable[[str], Mapping[str, Tensor]],
    ) -> None:
        """`network` must hold `global_weights` now."""
        self.houses = houses
        self._network = network
        self._global = global_weights
        self._weights_of = weights_of
        self._loaded: str | None = None

    def owner(self, scan: str) -> str | None:
        """The house whose model serves in `scan`, or None for the global model."""
        return scan if scan in self.houses else None

    def enter(self, scan: str) -> None:
        if (owner := self.owner(scan)) != self._loaded:
            self._network.load_state_dict({**self._global, **(self._weights_of(owner) if owner else {})})
            self._loaded = owner
