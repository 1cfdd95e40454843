"""Carries out a run: chooses the devices, refuses bad input, and tunes within the budget."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import content_hash
from tuner.devices import Device
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels.family import Ranked, merged
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.driver import Driver
from tuner.search.families import why_no_kernel
from tuner.search.gpus import GpuGroup, open_devices
from tuner.search.journal import Journal
from tuner.search.outcome import Change, Outcome
from tuner.search.plan import Action
from tuner.search.predict import predict
from tuner.search.request import PROGRESS_INTERVAL_S, Mode, Progress, Request, Task
from tuner.tables.layout import remove_temporary_files
from tuner.tables.store import Tables, noting

# How long Ctrl-C waits for the runners to hand in their unfinished races.
INTERRUPT_PATIENCE_S = 2

Work = Mapping[Device, Sequence[Task]]


def tune(request: Request, executor: Executor, progress: Progress) -> list[Outcome]:
    """Tunes the request's shapes on each of its devices, or predicts where a device is absent.

    Tables are written as shapes finish, so an interrupted run loses none of them.

    Returns:
        One outcome for each device, distinct shape and consumer.

    Raises:
        TuneError: For bad input, before anything is built; or when the disk is full.
    """
    require_writable(request.results)
    with open_devices(request, executor, progress) as (groups, absent):
        actions = dict.fromkeys(absent, Action.PREDICT)
        actions |= {group[0].card.device: Action.TUNE for group in groups}
        work, refused = {}, []
        for device, action in actions.items():
            work[device], reasons = plan.validate(request, device, progress, action)
            refused += [Outcome(p, device, Change.FAILED, reason=why) for p, why in reasons.items()]
        return execute(request, work, groups, executor, progress) + refused


def rank(
    request: Request, device: Device, progress: Progress, count: int
) -> dict[Problem, list[Ranked] | str]:
    """Returns each shape's best candidates by estimate, or why it has none. Nothing is built."""
    tasks, reasons = plan.validate(request, device, progress, Action.LIST)
    leaders: dict[Problem, list[Ranked] | str] = {}
    for task in tasks:
        _, problem, families, space = plan.searches_of(task, device, request, Action.LIST)[0]
        entries = merged([f.rank(problem, device, space, count) for f in families]).entries
        leaders[problem] = entries or why_no_kernel(families, problem, device, space)
    return leaders | reasons


def execute(
    request: Request, work: Work, groups: Sequence[GpuGroup], executor: Executor, progress: Progress
) -> list[Outcome]:
    """Races validated shapes on the devices that `groups` has, and predicts for the others.

    Returns:
        The outcomes, in the order of `work`.
    """
    gpus = {group[0].card.device: group for group in groups if group[0].card.device in work}
    for device, group in gpus.items():
        if request.mode is Mode.EXHAUSTIVE and work[device]:
            expected = plan.forecast_of(work[device], device, request)
            progress.note(expected.sentence(cores=len(executor.compilers), gpus=len(group)))
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    loop = _EventLoop(builder, progress)
    tables = Tables(request.results, noting(loop.note))
    # A table that cannot be saved to stops the run before anything is built.
    for table in {c.table(t.problem, d) for d in gpus for t in work[d] for c in t.consumers}:
        tables.require_readable(table)
    with contextlib.ExitStack() as stack:
        stack.callback(builder.close)
        require_writable(builder.cache.root)
        remove_temporary_files(request.results)
        journal = _open_journal(request, {device: work[device] for device in gpus})
        if journal:
            stack.callback(journal.close)
        shapes = [(device, task) for device, tasks in work.items() for task in tasks]
        progress.start(len(shapes))
        for device, tasks in work.items():
            if journal and device in gpus:
                driver = Driver(gpus[device], tables, journal, builder, request, loop)
                loop.drivers.append(driver)
                driver.start(tasks)
            else:
                loop.relay(predict(tasks, device, request, builder, loop.note))
        loop.run(len(shapes), request.deadline)
        outcomes: list[Outcome] = []
        for device, task in shapes:
            left = Outcome(task.problem, device, Change.LEFT, table=task.consumers[0].name)
            outcomes += loop.outcomes.get((device, task.problem), [left])
        is_cut_short = any(outcome.change is Change.LEFT for outcome in outcomes) or any(
            driver.has_abandoned_shapes for driver in loop.drivers
        )
        if journal and not is_cut_short:
            journal.end_run()
    return outcomes


class _EventLoop:
    """The driver's main thread. Other threads post calls to it, so its state needs no locks."""

    def __init__(self, builder: Builder, progress: Progress) -> None:
        self.drivers: list[Driver] = []
        self.outcomes: dict[tuple[Device, Problem], Sequence[Outcome]] = {}
        self._builder, self._progress = builder, progress
        self._notes: set[str] = set()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def note(self, text: str) -> None:
        """Shows the user a note, unless the same text was shown before."""
        if text not in self._notes:
            self._notes.add(text)
            self._progress.note(text)

    def report(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes[outcomes[0].device, outcomes[0].problem] = outcomes
        self._progress.finished(outcomes[0])

    def relay(self, outcomes: Iterable[Outcome]) -> None:
        """Iterates over `outcomes` in a background thread, and reports each one."""

        def draw() -> None:
            try:
                for outcome in outcomes:
                    self.post(functools.partial(self.report, [outcome]))
            except Exception as error:
                self.post(functools.partial(_raise, error))

        threading.Thread(target=draw, daemon=True).start()

    def run(self, count: int, deadline: float) -> None:
        """Runs until `count` shapes are reported. No kernel or compile outlasts the deadline."""
        next_progress = 0.0
        try:
            while (now := time.monotonic()) < deadline:
                wake_ups = [driver.advance() for driver in self.drivers]
                if len(self.outcomes) == count:
                    return
                if now >= next_progress:
                    self._progress.compiled(*self._builder.counts())
                    next_progress = now + PROGRESS_INTERVAL_S
                self._make_calls(min(deadline, next_progress, *wake_ups))
        except KeyboardInterrupt:
            self._stop(INTERRUPT_PATIENCE_S)
            raise
        self._stop(math.inf)

    def _stop(self, patience_s: float) -> None:
        """Saves what has finished, and the trials of what has not."""
        for driver in self.drivers:
            driver.save()
            driver.stop(waits_for_library=patience_s == math.inf)
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline and not all(d.has_stopped for d in self.drivers):
            self._make_calls(time.monotonic() + PROGRESS_INTERVAL_S)
            for driver in self.drivers:
                driver.save()

    def _make_calls(self, until: float) -> None:
        """Waits for a posted call until the time `until`, and then runs all that are queued."""
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=max(0, until - time.monotonic()))()
        for _ in range(self._calls.qsize()):
            self._calls.get()()


def _open_journal(request: Request, timed: Work) -> Journal | None:
    """Opens the journal of this command. A prediction has no samples, so it needs none."""
    if not timed:
        return None
    versions = set()
    for device, tasks in timed.items():
        versions |= plan.toolchains(tasks, device, request)
        versions |= {f"{c.name} {c.release()}" for c in {c for t in tasks for c in t.consumers}}
    asked = (sorted(map(repr, request.problems)), request.mode or Mode.GUIDED, request.backends)
    return Journal(request.results, content_hash(asked, request.space, sorted(versions)))


def _raise(error: Exception) -> None:
    raise error
