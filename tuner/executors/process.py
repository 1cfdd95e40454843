"""An object in a process of its own, so that a crash or a hang costs one call."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Python puts the working folder first on its path, where a user's `tuner.py` or `aiter/` may lie.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); import tuner.executors.worker as w; w.main()"
)


class WorkerLostError(Exception):
    def __init__(self, cause: str, *, hung: bool = False) -> None:
        super().__init__(cause)
        self.hung = hung


@dataclass(frozen=True)
class _Running:
    process: subprocess.Popen[bytes]
    connection: Connection
    scratch: Path


class Worker:
    """Starts on first use, and again after a loss. One thread calls it at a time."""

    def __init__(self, factory: Callable[[], object], niceness: int = 0) -> None:
        self._factory = factory
        self._niceness = niceness
        self._running: _Running | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def start(self) -> _Running:
        with self._lock:
            if self._closed:
                raise InterruptedError("the run is over")
            self._running = self._running or self._spawn()
            return self._running

    def call(self, method: str, *arguments: object, deadline_s: float) -> Any:
        """Raises the method's `TuneError`; any other exception ends the worker."""
        running = self.start()
        try:
            running.connection.send((method, arguments))
            if not running.connection.poll(deadline_s):
                self.stop()
                raise WorkerLostError(f"no answer in {deadline_s:.0f} s", hung=True)
            result, error = running.connection.recv()
        except (EOFError, OSError):
            if self._closed:
                raise InterruptedError("the run is over") from None
            cause = _last_words(running)
            self.stop()
            raise WorkerLostError(cause) from None
        if error:
            raise error
        return result

    def stop(self, *, for_good: bool = False) -> None:
        with self._lock:
            self._closed |= for_good
            running, self._running = self._running, None
        if running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running.process.pid, signal.SIGKILL)
            # A process that is stuck in the GPU driver may never end.
            with contextlib.suppress(subprocess.TimeoutExpired):
                running.process.communicate(timeout=10)
            shutil.rmtree(running.scratch, ignore_errors=True)

    def _spawn(self) -> _Running:
        ours, theirs = multiprocessing.Pipe()
        scratch = Path(tempfile.mkdtemp(prefix="tune-worker-"))
        command = [sys.executable, "-c", _START]
        with theirs, (scratch / "output").open("wb") as output:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), scratch],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ
                | {"TMPDIR": str(scratch), "PYTHONPATH": os.pathsep.join(sys.path)}
                | {"OPENBLAS_NUM_THREADS": "1"},  # numpy's pool would only slow the start
            )
        if self._niceness:
            os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + self._niceness)
        ours.send(self._factory)
        return _Running(process, ours, scratch)


def _last_words(running: _Running) -> str:
    try:
        code = running.process.wait(timeout=10)
        lines = (running.scratch / "output").read_text(errors="replace").strip().splitlines()
    except (subprocess.TimeoutExpired, OSError):
        return "the worker stopped answering"
    ending = (signal.strsignal(-code) or "killed") if code < 0 else f"exit code {code}"
    return f"{ending}: {lines[-1][:300]}" if lines else ending
