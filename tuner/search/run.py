"""A whole run: choose the devices and the mode, refuse bad input, then tune every shape."""

import collections
import contextlib
import math
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuner.backends.family import Family, Ranking
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import content_hash
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.files import require_writable
from tuner.measure.trial import Bench, Card, GpuLostError
from tuner.ops.problem import Problem
from tuner.search import field
from tuner.search.journal import Journal
from tuner.search.measured import Event, Fleet
from tuner.search.predict import predict, ranking_for
from tuner.search.request import Change, Mode, Outcome, Progress, Request
from tuner.tables.lookup import Tables
from tuner.tables.store import Kind

PROGRESS_INTERVAL_S = 0.2


def tune(request: Request, executor: Executor, progress: Progress) -> list[Outcome]:
    """Tables are written as shapes finish, so an interrupted run loses none of them."""
    deadline = time.monotonic() + (request.budget_s or math.inf)
    require_writable(request.results)
    fleets, unseen = choose_devices(request, executor, progress)
    work = {device: prepare(request, device, progress, predicting=True) for device in unseen}
    work |= {b[0].card.device: prepare(request, b[0].card.device, progress) for b in fleets}
    builder = Builder(KernelCache(), executor.compilers, executor.memory_bytes)
    require_writable(builder.cache.root)
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    outcomes: list[Outcome] = []
    total = sum(map(len, work.values()))
    with contextlib.closing(builder), _journal(request, fleets, work, outcomes, total) as journal:
        progress.start(total)
        for benches in fleets if journal else ():
            Fleet(benches, work[benches[0].card.device], request, builder, journal, deadline).start(
                events
            )
        for device in unseen:
            _relay(predict(work[device], device, request, builder, deadline), events)
        while len(outcomes) < total:
            with contextlib.suppress(queue.Empty):
                _handle(events.get(timeout=PROGRESS_INTERVAL_S), outcomes, progress)
            progress.compiled(*builder.counts())
    places = {(d.key, p): i for d, problems in work.items() for i, p in enumerate(problems)}
    return sorted(outcomes, key=lambda o: (o.device.key, places[o.device.key, o.problem]))


def rank(
    request: Request, device: Device, progress: Progress, count: int
) -> dict[Problem, Ranking]:
    """Each shape's best candidates by estimate. Nothing is built."""
    problems = prepare(request, device, progress, predicting=True)
    return {problem: ranking_for(problem, device, request, count) for problem in problems}


def choose_devices(
    request: Request, executor: Executor, progress: Progress
) -> tuple[list[list[Bench]], list[Device]]:
    """The GPUs to time on, by model, and the devices to predict for."""
    if request.mode is Mode.PREDICT:
        return [], list(request.targets) or [DEFAULT_TARGET]
    fleets: dict[tuple[str, int], list[Bench]] = collections.defaultdict(list)
    for bench in executor.benches():
        try:
            fleet = fleets[bench.card.device.key]
        except (GpuLostError, TuneError) as loss:
            progress.note(f"Dropped a GPU: {loss}")
            continue
        if fleet and fleet[0].card.device.card != bench.card.device.card:
            progress.note(
                f"Left out {bench.card.label}: {bench.card.device.card} would share "
                f"a table with {fleet[0].card.device.card}"
            )
        else:
            fleet.append(bench)
    targets = request.targets or [f[0].card.device for f in fleets.values()] or [DEFAULT_TARGET]
    unseen = [target for target in targets if target.key not in fleets]
    if unseen and request.mode:
        found = ", ".join(fleet[0].card.device.card for fleet in fleets.values()) or "no GPU"
        raise TuneError(
            f"{request.mode} tuning times kernels on {unseen[0].card}, and found {found}; "
            "run it where that GPU is, or use --mode predict"
        )
    return [fleets[key] for key in {t.key: None for t in targets} if key in fleets], unseen


def prepare(
    request: Request, device: Device, progress: Progress, *, predicting: bool = False
) -> list[Problem]:
    """The shapes as they will be tuned, once everything that could be refused has been tried."""
    problems: dict[tuple[str, ...], Problem] = {}
    families: dict[Family[Any], None] = {}
    tables = Tables(request.results, device)
    choose = field.predicting_families if predicting else field.racing_families
    for given in request.problems:
        problem = given.as_tuned(device)
        problem.require_fit(device)
        if problem != given.as_run(device):
            progress.note(f"Moved {given} to its bucket, {problem}.")
        problems.setdefault((problem.op, *problem.key), problem)
        families |= dict.fromkeys(choose(problem, device, request))
        for kind in Kind:
            tables.series(problem, kind)  # a broken table stops the run before it starts
    field.require_known_names(request, families)
    action = "Predicting" if predicting else "Tuning"
    titles = ", ".join(family.title for family in families)
    shapes = f"{len(problems)} shape{'s' * (len(problems) != 1)}"
    progress.note(f"{action} {shapes} for {device.card} ({device.folder}): {titles}.")
    return list(problems.values())


@contextlib.contextmanager
def _journal(
    request: Request,
    fleets: Sequence[Sequence[Bench]],
    work: Mapping[Device, Sequence[Problem]],
    outcomes: list[Outcome],
    total: int,
) -> Iterator[Any]:
    """A prediction has no samples, so it needs no journal."""
    if not fleets:
        yield None
        return
    cards: list[Card] = [benches[0].card for benches in fleets]
    toolchains = sorted(
        {name for c in cards for name in field.toolchains(work[c.device], c.device, request)}
    )
    asked = (sorted(map(repr, request.problems)), request.mode or Mode.GUIDED, request.backends)
    journal = Journal(request.results, content_hash(asked, request.space, toolchains))
    try:
        yield journal
    finally:
        unfinished = len(outcomes) < total or any(o.change is Change.LEFT for o in outcomes)
        journal.close(complete=not unfinished)


def _relay(outcomes: Iterator[Outcome], events: queue.SimpleQueue[Event]) -> None:
    def run() -> None:
        try:
            for outcome in outcomes:
                events.put(outcome)
        except BaseException as error:  # the main thread raises it
            events.put(error)

    threading.Thread(target=run, daemon=True).start()


def _handle(event: Event, outcomes: list[Outcome], progress: Progress) -> None:
    if isinstance(event, BaseException):
        raise event
    if isinstance(event, str):
        progress.note(event)
    else:
        outcomes.append(event)
        progress.finished(event)
