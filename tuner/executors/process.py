"""Starts child processes that always end with their parent, however the parent ends.

`Child` is such a process, with a pipe to its parent. `Worker` builds on `Child`: it keeps an object
in the child and calls the object's methods with a deadline. Compilers and GPU kernels run in
workers, so that a crash or a hang loses only one call.
"""

import contextlib
import functools
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tuner import settings
from tuner.errors import TuneError
from tuner.export.deploy import without_export

Action = str | Callable[..., Any]
"""The name of a method of a worker's object, or a function that takes the object first."""

# The child's program, which calls `main` below. `python -c` puts the working folder on `sys.path`
# as an empty entry. That entry is removed, since a user's `tuner.py` or `aiter/` may lie there.
_START = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as p; p.main()"
# How long a child that is asked to end may take to release its locks.
GRACE_S = 5
# Each child starts this shell script, which ends the child when the child's parent ends. Being a
# separate process, the script works even if the child hangs in the GPU driver.
_WATCHDOG = f"""
trap '' TERM
# Standard input is a pipe from the child's parent, so this returns when that parent has ended.
read -r _
# Ask the child's process group to end, and wait for the child, which is this script's parent.
kill -TERM 0
for _ in $(seq {10 * GRACE_S}); do kill -0 $PPID && sleep 0.1; done
# The script's argument is the child's scratch folder.
rm -rf -- "$0"
kill -KILL 0
"""


class WorkerLostError(Exception):
    """A worker ended, or gave no answer in time."""

    def __init__(self, cause: str, *, hung: bool = False, killed: bool = False) -> None:
        super().__init__(cause)
        self.hung = hung
        self.killed = killed
        """Whether the worker got SIGKILL from outside, as the system does when memory runs out."""


class CallDroppedError(Exception):
    """A worker ended before it began a queued call, so the call may safely be sent again."""


class Child:
    """Runs `main(connection)` in a new Python process and process group.

    The child gets this process's `tuner.settings`, and a scratch folder that holds its output and
    its temporary files.
    """

    def __init__(self, main: Callable[[Connection], None], niceness: int = 0) -> None:
        self.connection, child_end = multiprocessing.Pipe()
        self.scratch = Path(tempfile.mkdtemp(prefix="tune-worker-"))
        # The variables that an export's `apply.sh` sets are removed. With them, AITER or torch
        # would run the exported kernels when the child times the library's default.
        environment = without_export(os.environ) | {
            "TMPDIR": str(self.scratch),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # numpy's thread pool would only slow the start
        }
        with child_end, (self.scratch / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(child_end.fileno()), self.scratch],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
                env=environment,
            )
        if niceness:
            os.setpriority(os.PRIO_PROCESS, self.process.pid, os.nice(0) + niceness)
        self.connection.send(settings.current())
        self.connection.send(main)

    def end(self, grace_s: float = 0) -> None:
        """Kills the process and its children. With `grace_s`, it first sends SIGTERM and waits."""
        if grace_s:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, signal.SIGTERM)
                self.process.wait(grace_s)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # A process that is stuck in the GPU driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=10)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def last_words(self) -> str:
        """Returns how the process ended, with its last line of output."""
        try:
            code = self.process.wait(timeout=10)
            lines = (self.scratch / "output").read_text(errors="replace").strip().splitlines()
        except (subprocess.TimeoutExpired, OSError):
            return "the worker stopped answering"
        ending = f"exit code {code}"
        if code < 0:  # ended by the signal `-code`
            ending = signal.strsignal(-code) or "killed"
        return f"{ending}: {lines[-1][:300]}" if lines else ending


