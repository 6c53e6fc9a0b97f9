"""Flower's programs and the proxy, as children that never outlive us."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from habitat_sdb.common.errors import UserError
from habitat_sdb.deployment.credentials import LOOPBACK

_SET_PARENT_DEATH_SIGNAL = 1
_START_S = 120
_STOP_S = 5
_TAIL_BYTES = 1 << 16


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def listens(host: str, port: int) -> bool:
    try:
        with socket.create_connection((host, port), _STOP_S):
            return True
    except OSError:
        return False


def flower_program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


@contextmanager
def workplace(folder: Path) -> Iterator[Path]:
    """Holds the folder, and gives a private one for Flower's own files and the secrets that guard its APIs."""
    try:
        with FileLock(folder / ".lock", blocking=False), tempfile.TemporaryDirectory() as scratch:
            for name in ("secret", "password"):
                Path(scratch, name).write_text(secrets.token_hex())
            os.environ["FLWR_HOME"] = scratch
            yield Path(scratch)
    except Timeout as error:
        raise UserError(f"Another process is using {folder}.") from error


class Child:
    def __init__(self, command: list, log: Path) -> None:
        self.log = log
        self._name = log.stem
        with log.open("wb") as file:
            # In a session of its own it gets no Ctrl-C, and so still answers while we save.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                preexec_fn=_die_with_parent,
                start_new_session=True,
            )

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._process.kill()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def has_said(self, text: str) -> bool:
        """Of late."""
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - _TAIL_BYTES, 0))
            return text.encode() in file.read()

    def check(self) -> None:
        if not self.alive:
            raise UserError(f"{self._name} has stopped. {self.log} says why.")

    def wait_for(self, port: int) -> None:
        deadline = time.monotonic() + _START_S
        while time.monotonic() < deadline:
            self.check()
            if listens(LOOPBACK, port):
                return
            time.sleep(0.1)
        raise UserError(f"{self._name} did not start. See {self.log}.")


_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _die_with_parent() -> None:
    if _prctl:
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
