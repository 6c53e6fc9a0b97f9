"""Signals, Ctrl-C and a closed output ask a trainer to checkpoint and leave."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# EX_TEMPFAIL of sysexits.h: the work is unfinished, and the same command carries it on.
EXIT_STATUS = 75

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP") if hasattr(signal, name)]
_asked = threading.Event()


class Preempted(Exception):
    """Work was left unfinished on request. Once it leaves a trainer, the run has been saved."""

    def __init__(self, message: str = "Stopped on request, unfinished. Run it again to resume.") -> None:
        super().__init__(message)


@contextmanager
def deferred() -> Iterator[None]:
    """Makes the signals only set `requested` within the block. One that is ignored, as under nohup, stays so."""
    settable = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {
        number: signal.signal(number, _on_signal) for number in settable if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        # An outer block must still learn of the request.
        if _on_signal not in before.values():
            _asked.clear()


def _on_signal(number: int, _: object) -> None:
    request()
    if number == signal.SIGINT:
        # A second Ctrl-C leaves at once.
        signal.signal(number, signal.default_int_handler)


def request() -> None:
    _asked.set()


def requested() -> bool:
    return _asked.is_set()
