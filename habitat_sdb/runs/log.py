"""A run's measurements, written to metrics.jsonl and to dashboards, and its log for people to read."""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from habitat_sdb.common import distributed, preemption
from habitat_sdb.common.files import write_bytes
from habitat_sdb.configs.loading import flatten
from habitat_sdb.configs.schema import Config
from habitat_sdb.runs.dashboards import Dashboard, TensorBoard, WeightsAndBiases

_PACE_LINES = 5
# The longest that a job which is making progress stays silent.
_QUIET_S = 60


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Returns the rows of metrics.jsonl, without any that a kill or a full disk cut short."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class RunLog(ExitStack):
    """A run's open logs. With several ranks, only the first one's writes anything."""

    def __init__(self, folder: Path, resumed_at: int) -> None:
        """Forgets what was logged after the checkpoint, since those steps are about to be taken again."""
        super().__init__()
        self._folder = folder
        self._resumed_at = resumed_at
        self._active = distributed.is_main()
        self._dashboards: list[Dashboard] = []
        self._last_said = time.monotonic()
        # The pace is that of the last few lines, so that compiling at the start does not skew it for long.
        self._recent = deque([(self._last_said, resumed_at)], _PACE_LINES)
        if self._active:
            path = folder / "metrics.jsonl"
            kept = [row for row in read_log(folder) if resumed_at > 0 and row["step"] <= resumed_at]
            write_bytes(path, "".join(json.dumps(row) + "\n" for row in kept).encode())
            self._file = self.enter_context(path.open("a", encoding="utf-8", buffering=1))
            self._text = self.enter_context((folder / "log.txt").open("a", encoding="utf-8", buffering=1))
            self.push(self._note_ending)

    def open_dashboards(self, config: Config) -> None:
        """Starts TensorBoard's log, and that of Weights & Biases if the config asks for it."""
        if not self._active:
            return
        kinds = (TensorBoard, WeightsAndBiases) if config.train.wandb else (TensorBoard,)
        for kind in kinds:
            dashboard = kind(self._folder, config, self._resumed_at)
            self._dashboards.append(dashboard)
            self.callback(dashboard.close)

    def write(self, step: int, kind: str, values: Mapping[str, Any]) -> None:
        """Adds a row to metrics.jsonl, and its numbers to the dashboards."""
        if not self._active:
            return
        self._file.write(json.dumps({"step": step, "kind": kind, **values}) + "\n")
        scalars = {f"{kind}/{name}": value for name, value in flatten(values).items() if isinstance(value, int | float)}
        for dashboard in self._dashboards:
            dashboard.add_scalars(scalars, step)

    def write_gif(self, step: int, name: str, gif: bytes) -> None:
        """Adds an animation to the dashboards."""
        for dashboard in self._dashboards:
            dashboard.add_gif(name, gif, step)

    def progress(self, unit: str, step: int, last: int, loss: float | None, always: bool = False) -> None:
        """Logs the rate and the time left. Call it at every step: one with no loss gets a line only after a silence."""
        if loss is None and not always and time.monotonic() - self._last_said < _QUIET_S:
            return
        earlier_time, earlier_step = self._recent[0]
        pace_s = (time.monotonic() - earlier_time) / max(step - earlier_step, 1)
        self._recent.append((time.monotonic(), step))
        rate = f"{1 / pace_s:.3g} a second" if pace_s < 1 else f"{pace_s:.1f} s each"
        parts = [rate, f"{tqdm.format_interval(pace_s * (last - step))} left"]
        if loss is not None:
            parts.insert(0, f"loss {loss:.4g}")
        self.say(f"{unit} {step:,} of {last:,}: {', '.join(parts)}", shown=not sys.stderr.isatty())

    def say(self, text: str, shown: bool = True) -> None:
        """Adds a line to log.txt and, if `shown`, prints it."""
        if not self._active:
            return
        self._last_said = time.monotonic()
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n"
        self._text.write(line)
        try:
            if shown:
                tqdm.write(line, sys.stderr, end="")
        except OSError:
            # The pipe or the terminal has closed. Nothing more may be written to it on the way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            preemption.request()

    def _note_ending(self, _: object, error: BaseException | None, __: object) -> None:
        with suppress(OSError):
            self.say("Finished." if error is None else str(error) or repr(error), shown=False)
