"""A federation's models behind one network: a house's own where there is one, the global one elsewhere."""

from collections.abc import Callable, Collection, Mapping

from torch import Tensor, nn


class PersonalModels:
    """Loads a client's personal weights into the network in that client's house, and the global ones elsewhere."""

    def __init__(
        self,
        network: nn.Module,
        global_weights: Mapping[str, Tensor],
        houses: Collection[str],
        weights_of: Callable[[str], Mapping[str, Tensor]],
    ) -> None:
        """Takes a network that holds `global_weights` now. `weights_of` reads the weights of one of `houses`."""
        self.houses = houses
        self._network = network
        self._global = global_weights
        self._weights_of = weights_of
        self._loaded: str | None = None

    def owner(self, scan: str) -> str | None:
        """Returns the client whose model serves in `scan`, or None for the global model."""
        return scan if scan in self.houses else None

    def enter(self, scan: str) -> None:
        """Loads the weights that serve in `scan`, unless the network already holds them."""
        owner = self.owner(scan)
        if owner != self._loaded:
            personal = self._weights_of(owner) if owner else {}
            self._network.load_state_dict({**self._global, **personal})
            self._loaded = owner
