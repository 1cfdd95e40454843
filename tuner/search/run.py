"""A whole run: choose the devices, refuse bad input, then tune every shape within the budget."""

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
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.kernels.family import Ranked, merged
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.driver import Driver
from tuner.search.journal import Journal
from tuner.search.plan import Action, GpuGroup
from tuner.search.predict import predict
from tuner.search.request import PROGRESS_INTERVAL_S, Mode, Outcome, Progress, Request
from tuner.search.results import DeviceTables
from tuner.tables.policy import Change
from tuner.tables.store import remove_temporary_files

# How long Ctrl-C waits for the runners to hand in their unfinished races.
INTERRUPT_PATIENCE_S = 2

Work = Mapping[Device, Sequence[Problem]]


def tune(request: Request, executor: Executor, progress: Progress) -> list[Outcome]:
    """Tunes the request's shapes on each of its devices, or predicts where a device is absent.

    Tables are written as shapes finish, so an interrupted run loses none of them.

    Returns:
        One outcome for each device and distinct shape.

    Raises:
        TuneError: For bad input, before anything is built; or when the disk is full.
    """
    require_writable(request.results)
    with plan.open_devices(request, executor, progress) as (groups, absent):
        actions = dict.fromkeys(absent, Action.PREDICT)
        actions |= {group[0].card.device: Action.TUNE for group in groups}
        work, refused = {}, []
        for device, action in actions.items():
            work[device], reasons = _validate(request, device, progress, action)
            refused += [Outcome(p, device, Change.FAILED, reason=why) for p, why in reasons.items()]
        return execute(request, work, groups, executor, progress) + refused


def rank(
    request: Request, device: Device, progress: Progress, count: int
) -> dict[Problem, list[Ranked] | str]:
    """Each shape's best candidates by estimate, or why it has none. Nothing is built."""
    problems, reasons = _validate(request, device, progress, Action.LIST)
    leaders: dict[Problem, list[Ranked] | str] = {}
    for problem in problems:
        families, space = plan.families_for(Action.LIST, problem, device, request), request.space
        entries = merged([f.rank(problem, device, space, count) for f in families]).entries
        leaders[problem] = entries or plan.why_no_kernel(families, problem, device, space)
    return leaders | reasons


def execute(
    request: Request, work: Work, groups: Sequence[GpuGroup], executor: Executor, progress: Progress
) -> list[Outcome]:
    """Races validated shapes on the devices that `groups` has, and predicts for the others.

    Returns:
        The outcomes, in the order of `work`.
    """
    gpus = {group[0].card.device: group for group in groups if group[0].card.device in work}
    tables = {device: DeviceTables(request.results, device) for device in gpus}
    # This also meets a broken table before anything is built.
    foreign = [
        Outcome(problem, device, Change.FAILED, reason=reason)
        for device in gpus
        for problem in work[device]
        if (reason := tables[device].refusal(problem))
    ]
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    loop = _EventLoop(builder, progress)
    with contextlib.ExitStack() as stack:
        stack.callback(builder.close)
        require_writable(builder.cache.root)
        remove_temporary_files(request.results)
        journal = _open_journal(request, {device: work[device] for device in gpus})
        if journal:
            stack.callback(journal.close)
        shapes = [(device, problem) for device, problems in work.items() for problem in problems]
        progress.start(len(shapes))
        for outcome in foreign:
            loop.report(outcome)
        for device, problems in work.items():
            if journal and device in gpus:
                driver = Driver(gpus[device], tables[device], journal, builder, request, loop)
                loop.drivers.append(driver)
                driver.start([p for p in problems if (device, p) not in loop.outcomes])
            else:
                loop.relay(predict(problems, device, request, builder, request.search_deadline))
        loop.run(len(shapes), request.deadline)
        outcomes = [loop.outcomes.get((d, p)) or Outcome(p, d, Change.LEFT) for d, p in shapes]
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
        self.outcomes: dict[tuple[Device, Problem], Outcome] = {}
        self._builder, self._progress = builder, progress
        self._notes: set[str] = set()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def note(self, text: str) -> None:
        """The same words from several GPUs or shapes are said once."""
        if text not in self._notes:
            self._notes.add(text)
            self._progress.note(text)

    def report(self, outcome: Outcome) -> None:
        self.outcomes[outcome.device, outcome.problem] = outcome
        self._progress.finished(outcome)

    def relay(self, outcomes: Iterable[Outcome]) -> None:
        """Draws the outcomes in a thread of their own, and reports each."""

        def draw() -> None:
            try:
                for outcome in outcomes:
                    self.post(functools.partial(self.report, outcome))
            except Exception as error:
                self.post(functools.partial(_raise, error))

        threading.Thread(target=draw, daemon=True).start()

    def run(self, count: int, deadline: float) -> None:
        """Until `count` shapes are reported. No kernel or compile holds it past the deadline."""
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
        """Waits for one, and makes all that have been posted by then."""
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=max(0, until - time.monotonic()))()
        for _ in range(self._calls.qsize()):
            self._calls.get()()


def _validate(
    request: Request, device: Device, progress: Progress, action: Action
) -> tuple[list[Problem], dict[Problem, str]]:
    """The shapes to work on and, for a lenient request, the others with their reasons."""
    refused = plan.refusals(request.problems, device, request, action) if request.lenient else {}
    problems = [problem for problem in request.problems if problem not in refused]
    if refused and not problems:
        raise TuneError(next(iter(refused.values())))
    return plan.validate(problems, device, request, progress, action), refused


def _open_journal(request: Request, timed: Work) -> Journal | None:
    """A prediction has no samples, so it needs no journal."""
    if not timed:
        return None
    toolchains = {
        name for d, shapes in timed.items() for name in plan.toolchains(shapes, d, request)
    }
    toolchains |= {plan.aiter_version()} - {""}
    asked = (sorted(map(repr, request.problems)), request.mode or Mode.GUIDED, request.backends)
    return Journal(request.results, content_hash(asked, request.space, sorted(toolchains)))


def _raise(error: Exception) -> None:
    raise error
