"""The inside of a worker process: makes one object, then answers calls of its methods."""

import contextlib
import functools
import os
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

from tuner.errors import TuneError


def serve(connection: Connection) -> None:
    target = functools.cache(connection.recv())
    with contextlib.suppress(TuneError):  # the first call hears of it
        target()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(target(), method)(*arguments), None))
        except TuneError as error:
            connection.send((None, error))


def end_with_parent(scratch: str) -> subprocess.Popen[bytes]:
    """Standard input closes when the parent ends, however it ends. Our compilers go with us.

    A process of its own still does this when we hang in a driver, or were killed first.
    """
    return subprocess.Popen(["sh", "-c", 'read -r _; rm -rf -- "$0"; kill -KILL 0', scratch])


def main() -> None:
    watchdog = end_with_parent(sys.argv[2])
    try:
        serve(Connection(int(sys.argv[1])))
    except EOFError:
        watchdog.wait()
    except Exception as error:
        traceback.print_exc()
        # The parent reports the last line as the cause.
        print(f"{type(error).__name__}: {error}".partition("\n")[0], file=sys.stderr, flush=True)
        os._exit(1)