class Worker:
    """Hosts an object in a child process, so that a crash or a hang loses only one call.

    The process starts on first use, and again after a loss. It runs one call at a time.
    """

    def __init__(self, factory: Callable[[], object], niceness: int = 0) -> None:
        self._main = functools.partial(answer_calls, factory)
        self._niceness = niceness
        self._child: Child | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def start(self) -> Child:
        """Starts the process unless it is running, and returns it."""
        with self._lock:
            if self._closed:
                raise InterruptedError("the run is over")
            self._child = self._child or Child(self._main, self._niceness)
            return self._child

    def call(self, action: Action, *arguments: object, deadline_s: float | None) -> Any:
        """Runs an action, and waits for its result.

        Raises:
            TuneError: The action raised this error. Any other exception ends the worker.
            WorkerLostError: The worker ended, or gave no answer by the deadline.
            InterruptedError: The worker was stopped with `for_good`, and will not restart.
        """
        await_answer = self._send(self.start(), action, arguments)
        return await_answer(deadline_s)

    def submit(self, action: Action, *arguments: object) -> Callable[[float | None], Any]:
        """Queues a call, and returns the function that waits for its answer until a deadline.

        Take the answers in the order of the calls. Both `submit` and the returned function raise
        `CallDroppedError` if the worker is not running. The returned function can also raise the
        same errors as `call`.
        """
        child = self._child
        if child is None:
            raise CallDroppedError
        return self._send(child, action, arguments)

    def _send(
        self, child: Child, action: Action, arguments: tuple[object, ...]
    ) -> Callable[[float | None], Any]:
        # If the worker has died, the send fails here and `_answer` reports the loss.
        with contextlib.suppress(OSError):
            child.connection.send((action, arguments))
        return functools.partial(self._answer, child)

    def _answer(self, child: Child, deadline_s: float | None) -> Any:
        """Waits for the next answer of `child`, and stops the worker if none comes."""
        if child is not self._child and not self._closed:
            raise CallDroppedError  # the worker died on an earlier call, before reaching this one
        try:
            if not child.connection.poll(deadline_s):
                self.stop()
                raise WorkerLostError(f"no answer in {deadline_s:.0f} s", hung=True)
            result, error = child.connection.recv()
        except (EOFError, OSError):
            if self._closed:
                raise InterruptedError("the run is over") from None
            cause = child.last_words()
            killed = child.process.returncode == -signal.SIGKILL
            self.stop()
            raise WorkerLostError(cause, killed=killed) from None
        if error:
            raise error
        return result

    def stop(self, *, for_good: bool = False, grace_s: float = 0) -> None:
        """Ends the process. With `for_good`, later calls raise instead of restarting it."""
        with self._lock:
            self._closed |= for_good
            child, self._child = self._child, None
        if child:
            child.end(grace_s)


def answer_calls(factory: Callable[[], object], connection: Connection) -> None:
    """Creates the worker's object, and then runs each action that arrives on `connection`.

    Each answer is a pair of a result and an error, of which one is None.
    """
    get_object = functools.cache(factory)
    # Create the object before the first call arrives. If that fails, each call tries again and
    # answers with the error.
    with contextlib.suppress(TuneError):
        get_object()
    while True:
        action, arguments = connection.recv()
        try:
            if isinstance(action, str):
                result = getattr(get_object(), action)(*arguments)
            else:
                result = action(get_object(), *arguments)
            connection.send((result, None))
        except TuneError as error:
            connection.send((None, error))


def main() -> None:
    """Runs in a new `Child`: applies the settings, and calls the function that the parent sends."""
    # After a fault, ROCm would dump the GPU's whole memory into the working folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A library such as AITER may be building a module, and must get to remove its lock file.
    signal.signal(signal.SIGTERM, _raise_on_sigterm)
    _, pipe_descriptor, scratch = sys.argv
    subprocess.Popen(["sh", "-c", _WATCHDOG, scratch])
    connection = Connection(int(pipe_descriptor))
    try:
        # The parent sends two messages: the settings, and then the function to run.
        settings.apply(connection.recv())
        child_main = connection.recv()
        child_main(connection)
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        traceback.print_exc()
        # The parent reports the last line as the cause.
        print(f"{type(error).__name__}: {error}".partition("\n")[0], file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _raise_on_sigterm(*_: object) -> None:
    """Turns SIGTERM into an exception, so that `finally` blocks run before the process ends."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second SIGTERM must not stop the clean-up
    raise KeyboardInterrupt
