"""Defines the runner, which is the process that runs one GPU's races, and its messages.

The driver sends each shape as a `Job`, and gets a `RaceResult` or a `Void` back. In between, the
runner asks for the builds that its cache lacks. It writes no table and no journal.
"""

import contextlib
import threading
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, BuildKey, Failure, Recipe
from tuner.errors import TuneError
from tuner.executors import Receive, Send
from tuner.executors.isolated import IsolatedBench
from tuner.measure.trial import GpuLostError, SharedGpuError
from tuner.ops.problem import Problem
from tuner.search.race import Job, Race
from tuner.search.request import Request
from tuner.search.screening import GpuContext


class WantBuilds(NamedTuple):
    """Asks the driver to compile. It answers each recipe with a `Built`."""

    recipes: dict[BuildKey, Recipe]
    priority: float


class Built(NamedTuple):
    """The driver's answer for one recipe."""

    key: BuildKey
    outcome: Build | Failure
    blob: bytes | None = None
    """The build's file, the first time that a runner on another machine needs it."""


class Void(NamedTuple):
    """A race whose timings cannot be trusted, since another process used the GPU."""

    problem: Problem
    cause: str = ""
    """The evidence that the GPU was shared. It is empty if another race has reported it."""


class Stop(NamedTuple):
    """Asks a runner to end. It sends its unfinished races' trials, and then echoes this message."""

    waits_for_library: bool
    """Whether a library that is building its modules may finish first."""


def serve(
    request: Request, elapsed_s: float, bench: IsolatedBench, receive: Receive, send: Send
) -> None:
    """Runs the driver's jobs until a `Stop`. `elapsed_s` is how much of the budget is spent."""
    Runner(replace(request, started=time.monotonic() - elapsed_s), bench, send).serve(receive)


class Runner:
    """Starts a thread for each job, and owns what they share: the GPU's worker and builds."""

    def __init__(self, request: Request, bench: IsolatedBench, send: Send) -> None:
        self._send_unlocked, self._send_lock = send, threading.Lock()
        self._builds = _DriversBuilds(self._send)
        self._gpu = GpuContext(bench, self._builds, request, self._send)
        self._races: dict[Problem, Race] = {}
        self._last_start = 0.0

    def serve(self, receive: Receive) -> None:
        while True:
            match message := receive():
                case Job():
                    self._start(message)
                case Built():
                    self._builds.take(message)
                case Stop():
                    self._stop(message)
                    return

    def _start(self, job: Job) -> None:
        self._races[job.task.problem] = race = Race(self._gpu, job)
        now = time.monotonic()
        self._last_start = max(now, self._last_start + self._gpu.request.settings.stagger_s)
        arguments = job.task.problem, race, self._gpu.bench.disturbances
        thread = threading.Timer(self._last_start - now, self._run, arguments)
        thread.daemon = True
        thread.start()

    def _run(self, problem: Problem, race: Race, disturbances: int) -> None:
        answer: object
        try:
            answer = race.run()
            if self._gpu.bench.disturbances != disturbances:
                answer = Void(problem)
        except SharedGpuError as sharing:
            answer = Void(problem, str(sharing))
        except (GpuLostError, TuneError) as error:
            answer = error
        except Exception:
            answer = RuntimeError(f"a race failed in its runner:\n{traceback.format_exc()}")
        with self._send_lock:
            if self._races.pop(problem, None):
                self._send_unlocked(answer)

    def _stop(self, stop: Stop) -> None:
        with self._send_lock:
            while self._races:
                self._send_unlocked(self._races.popitem()[1].unfinished())
        if stop.waits_for_library and self._gpu.preparing.locked():
            self._send("The budget has ended; a library's build goes on until it is complete.")
            self._gpu.preparing.acquire()
        self._send(stop)

    def _send(self, message: object) -> None:
        with self._send_lock, contextlib.suppress(OSError):  # the driver has ended
            self._send_unlocked(message)


class _DriversBuilds:
    """A `BuildQueue` that looks in this machine's cache, and asks the driver for the rest."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._cache = KernelCache()
        self._futures: dict[BuildKey, Future[Build | Failure]] = {}
        self._lock = threading.Lock()

    def submit(
        self, recipes: Iterable[Recipe], priority: float = 0
    ) -> list[Future[Build | Failure]]:
        futures, absent = [], {}
        with self._lock:
            for recipe in recipes:
                key = recipe.digest, recipe.toolchain()
                if (future := self._futures.get(key)) is None:
                    future = self._futures[key] = Future()
                    if cached := self._cache.get(*key):
                        future.set_result(cached)
                    else:
                        absent[key] = recipe
                futures.append(future)
        if absent:
            self._send(WantBuilds(absent, priority))
        return futures

    def take(self, built: Built) -> None:
        """Completes a build's future with the driver's answer, and stores any file that it sent."""
        outcome = built.outcome
        with self._lock:
            future = self._futures[built.key]
            if isinstance(outcome, Failure) and not outcome.lasting:
                del self._futures[built.key]
        if isinstance(outcome, Build):
            if built.blob is not None:
                self._cache.put_blob(built.blob)
            outcome = replace(outcome, file=self._cache.blob_path(outcome.file.name))
        future.set_result(outcome)
