"""Defines the runner, the process that tunes shapes on one GPU, and the messages that it exchanges.

The driver, which is the command's main process, sends each shape as a `Job`. The runner tunes the
shape in a thread (a `Race`), and answers with a `RaceResult` or a `RaceDiscarded`. In between, the
runner asks the driver for the builds that its cache lacks. The runner writes no table and no
journal.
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
    """Asks the driver to compile. The driver answers each recipe with a `Built`."""

    recipes: dict[BuildKey, Recipe]
    priority: float


class Built(NamedTuple):
    """The driver's answer for one recipe."""

    key: BuildKey
    outcome: Build | Failure
    blob: bytes | None = None
    """The build's file, the first time that a runner on another machine needs it."""


class RaceDiscarded(NamedTuple):
    """Says that a race's timings were discarded, because another process used the GPU."""

    problem: Problem
    cause: str = ""
    """The evidence that the GPU was shared. It is empty if another race has reported it."""


class Stop(NamedTuple):
    """Asks a runner to end. The runner sends its unfinished races, then echoes this message."""

    waits_for_library: bool
    """Whether to wait for a library, such as AITER, that is still compiling its own modules."""


def serve(
    request: Request, elapsed_s: float, bench: IsolatedBench, receive: Receive, send: Send
) -> None:
    """Runs the driver's jobs until a `Stop`. `elapsed_s` is how much of the budget is spent."""
    Runner(replace(request, started=time.monotonic() - elapsed_s), bench, send).serve(receive)


class Runner:
    """Starts a thread for each job, and owns the GPU context that those threads share."""

    def __init__(self, request: Request, bench: IsolatedBench, send: Send) -> None:
        self._send_unlocked, self._send_lock = send, threading.Lock()
        self._builds = _RemoteBuildQueue(self._send)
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
        """Starts the job's race in a thread, at least `stagger_s` after the previous race.

        Races that start together also end together, which would leave the GPU idle in between.
        """
        race = Race(self._gpu, job)
        self._races[job.task.problem] = race
        now = time.monotonic()
        self._last_start = max(now, self._last_start + self._gpu.request.settings.stagger_s)
        arguments = job.task.problem, race, self._gpu.bench.disturbances
        thread = threading.Timer(self._last_start - now, self._run, arguments)
        thread.daemon = True
        thread.start()

    def _run(self, problem: Problem, race: Race, disturbances_at_start: int) -> None:
        """Runs a race, and sends the driver its result or its exception."""
        answer: object
        try:
            answer = race.run()
            # Any race that finds this GPU shared or lost counts a disturbance. That also casts
            # doubt on the timings of the races that ran beside it.
            if self._gpu.bench.disturbances != disturbances_at_start:
                answer = RaceDiscarded(problem)
        except SharedGpuError as sharing:
            answer = RaceDiscarded(problem, str(sharing))
        except (GpuLostError, TuneError) as error:
            answer = error
        except Exception:
            answer = RuntimeError(f"a race failed in its runner:\n{traceback.format_exc()}")
        with self._send_lock:
            # A race that is missing here has already been sent as unfinished, by `_stop`.
            if self._races.pop(problem, None):
                self._send_unlocked(answer)

    def _stop(self, stop: Stop) -> None:
        with self._send_lock:
            while self._races:
                _, race = self._races.popitem()
                self._send_unlocked(race.unfinished())
        if stop.waits_for_library and self._gpu.preparing.locked():
            self._send(
                "The budget has ended; waiting for a library to finish compiling its modules."
            )
            self._gpu.preparing.acquire()  # blocks until the library's build ends
        self._send(stop)

    def _send(self, message: object) -> None:
        with self._send_lock, contextlib.suppress(OSError):  # the driver has ended
            self._send_unlocked(message)


class _RemoteBuildQueue:
    """A `BuildQueue` that looks in this machine's cache, and asks the driver on a cache miss."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._cache = KernelCache()
        self._futures: dict[BuildKey, Future[Build | Failure]] = {}
        self._lock = threading.Lock()

    def submit(
        self, recipes: Iterable[Recipe], priority: float = 0
    ) -> list[Future[Build | Failure]]:
        futures, uncached = [], {}
        with self._lock:
            for recipe in recipes:
                key = recipe.digest, recipe.toolchain()
                future = self._futures.get(key)
                if future is None:
                    future = self._futures[key] = Future()
                    if cached := self._cache.get(*key):
                        future.set_result(cached)
                    else:
                        uncached[key] = recipe
                futures.append(future)
        if uncached:
            self._send(WantBuilds(uncached, priority))
        return futures

    def take(self, built: Built) -> None:
        """Completes a build's future with the driver's answer, and caches any attached file."""
        outcome = built.outcome
        with self._lock:
            future = self._futures[built.key]
            if isinstance(outcome, Failure) and not outcome.lasting:
                # The machine was at fault, so a later request should compile the recipe again.
                del self._futures[built.key]
        if isinstance(outcome, Build):
            if built.blob is not None:
                self._cache.put_blob(built.blob)
            outcome = replace(outcome, file=self._cache.blob_path(outcome.file.name))
        future.set_result(outcome)
