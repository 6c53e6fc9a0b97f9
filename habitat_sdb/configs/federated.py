"""The settings of federated training and of its differential privacy."""

from dataclasses import dataclass, field

from habitat_sdb.common.plugins import AGGREGATORS, Registry
from habitat_sdb.configs.section import Section, one_of, within

# Users' strategies. The built-in ones are in trainers/federated/factory.py, which brings in PyTorch.
STRATEGIES = Registry(
    "pfednavi", "pfednavi_all_layers", "fedvln", "fedvln_finetune", "fedprox", "fedper", "ditto", "fedala", "alone"
)
register_strategy = STRATEGIES.register

# Settings that only some of the built-in methods read, and those methods.
_METHODS_THAT_READ = {
    ("alpha_lr", "alpha_steps", "alpha_threshold"): ("pfednavi",),
    ("w_init", "w_optimiser", "w_lr", "w_steps", "w_max_steps"): ("pfednavi", "pfednavi_all_layers"),
    ("finetune_epochs", "finetune_lr_factor"): ("fedvln_finetune",),
    ("prox_mu",): ("fedprox",),
    ("ditto_lambda",): ("ditto",),
    ("head",): ("fedper", "fedala"),
    ("ala_lr", "ala_sample", "ala_threshold", "ala_max_passes"): ("fedala",),
}


@dataclass
class FederatedConfig(Section):
    """The settings under `federated.`. Those that begin with alpha_ and w_ are pFedNavi's, and ala_ FedALA's."""

    prefix = "federated."
    resume_keys = ("rounds", "validate_every", "checkpoint_every", "memory_gb", "wait_s", "timeout_s")

    method: str = "pfednavi"
    clients: list[str] = field(default_factory=list)
    rounds: int = within(365, 1)
    participation: float = within(0.2, 1e-6, 1)
    local_epochs: float = within(5.0, 1e-6)
    finetune_epochs: float = within(5.0, 1e-6)
    finetune_lr_factor: float = within(1.0, 1e-6)
    server_lr: float = within(1.0, 0)
    alpha_lr: float = within(0.1, 0)
    alpha_steps: int = within(2, 0)
    alpha_threshold: float = within(0.6, 0)
    w_init: float = within(0.5, 0, 1)
    w_optimiser: str = one_of("adam", "sgd")
    w_lr: float = within(0.1, 0)
    w_steps: int = within(1, 0)
    w_max_steps: int = within(50, 0)
    prox_mu: float = within(0.01, 0)
    ditto_lambda: float = within(1.0, 0)
    head: list[str] = field(default_factory=list)
    ala_lr: float = within(1.0, 0)
    ala_sample: float = within(0.8, 1e-6, 1)
    ala_threshold: float = within(0.1, 0)
    ala_max_passes: int = within(50, 1)
    target_loss: float = within(3.0, 0)
    validate_every: int = within(1, 1)
    checkpoint_every: int = within(5, 1)
    memory_gb: float = within(4.0, 0)
    aggregator: str = "mean"
    wait_s: float = within(120.0, 0)
    timeout_s: float = within(3600.0, 1)
    max_examples: int = within(100_000, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        AGGREGATORS.check("federated.aggregator", [self.aggregator])
        STRATEGIES.check("federated.method", [self.method])

    def unread_settings(self) -> dict[str, str]:
        """Returns the keys that this method does not read, each with what it needs. A plug-in may read any."""
        if self.method in STRATEGIES:
            return {}
        return {
            self.prefix + name: f"federated.method={' or '.join(methods)}"
            for names, methods in _METHODS_THAT_READ.items()
            if self.method not in methods
            for name in names
        }


@dataclass
class PrivacyConfig(Section):
    """The settings under `privacy.`. The noise's standard deviation is `noise` times `clip`."""

    prefix = "privacy."
    resume_keys = ("max_epsilon",)

    mode: str = one_of("none", "central", "local")
    clip: float = within(1.0, 1e-9)
    noise: float = within(1.0, 1e-6)
    delta: float = within(1e-5, 1e-30, 0.5)
    max_epsilon: float | None = within(None, 0)
