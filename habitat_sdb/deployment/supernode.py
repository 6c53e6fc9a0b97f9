"""Flower's SuperNode, run so that it exits after any error and its exit status tells whether it was refused.

The stock program logs an error when it loses its SuperLink or a message, but may stay alive, and it has one exit status
for every failure. Run as a program, this module takes the stock one's arguments.
"""

import logging
import os
import signal
import threading
import traceback
from importlib.metadata import entry_points

from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE
from flwr.supercore.error import ApiErrorCode

# The exit status when the SuperLink does not know the node's key, or counts the node as connected already.
REFUSED = 77
# A SuperLink counts a killed node as connected for at most this long.
HEARTBEAT_TIMEOUT_S = (HEARTBEAT_PATIENCE + 1) * HEARTBEAT_DEFAULT_INTERVAL

_ACTIVATION_FAILED = f"[code: {ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED.value}]"
_GRACE_S = 3


class _ExitOnError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _ACTIVATION_FAILED in record.getMessage():
            os._exit(REFUSED)
        # On SIGTERM the node signs off, so that it may connect again at once.
        threading.Timer(_GRACE_S, os.kill, (os.getpid(), signal.SIGTERM)).start()


def main() -> None:
    """Runs the stock SuperNode until it stops or logs an error, and then ends the process."""
    (program,) = entry_points(group="console_scripts", name="flower-supernode")
    run = program.load()
    logging.getLogger("flwr").addHandler(_ExitOnError(logging.ERROR))
    try:
        run()
    except Exception:
        traceback.print_exc()
    finally:
        # The thread of its Runtime API would keep the process alive.
        os._exit(1)


if __name__ == "__main__":
    main()
