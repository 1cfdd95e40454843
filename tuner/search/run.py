"""Carries out a tuning run: chooses the devices, refuses bad input, and tunes within the budget.

The commands call `tune`, `rank` or `execute`. A `Device` describes a model of GPU, such as MI300X.
Each model that the machine has gets a `Driver` object, which deals shapes to those GPUs and saves
the results. One event loop in the main thread runs all of these objects. For a model that the
machine lacks, the cost model predicts the rows. The journal records each shape's trials, so that
an interrupted run can resume.
"""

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
from tuner.tables.layout import TableId, remove_temporary_files
from tuner.tables.store import Tables, noting

# How long Ctrl-C waits for the GPUs' processes to send the trials of their unfinished shapes.
INTERRUPT_PATIENCE_S = 2

Work = Mapping[Device, Sequence[Task]]


def tune(request: Request, executor: Executor, progress: Progress) -> list[Outcome]:
    """Tunes the request's shapes on each of its devices, or predicts where a device is absent.

    Tables are written as shapes finish, so an interrupted run keeps its finished shapes.

    Returns:
        One outcome for each device, distinct shape and consumer.

    Raises:
        TuneError: For bad input, before anything is built; or when the disk is full.
    """
    require_writable(request.results)
    with open_devices(request, executor, progress) as (groups, absent):
        actions = dict.fromkeys(absent, Action.PREDICT)
        # A group holds the GPUs of one model, so its first GPU tells the group's device.
        actions |= {group[0].card.device: Action.TUNE for group in groups}
        work, refused = {}, []
        for device, action in actions.items():
            work[device], reasons = plan.validate(request, device, progress, action)
            for problem, reason in reasons.items():
                refused.append(Outcome(problem, device, Change.FAILED, reason=reason))
        return execute(request, work, groups, executor, progress) + refused


def rank(
    request: Request, device: Device, progress: Progress, count: int
) -> dict[Problem, list[Ranked] | str]:
    """Returns each shape's best candidates by estimate, or why it has none. Nothing is built."""
    tasks, reasons = plan.validate(request, device, progress, Action.LIST)
    leaders: dict[Problem, list[Ranked] | str] = {}
    for task in tasks:
        search = plan.searches_of(task, device, request, Action.LIST)[0]
        problem, families, space = search.problem, search.families, search.space
        entries = merged([f.rank(problem, device, space, count) for f in families]).entries
        leaders[problem] = entries or why_no_kernel(families, problem, device, space)
    return leaders | reasons


def execute(
    request: Request, work: Work, groups: Sequence[GpuGroup], executor: Executor, progress: Progress
) -> list[Outcome]:
    """Tunes validated shapes on the devices that have GPUs in `groups`, and predicts for others.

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
    timed_work = {device: work[device] for device in gpus}
    # Saving rewrites a table, so an unreadable table stops the run before anything is built.
    for table in _tables_of(timed_work):
        tables.require_readable(table)
    with contextlib.ExitStack() as stack:
        stack.callback(builder.close)
        require_writable(builder.cache.root)
        remove_temporary_files(request.results)
        journal = _open_journal(request, timed_work)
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
                loop.report_in_background(predict(tasks, device, request, builder, loop.note))
        loop.run(len(shapes), request.deadline)
        outcomes: list[Outcome] = []
        for device, task in shapes:
            # A shape that was never reported is left for a later run.
            left = Outcome(task.problem, device, Change.LEFT, table=task.consumers[0].name)
            outcomes += loop.outcomes.get((device, task.problem), [left])
        ran_out_of_time = any(outcome.change is Change.LEFT for outcome in outcomes)
        ran_out_of_gpus = any(driver.has_abandoned_shapes for driver in loop.drivers)
        # An incomplete run stays open in the journal, so that the same command resumes it.
        if journal and not (ran_out_of_time or ran_out_of_gpus):
            journal.end_run()
    return outcomes


def _tables_of(work: Work) -> set[TableId]:
    """Returns the tables that the tasks write to."""
    tables = set()
    for device, tasks in work.items():
        for task in tasks:
            for consumer in task.consumers:
                tables.add(consumer.table(task.problem, device))
    return tables


class _EventLoop:
    """Runs the drivers in the main thread. Other threads only post calls, so no lock is needed."""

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

    def report_in_background(self, outcomes: Iterable[Outcome]) -> None:
        """Iterates over `outcomes` in a background thread, and reports each one."""

        def post_outcomes() -> None:
            try:
                for outcome in outcomes:
                    self.post(functools.partial(self.report, [outcome]))
            except Exception as error:
                self.post(functools.partial(_raise, error))

        threading.Thread(target=post_outcomes, daemon=True).start()

    def run(self, count: int, deadline: float) -> None:
        """Runs until `count` shapes are reported, or until `deadline` on the monotonic clock.

        A running kernel or compile does not delay the end. Only a library that is building its
        modules, such as AITER, is allowed to finish after the deadline.
        """
        next_progress = 0.0
        try:
            while (now := time.monotonic()) < deadline:
                # Each driver returns the time at which it next wants to be advanced.
                wake_ups = [driver.advance() for driver in self.drivers]
                if len(self.outcomes) == count:
                    return
                if now >= next_progress:
                    self._progress.compiled(*self._builder.counts())
                    next_progress = now + PROGRESS_INTERVAL_S
                self._run_posted_calls(min(deadline, next_progress, *wake_ups))
        except KeyboardInterrupt:
            self._stop(INTERRUPT_PATIENCE_S)
            raise
        self._stop(math.inf)

    def _stop(self, patience_s: float) -> None:
        """Stops the drivers, and saves the finished shapes and the trials of unfinished shapes.

        The GPUs' processes get up to `patience_s` seconds to answer. With infinite patience, a
        library such as AITER may also finish building its modules.
        """
        for driver in self.drivers:
            driver.save()
            driver.stop(waits_for_library=patience_s == math.inf)
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline and not all(d.has_stopped for d in self.drivers):
            self._run_posted_calls(time.monotonic() + PROGRESS_INTERVAL_S)
            for driver in self.drivers:
                driver.save()

    def _run_posted_calls(self, until: float) -> None:
        """Waits for a posted call until the time `until`, and then runs all that are queued."""
        with contextlib.suppress(queue.Empty):
            call = self._calls.get(timeout=max(0, until - time.monotonic()))
            call()
        for _ in range(self._calls.qsize()):
            call = self._calls.get()
            call()


def _open_journal(request: Request, timed: Work) -> Journal | None:
    """Opens the journal, or returns None for a run that only predicts and so has no samples.

    An interrupted run resumes only if the request, the toolchains and the consumers' releases are
    all the same, so the run's signature is a hash of those three.
    """
    if not timed:
        return None
    versions = set()
    for device, tasks in timed.items():
        versions |= plan.toolchains(tasks, device, request)
        consumers = {consumer for task in tasks for consumer in task.consumers}
        versions |= {f"{consumer.name} {consumer.release()}" for consumer in consumers}
    asked = (sorted(map(repr, request.problems)), request.mode or Mode.GUIDED, request.backends)
    signature = content_hash(asked, request.space, sorted(versions))
    return Journal(request.results, signature)


def _raise(error: Exception) -> None:
    raise error
