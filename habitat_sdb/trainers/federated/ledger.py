"""How often each house's data has gone into a private round, which is what its epsilon follows from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, write_json
from habitat_sdb.configs.federated import PrivacyConfig
from habitat_sdb.runs.log import read_log
from habitat_sdb.runs.progress import Progress
from habitat_sdb.trainers.federated import privacy


class Ledger:
    """It has a file of its own, since a round that was lost to a crash and taken again has been released twice."""

    def __init__(self, run: Path, config: PrivacyConfig, progress: Progress, houses: Sequence[str]) -> None:
        self._path = run / "privacy.json"
        self._config = config
        self._private = config.mode != "none"
        self._draws = Counter[str]()
        if self._private and progress.step:
            self._draws = distributed.on_main(lambda: self._stored(progress, houses))

    def check_budget(self, coming: Iterable[Sequence[str]]) -> None:
        """`coming` lists the houses of each round that is left, which follow from the seed."""
        if self._private and self._config.max_epsilon is not None:
            spent = self._epsilon(self._draws + Counter(house for drawn in coming for house in drawn))
            if spent > self._config.max_epsilon:
                raise UserError(
                    f"These rounds would spend epsilon {spent:.3g}, past privacy.max_epsilon. "
                    "Lower federated.rounds, or begin a run with more privacy.noise."
                )

    def charge(self, drawn: Sequence[str]) -> None:
        if self._private:
            self._draws.update(drawn)
            distributed.on_main(lambda: write_json(self._path, dict(self._draws)))

    def spent(self) -> dict[str, float]:
        return {"epsilon": self._epsilon(self._draws)} if self._private else {}

    def record(self) -> dict[str, Any]:
        """For the checkpoint."""
        return {"draws": dict(self._draws), **self.spent()} if self._private else {}

    def _epsilon(self, draws: Counter[str]) -> float:
        return privacy.epsilon([self._config.noise] * max(draws.values(), default=0), self._config.delta)

    def _stored(self, progress: Progress, houses: Sequence[str]) -> Counter[str]:
        draws = Counter[str](read_json(self._path, dict[str, int]) if self._path.exists() else {})
        if progress.draws is not None:
            return draws | Counter[str](progress.draws)
        # A checkpoint from before the ledger has only its log. Every house is charged for a round that the log lacks.
        rounds = [row for row in read_log(self._path.parent) if row["kind"] == "round"]
        logged = Counter[str](client["house"] for row in rounds for client in row["clients"])
        return draws | (logged + Counter(dict.fromkeys(houses, max(progress.step - len(rounds), 0))))
