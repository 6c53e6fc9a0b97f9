"""The privacy ledger, which counts the private rounds that each client has been in. Epsilon follows from it."""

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


class PrivacyLedger:
    """Counts each client's releases in the run's privacy.json. It does nothing while privacy is off.

    The file is apart from the checkpoint, because a round that is taken again after a crash is released twice.
    """

    def __init__(self, run: Path, config: PrivacyConfig, progress: Progress, clients: Sequence[str]) -> None:
        self._path = run / "privacy.json"
        self._config = config
        self._enabled = config.mode != "none"
        self._releases = Counter[str]()
        if self._enabled and progress.step:
            self._releases = distributed.on_main(lambda: self._read_releases(progress, clients))

    def check_budget(self, remaining_rounds: Iterable[Sequence[str]]) -> None:
        """Refuses a run that would pass `privacy.max_epsilon`. It is given the clients of each round that is left."""
        if not self._enabled or self._config.max_epsilon is None:
            return
        planned = Counter(client for sampled in remaining_rounds for client in sampled)
        epsilon = self._epsilon(self._releases + planned)
        if epsilon > self._config.max_epsilon:
            raise UserError(
                f"These rounds would spend epsilon {epsilon:.3g}, past privacy.max_epsilon. "
                "Lower federated.rounds, or begin a run with more privacy.noise."
            )

    def charge(self, sampled: Sequence[str]) -> None:
        """Counts one more release for each of these clients, and writes the ledger."""
        if self._enabled:
            self._releases.update(sampled)
            distributed.on_main(lambda: write_json(self._path, dict(self._releases)))

    def log_fields(self) -> dict[str, float]:
        """Returns the epsilon of the client with the most releases, as a field of the round's log."""
        if not self._enabled:
            return {}
        return {"epsilon": self._epsilon(self._releases)}

    def progress_fields(self) -> dict[str, Any]:
        """Returns the counts and epsilon as fields of the checkpoint's `Progress`."""
        if not self._enabled:
            return {}
        return {"draws": dict(self._releases), **self.log_fields()}

    def _epsilon(self, releases: Counter[str]) -> float:
        most_releases = max(releases.values(), default=0)
        return privacy.epsilon([self._config.noise] * most_releases, self._config.delta)

    def _read_releases(self, progress: Progress, clients: Sequence[str]) -> Counter[str]:
        """Returns the larger of the file's and the checkpoint's count for each client."""
        in_file = Counter[str]()
        if self._path.exists():
            in_file.update(read_json(self._path, dict[str, int]))
        if progress.draws is not None:
            return in_file | Counter[str](progress.draws)
        # An older checkpoint has no counts, so the log gives them. All clients are charged for a round that it lacks.
        rounds = [row for row in read_log(self._path.parent) if row["kind"] == "round"]
        logged = Counter[str](report["house"] for row in rounds for report in row["clients"])
        unlogged = Counter(dict.fromkeys(clients, max(progress.step - len(rounds), 0)))
        return in_file | (logged + unlogged)
