"""Client-level differential privacy (DP-FedAvg): clipping, Gaussian noise and the RDP accountant."""

import math
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec

import numpy as np
import torch

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.federated import PrivacyConfig
from habitat_sdb.runs.clients import Weights
from habitat_sdb.runs.tensor_files import copied_to_cpu
from habitat_sdb.trainers.federated.server import Message
from habitat_sdb.trainers.federated.strategy import Strategy


def require_accountant() -> None:
    """Refuses to go on if the optional package that works out epsilon is not installed."""
    if not find_spec("dp_accounting"):
        raise UserError("privacy.mode needs dp-accounting. Install this package with its `privacy` extra.")


def clip_update(message: Message | None, global_weights: Weights, config: PrivacyConfig) -> Message:
    """Returns the update on the CPU, scaled to lie within `privacy.clip` of the global weights in the L2 norm.

    It counts as one example, so that all clients weigh the same. A missing update counts as no change.
    """
    clipped = {name: tensor.cpu() for name, tensor in global_weights.items()}
    if message is None:
        return Message(clipped, 1)
    changes = {
        name: tensor.cpu().double() - clipped[name]
        for name, tensor in message.weights.items()
        if tensor.is_floating_point()
    }
    norm = math.hypot(*(change.norm().item() for change in changes.values()))
    scale = config.clip / max(norm, config.clip)
    for name, change in changes.items():
        clipped[name] = (clipped[name] + scale * change).to(clipped[name].dtype)
    return Message(clipped, 1)


def add_noise(weights: Weights, config: PrivacyConfig, client_share: float = 1.0) -> Weights:
    """Returns the weights plus Gaussian noise. `client_share` is the weight that one client's update has in them."""
    deviation = client_share * config.noise * config.clip
    # The operating system seeds this generator, because noise that can be predicted hides nothing.
    rng = np.random.default_rng()
    noisy = dict(weights)
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            noisy[name] = tensor + torch.from_numpy(rng.normal(0, deviation, tensor.shape)).to(tensor)
    return noisy


def privatise_update(message: Message | None, global_weights: Weights, config: PrivacyConfig) -> Message:
    """Returns the update as a client sends it under local privacy: clipped, and with noise of its own."""
    clipped = clip_update(message, global_weights, config)
    return Message(add_noise(clipped.weights, config), 1)


def aggregate_privately(
    strategy: Strategy,
    global_weights: Weights,
    messages: Iterable[Message | None],
    num_clients: int,
    config: PrivacyConfig,
) -> Weights:
    """Returns the next global weights under central privacy: the aggregate of the clipped updates, plus noise."""
    clipped = (clip_update(message, global_weights, config) for message in messages)
    aggregated = strategy.aggregate(global_weights, clipped)
    client_share = strategy.config.server_lr / num_clients
    # One rank draws the noise, so that all ranks hold the same model.
    return distributed.on_main(lambda: add_noise(copied_to_cpu(aggregated), config, client_share))


def epsilon(noise_multipliers: Iterable[float], delta: float) -> float:
    """Returns a client's epsilon after releases with these noise multipliers, against any other data in its place.

    Sampling earns no amplification, because it is no secret which clients take part.
    """
    import dp_accounting

    accountant = dp_accounting.rdp.RdpAccountant()
    for multiplier, count in Counter(noise_multipliers).items():
        # Two clipped updates can lie twice the clip apart, which halves the multiplier.
        accountant.compose(dp_accounting.GaussianDpEvent(multiplier / 2), count)
    return float(accountant.get_epsilon(delta))
