"""The table behind the `trainer` setting. A policy's config may add entries of its own, or replace these."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

# A class or function, or its "module:name". A name keeps PyTorch unloaded while the settings are checked.
Reference = str | Callable[..., Any]


class Trainer(NamedTuple):
    """What one value of the `trainer` setting trains, and how."""

    # The `TrainingTask` that gives the central loop its objective and its validation.
    task: Reference = "habitat_sdb.trainers.navigation:NavigationTask"
    # Builds the network to train, from the config, the tokenizer and the width of a view's features.
    network: Reference = "habitat_sdb.policies.model:navigation_network"
    federated: bool = False
    navigates: bool = True  # whether that network is a policy


TRAINERS = {
    "central": Trainer(),
    "federated": Trainer(federated=True),
    "speaker": Trainer(
        task="habitat_sdb.policies.speaker.training:SpeakerTask",
        network="habitat_sdb.policies.speaker.model:speaker_network",
        navigates=False,
    ),
}


def resolve(reference: Reference) -> Callable[..., Any]:
    return resolve_name(reference) if isinstance(reference, str) else reference
