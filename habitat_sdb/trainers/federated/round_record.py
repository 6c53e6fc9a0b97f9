"""The bookkeeping of one round: its clients' reports, its traffic and its time."""

import time
from collections import Counter
from typing import Any

from habitat_sdb.common.timing import stopwatch


class RoundRecord:
    """Collects what a round's line in the log holds. The round's time runs from when this is made."""

    def __init__(self, round: int, bytes_down: int) -> None:
        self.round = round
        self.reports: list[dict[str, Any]] = []
        # The bytes that each client uploaded, for those whose update was accepted.
        self.accepted: dict[str, int] = {}
        self._bytes_down = bytes_down
        # This discards the times of whatever ran before the round.
        stopwatch.take()
        self._started = time.perf_counter()

    @property
    def loss(self) -> float | None:
        """Returns the mean loss over all clients' local steps, or None if no client reported one."""
        trained = [report for report in self.reports if "loss" in report]
        if not trained:
            return None
        total = sum(report["loss"] * report["iterations"] for report in trained)
        return total / sum(report["iterations"] for report in trained)

    def log_fields(self) -> dict[str, Any]:
        """Ends the round's time, and returns the fields of its line in the log."""
        seconds = time.perf_counter() - self._started
        stage_seconds = Counter[str]()
        for report in self.reports:
            stage_seconds.update(report.pop("seconds", {}))
        exchange_seconds = max(seconds - sum(stage_seconds.values()), 0)
        return {
            "loss": self.loss,
            "gradient_steps": sum(report.get("iterations", 0) for report in self.reports),
            "bytes_up": sum(self.accepted.values()),
            "bytes_down": self._bytes_down,
            "stage_seconds": {**stage_seconds, "exchange": exchange_seconds, "total": seconds},
            "seconds": stopwatch.take(),
            "clients": self.reports,
        }
