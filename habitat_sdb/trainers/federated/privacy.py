"""Differential privacy for whole houses, from Flower's clipping, noise and accountant."""

import os
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec

import numpy as np
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.federated import PrivacyConfig
from habitat_sdb.runs.clients import Weights
from habitat_sdb.trainers.federated.server import Message


def require_flower(needed_for: str) -> None:
    """Also turns off, here and in child processes, its telemetry, its update check and its run-time installs."""
    os.environ.update(
        FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1"
    )
    if not (find_spec("flwr") and find_spec("dp_accounting")):
        raise UserError(
            f"{needed_for} needs Flower. Install this package with its `flower` extra, on Python 3.11 or later."
        )


def clipped(message: Message | None, start: Weights, config: PrivacyConfig) -> Message:
    """At most `clip` away from `start`, counting as one example. No message counts as no change."""
    from flwr.supercore.differential_privacy import clip_inputs_inplace, get_norm

    start = {name: tensor.cpu() for name, tensor in start.items()}
    moved = {
        name: tensor for name, tensor in (message.weights if message else {}).items() if tensor.is_floating_point()
    }
    changes = {name: (tensor.cpu().double() - start[name]).numpy() for name, tensor in moved.items()}
    if get_norm(list(changes.values())):
        clip_inputs_inplace(list(changes.values()), config.clip)
    return Message(
        start | {name: (start[name] + torch.from_numpy(c)).to(start[name].dtype) for name, c in changes.items()}, 1
    )


def noised(weights: Weights, config: PrivacyConfig, scale: float = 1.0) -> Weights:
    """`scale` is the share that one house has in these weights."""
    from flwr.supercore.differential_privacy import add_gaussian_noise_inplace

    arrays = {name: tensor.cpu().numpy().copy() for name, tensor in weights.items() if tensor.is_floating_point()}
    # Flower draws from numpy's global generator, which Habitat seeds. Noise that can be predicted hides nothing.
    np.random.seed()
    add_gaussian_noise_inplace(list(arrays.values()), scale * config.noise * config.clip)
    return weights | {name: torch.from_numpy(array).to(weights[name].device) for name, array in arrays.items()}


def locally_private(message: Message | None, start: Weights, config: PrivacyConfig) -> Message:
    return Message(noised(clipped(message, start, config).weights, config), 1)


def epsilon(noises: Iterable[float], delta: float) -> float:
    """For a house that took part in releases with these noise multipliers, against any other data in its place.

    Two clipped updates can lie twice the clip apart, which halves each multiplier. Who is drawn is no secret.
    """
    import flwr.serverapp as flower

    relation = flower.NeighboringRelation.ADD_OR_REMOVE_ONE
    sampling = flower.SamplingMethod.NO_AMPLIFICATION
    accountant = flower.RdpAccountant(flower.PrivacyConfig(delta, 1, relation, sampling))
    for noise, count in Counter(noises).items():
        accountant.compose(flower.GaussianPrivacyEvent(noise / 2, 1, 1), count)
    return accountant.get_epsilon(delta)
