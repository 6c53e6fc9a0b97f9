"""The record, kept in every checkpoint, of how far a run has come."""

import json
from typing import Any, Literal

import msgspec

# A federation is "federated" in one job and "deployed" across computers. "exported" holds only weights.
Kind = Literal["central", "federated", "deployed", "exported", "released"]
# Checkpoints without a `kind` tell it by the first of these keys that they have.
_KIND_BY_KEY = {"house": "exported", "homes": "deployed", "clients": "federated"}


class Best(msgspec.Struct):
    """The validation score that chose the best checkpoint."""

    step: int
    split: str
    metric: str
    value: float


class Progress(msgspec.Struct, omit_defaults=True):
    """A trainer's state apart from its tensors."""

    kind: Kind
    step: int = 0  # iterations, or a federation's rounds
    scores: dict[str, dict[str, Any]] = {}  # the last validation's, by split
    best: Best | None = None
    unvalidated: bool = False  # whether the run was stopped before a validation that was due

    # A federation's:
    by_house: dict[str, dict[str, Any]] = {}
    clients: dict[str, str] = {}  # the file that holds each client's state
    personal: list[str] = []  # the clients whose own model serves in their house
    target_round: int | None = None  # when the loss first reached federated.target_loss
    learned: bool = True  # whether any client's update has been accepted
    deployment: dict[str, Any] | None = msgspec.field(default=None, name="homes")
    draws: dict[str, int] | None = None  # how many private rounds each client has been in
    epsilon: float | None = None

    # An exported model's:
    house: str | None = None
    unfinished: str | None = None

    @classmethod
    def from_json(cls, text: str) -> "Progress":
        record = json.loads(text)
        kind = next((kind for key, kind in _KIND_BY_KEY.items() if key in record), "central")
        return msgspec.convert({"kind": kind, **record}, cls)

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @property
    def is_federation(self) -> bool:
        return self.kind in ("federated", "deployed")

    @property
    def unit(self) -> str:
        """What `step` counts."""
        return "round" if self.is_federation else "iteration"

    @property
    def chosen_by(self) -> Best | None:
        """The score that made this very step the best, if it is."""
        return self.best if self.best and self.best.step == self.step else None
