"""Running Flower's programs and nginx as child processes that never outlive this one."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from habitat_sdb.common.errors import UserError
from habitat_sdb.deployment.credentials import LOOPBACK
from habitat_sdb.deployment.environment import FLOWER_OFFLINE

_PR_SET_PDEATHSIG = 1
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 5


def free_port() -> int:
    """Returns a loopback port that nothing listens on."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def is_listening(host: str, port: int) -> bool:
    """Returns whether a TCP connection to this address succeeds."""
    try:
        with socket.create_connection((host, port), _CONNECT_TIMEOUT_S):
            return True
    except OSError:
        return False


@contextmanager
def flower_home(folder: Path) -> Iterator[Path]:
    """Locks a node's folder, and yields a temporary FLWR_HOME that only this user can read.

    In it, `secret` guards Flower's Runtime API and `password` guards its Control API.
    """
    try:
        with FileLock(folder / ".lock", blocking=False), tempfile.TemporaryDirectory() as scratch:
            for name in ("secret", "password"):
                Path(scratch, name).write_text(secrets.token_hex())
            os.environ["FLWR_HOME"] = scratch
            yield Path(scratch)
    except Timeout as error:
        raise UserError(f"Another process is using {folder}.") from error


class ChildProcess:
    """A program that writes its output to a log, and is stopped when its `with` block ends."""

    def __init__(self, command: Sequence[str | Path], log: Path) -> None:
        self._log = log
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                command,
                env=os.environ | FLOWER_OFFLINE,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                preexec_fn=_die_with_parent,
                # In a session of its own it gets no Ctrl-C, and so still answers while this process saves.
                start_new_session=True,
            )

    def __enter__(self) -> "ChildProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()

    @property
    def exit_status(self) -> int | None:
        """Returns the program's exit status, or None while it runs."""
        return self._process.poll()

    def check_running(self) -> None:
        """Raises UserError if the program has stopped."""
        if self.exit_status is not None:
            raise UserError(f"{self._log.stem} has stopped. {self._log} says why.")

    def wait_until_listening(self, port: int) -> None:
        """Waits for the program to open this loopback port. Raises UserError if it stops or takes too long."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            self.check_running()
            if is_listening(LOOPBACK, port):
                return
            time.sleep(0.1)
        raise UserError(f"{self._log.stem} did not start. See {self._log}.")


# This is looked up ahead of time, because a child that has forked but not yet started must not load libraries.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _die_with_parent() -> None:
    """Asks Linux to terminate the calling process when its parent dies, even by SIGKILL."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
