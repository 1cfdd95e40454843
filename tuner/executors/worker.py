"""The inside of a child process, be it a runner, a GPU's worker or a compiler."""

import contextlib
import functools
import os
import resource
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from tuner import settings
from tuner.errors import TuneError

# How long a child that is asked to end may take to release its locks.
GRACE_S = 5
# Standard input closes when the parent ends, however it ends. A process of its own still sees that
# when we hang in a driver, or were killed first, and it takes our compilers with it.
_WATCHDOG = f"""
trap '' TERM; read -r _; kill -TERM 0
for _ in $(seq {10 * GRACE_S}); do kill -0 $PPID && sleep 0.1; done
rm -rf -- "$0"; kill -KILL 0
"""


def answer_calls(factory: Callable[[], object], connection: Connection) -> None:
    """Makes one object, then runs each method or function that arrives on it."""
    target = functools.cache(factory)
    with contextlib.suppress(TuneError):  # the first call hears of it
        target()
    while True:
        action, arguments = connection.recv()
        try:
            is_method = isinstance(action, str)
            call = getattr(target(), action) if is_method else functools.partial(action, target())
            connection.send((call(*arguments), None))
        except TuneError as error:
            connection.send((None, error))


def main() -> None:
    # After a fault, ROCm would dump the GPU's whole memory into the working folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Unwinding lets a library that is building its modules remove its lock file.
    signal.signal(signal.SIGTERM, _unwind)
    subprocess.Popen(["sh", "-c", _WATCHDOG, sys.argv[2]])
    connection = Connection(int(sys.argv[1]))
    try:
        settings.apply(connection.recv())
        connection.recv()(connection)
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        traceback.print_exc()
        # The parent reports the last line as the cause.
        print(f"{type(error).__name__}: {error}".partition("\n")[0], file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _unwind(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second request must not cut it short
    raise KeyboardInterrupt
