"""The inside of a worker process: makes one object, then answers calls of its methods."""

import contextlib
import functools
import os
import shutil
import signal
import sys
import threading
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


def end_with_parent(scratch: str) -> None:
    """Standard input closes when the parent ends, however it ends. Our compilers go with us."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    watchdog = threading.Thread(target=end_with_parent, args=(sys.argv[2],), daemon=True)
    watchdog.start()
    try:
        serve(Connection(int(sys.argv[1])))
    except EOFError:
        watchdog.join()
    except Exception as error:
        traceback.print_exc()
        # The parent reports the last line as the cause.
        print(f"{type(error).__name__}: {error}".partition("\n")[0], file=sys.stderr, flush=True)
        os._exit(1)
