"""A whole run: choose the devices, refuse bad input, then tune every shape within the budget."""

import collections
import contextlib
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
from tuner.kernels.family import Ranking
from tuner.ops.problem import Problem
from tuner.search import field
from tuner.search.admission import Action, admit
from tuner.search.field import partition
from tuner.search.gpus import Twins, choose_devices
from tuner.search.journal import Journal
from tuner.search.measured import Event, Fleet, Raced
from tuner.search.predict import predict, ranking_for
from tuner.search.request import Change, Mode, Outcome, Progress, Request
from tuner.tables.store import remove_drafts

PROGRESS_INTERVAL_S = 0.2

Work = Mapping[Device, Sequence[Problem]]


def tune(request: Request, executor: Executor, progress: Progress) -> list[Outcome]:
    """Tables are written as shapes finish, so an interrupted run loses none of them."""
    require_writable(request.results)
    gpus, unseen = choose_devices(request, executor, progress)
    actions = dict.fromkeys(unseen, Action.PREDICT) | {g[0].card.device: Action.TUNE for g in gpus}
    work, refused = {}, []
    for device, action in actions.items():
        problems, reasons = _runnable(request, device)
        work[device] = admit(problems, device, request, progress, action)
        refused += [Outcome(p, device, Change.FAILED, reason=why) for p, why in reasons.items()]
    return execute(request, work, gpus, executor, progress) + refused


def rank(
    request: Request, device: Device, progress: Progress, count: int
) -> dict[Problem, Ranking]:
    """Each shape's best candidates by estimate. Nothing is built."""
    runnable, reasons = _runnable(request, device)
    problems = admit(runnable, device, request, progress, Action.PREDICT)
    refused = {p: Ranking([], 0, collections.Counter([why])) for p, why in reasons.items()}
    return {p: ranking_for(p, device, request, count) for p in problems} | refused


def execute(
    request: Request, work: Work, gpus: Sequence[Twins], executor: Executor, progress: Progress
) -> list[Outcome]:
    """Races admitted shapes on the devices that `gpus` has, and predicts for the others."""
    timed = {twins[0].card.device: twins for twins in gpus if twins[0].card.device in work}
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    with contextlib.ExitStack() as stack:
        stack.callback(builder.close)
        require_writable(builder.cache.root)
        remove_drafts(request.results)
        journal = _open_journal(request, {device: work[device] for device in timed})
        if journal:
            stack.callback(journal.close)
        fleets: dict[Device, Fleet] = {}
        for device, problems in work.items():
            if journal and device in timed:
                fleets[device] = Fleet(timed[device], problems, request, journal, events.put)
                stack.callback(fleets[device].stop)
                fleets[device].start(builder, request.search_deadline)
            else:
                predicted = predict(problems, device, request, builder, request.search_deadline)
                _relay(predicted, events.put)
        outcomes = _collect(work, events, fleets, builder, request.deadline, progress)
        is_cut_short = any(outcome.change is Change.LEFT for outcome in outcomes) or any(
            fleet.has_abandoned_shapes for fleet in fleets.values()
        )
        if journal and not is_cut_short:
            journal.end_run()
    return outcomes


def _runnable(request: Request, device: Device) -> tuple[Sequence[Problem], dict[Problem, str]]:
    if not request.lenient:
        return request.problems, {}
    problems, reasons = partition(request.problems, device, request.backends)
    if not problems:
        raise TuneError(next(iter(reasons.values())))
    return problems, reasons


def _open_journal(request: Request, timed: Work) -> Journal | None:
    """A prediction has no samples, so it needs no journal."""
    if not timed:
        return None
    toolchains = {
        name for d, shapes in timed.items() for name in field.toolchains(shapes, d, request)
    }
    asked = (sorted(map(repr, request.problems)), request.mode or Mode.GUIDED, request.backends)
    return Journal(request.results, content_hash(asked, request.space, sorted(toolchains)))


def _collect(
    work: Work,
    events: queue.SimpleQueue[Event],
    fleets: Mapping[Device, Fleet],
    builder: Builder,
    deadline: float,
    progress: Progress,
) -> list[Outcome]:
    """In the order of `work`. It waits for no kernel and no compile past the deadline."""
    shapes = [(device, problem) for device, problems in work.items() for problem in problems]
    done: dict[tuple[Device, Problem], Outcome] = {}
    progress.start(len(shapes))
    while len(done) < len(shapes) and (left_s := deadline - time.monotonic()) > 0:
        progress.compiled(*builder.counts())
        arrived = _arrivals(events, min(left_s, PROGRESS_INTERVAL_S))
        # A save rewrites a whole table, so the shapes that finished meanwhile share the next one.
        raced = [event for event in arrived if isinstance(event, Raced)]
        for device in {each.outcome.device for each in raced}:
            fleets[device].save([each for each in raced if each.outcome.device == device])
        for event in arrived:
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, str):
                progress.note(event)
                continue
            outcome = event.outcome if isinstance(event, Raced) else event
            done[outcome.device, outcome.problem] = outcome
            progress.finished(outcome)
    return [done.get((d, problem)) or Outcome(problem, d, Change.LEFT) for d, problem in shapes]


def _arrivals(events: queue.SimpleQueue[Event], patience_s: float) -> list[Event]:
    try:
        return [events.get(timeout=patience_s), *(events.get() for _ in range(events.qsize()))]
    except queue.Empty:
        return []


def _relay(outcomes: Iterable[Outcome], tell: Callable[[Event], None]) -> None:
    def run() -> None:
        try:
            for outcome in outcomes:
                tell(outcome)
        except BaseException as error:  # the main thread raises it
            tell(error)

    threading.Thread(target=run, daemon=True).start()
