"""A run's measurements, written to metrics.jsonl and to TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from habitat_sdb.common.files import write_bytes
from habitat_sdb.configs.loading import flatten


class RunLog:
    def __init__(self, folder: Path, resumed_at: int) -> None:
        """Forgets what was logged after the checkpoint, since those steps are about to be taken again."""
        from torch.utils.tensorboard import SummaryWriter

        path = folder / "metrics.jsonl"
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        write_bytes(path, b"".join(line + b"\n" for line in whole_lines if json.loads(line)["step"] <= resumed_at))
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_at + 1)

    def write(self, step: int, kind: str, values: Mapping[str, Any]) -> None:
        self._file.write(json.dumps({"step": step, "kind": kind, **values}) + "\n")
        for name, value in flatten(values).items():
            if isinstance(value, int | float):
                self._board.add_scalar(f"{kind}/{name}", value, step)

    def close(self) -> None:
        self._file.close()
        self._board.close()
