"""The driver's side of a measured run on the GPUs of one model."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from tuner.build.builder import Builder
from tuner.build.recipe import Build, Failure
from tuner.executors import Link
from tuner.measure.trial import GpuLostError, Status
from tuner.ops.problem import Problem
from tuner.search import runner
from tuner.search.journal import Journal, reusable
from tuner.search.race import RACED_KINDS, Job, Result
from tuner.search.request import Outcome, Request
from tuner.search.results import DeviceTables, Neighbours, Recorder
from tuner.search.runner import BuildKey, Built, Stop, Void, WantBuilds
from tuner.search.screening import Compiling
from tuner.tables.policy import Change

# A save rewrites whole files, so the shapes that finish meanwhile share the next one.
SAVE_INTERVAL_S = 1.0
MAX_SAVING_SHARE = 0.1


# While one race waits for its compiles, the others keep the GPU busy.
RACES_PER_GPU = 4
# Shapes that crashed on a GPU and then worked on another, before the GPU is blamed.
MAX_FAULTS = 3
SHARED_PAUSE_S = 5.0
MAX_PAUSES = 24


@dataclass(eq=False)
class GpuState:
    """One GPU's shapes and its record of trouble."""

    label: str
    racing: list[Problem] = field(default_factory=list)
    faults: int = 0
    pauses_in_a_row: int = 0
    paused_until: float = 0


class Scheduler:
    """Deals distinct shapes, in their order, to the GPUs that have room.

    Each shape that is dealt comes back through `finish`, `put_back` or its GPU's `drop`.

    Args:
        note: Tells the user of a GPU's trouble.
        abandon: Hears of each shape that is left without a GPU, and why.
    """

    def __init__(
        self,
        gpus: Sequence[GpuState],
        problems: Sequence[Problem],
        note: Callable[[str], None],
        abandon: Callable[[Problem, str], None],
    ) -> None:
        self.live = list(gpus)
        self._waiting = collections.deque(problems)
        self._crashed_on: dict[Problem, list[GpuState]] = {}
        self._note, self._abandon = note, abandon
        self._last_loss = ""

    @property
    def is_done(self) -> bool:
        return not self._waiting and not any(gpu.racing for gpu in self.live)

    def deal(self) -> Iterator[tuple[GpuState, Problem]]:
        """Every shape that can start now, each with its GPU."""
        while dealt := self._next():
            gpu, problem = dealt
            self._waiting.remove(problem)
            gpu.racing.append(problem)
            yield dealt

    def finish(self, gpu: GpuState, problem: Problem, *, has_winner: bool) -> None:
        gpu.racing.remove(problem)
        gpu.pauses_in_a_row = 0
        for suspect in self._crashed_on.pop(problem, ()):
            if has_winner and suspect is not gpu:
                suspect.faults += 1
            if suspect.faults >= MAX_FAULTS:
                self.drop(suspect, f"{suspect.faults} shapes crashed there and ran elsewhere")

    def put_back(self, gpu: GpuState, problem: Problem) -> None:
        gpu.racing.remove(problem)
        self.add([problem])

    def add(self, problems: Sequence[Problem]) -> None:
        """They go first."""
        self._waiting.extendleft(reversed(problems))
        while self._waiting and not self.live:
            self._abandon(self._waiting.popleft(), f"no GPU is left: {self._last_loss}")

    def grants_second_opinion(self, gpu: GpuState, problem: Problem) -> bool:
        """For a shape whose kernels crashed: whether another GPU should try it."""
        crashed_on = self._crashed_on.setdefault(problem, [])
        crashed_on.append(gpu)
        return len(crashed_on) == 1 and len(self.live) > 1

    def pause(self, gpu: GpuState, cause: str) -> None:
        if gpu.paused_until > time.monotonic():
            return
        gpu.pauses_in_a_row += 1
        gpu.paused_until = time.monotonic() + SHARED_PAUSE_S
        if gpu.pauses_in_a_row > MAX_PAUSES:
            self.drop(gpu, cause)
        elif gpu.pauses_in_a_row == 1:
            self._note(f"Discarded timings on {gpu.label}, and waiting: {cause}.")

    def drop(self, gpu: GpuState, cause: str) -> None:
        if gpu in self.live:
            self.live.remove(gpu)
            self._last_loss = cause
            self._note(f"Dropped {gpu.label}: {cause}.")
            racing, gpu.racing = gpu.racing, []
            self.add(racing)

    def _next(self) -> tuple[GpuState, Problem] | None:
        """The least busy GPU goes first, and the last shapes wait for GPUs that are free."""
        now, is_alone = time.monotonic(), len(self.live) == 1
        room = RACES_PER_GPU if len(self._waiting) >= len(self.live) else 1
        ready = (gpu for gpu in self.live if len(gpu.racing) < room and gpu.paused_until <= now)
        for gpu in sorted(ready, key=lambda gpu: len(gpu.racing)):
            for problem in self._waiting:
                if is_alone or gpu not in self._crashed_on.get(problem, ()):
                    return gpu, problem
        return None


class EventLoop(Protocol):
    """The main thread's queue, which the drivers of a run share."""

    def post(self, call: Callable[[], None]) -> None:
        """Has the main thread make a call. Any thread may post."""

    def note(self, text: str) -> None:
        """Tells the user."""

    def report(self, outcome: Outcome) -> None:
        """Hears a shape's outcome, once it is saved."""


@dataclass(eq=False)
class _Runner:
    """What the driver keeps for one GPU's runner."""

    link: Link
    state: GpuState
    jobs: dict[Problem, Job] = field(default_factory=dict)
    known_shapes: set[Problem] = field(default_factory=set)
    """Those whose timings it has."""
    sent_files: set[Path] = field(default_factory=set)
    known_kernels: int = 0
    """How many of the run's compiled kernels it has heard of."""
    has_ended: bool = False


class Driver:
    """Deals shapes to the runners, compiles for them, and saves their results.

    Its methods run in the main thread. A thread for each runner only listens, and posts.
    """

    def __init__(
        self,
        gpus: Sequence[Link],
        tables: DeviceTables,
        journal: Journal,
        builder: Builder,
        request: Request,
        loop: EventLoop,
    ) -> None:
        self.has_abandoned_shapes = False
        self._card, self._tables, self._journal = gpus[0].card, tables, journal
        self._builder, self._request = builder, request
        self._loop = loop
        runners = (_Runner(link, GpuState(link.card.label)) for link in gpus)
        self._runners = {each.state: each for each in runners}
        self._scheduler = Scheduler(list(self._runners), [], loop.note, self._abandon)
        self._recorder = Recorder(tables, self._card, journal, request)
        self._unsaved: list[tuple[Job, Result]] = []
        self._compiled_kernels: list[str] = []
        self._next_save = 0.0
        self._is_stopping = False

    def start(self, problems: Sequence[Problem]) -> None:
        """Reports the shapes that an interrupted run has finished, and queues the others."""
        request = self._request
        serve = functools.partial(
            runner.serve, replace(request, problems=()), time.monotonic() - request.started
        )
        for each in self._runners.values():
            each.link.send(serve)
            threading.Thread(target=self._listen, args=[each], daemon=True).start()
        finished, self._earlier = self._journal.so_far(self._card)
        resumed = self._recorder.resume(finished[p] for p in problems if p in finished)
        for outcome in resumed:
            self._loop.report(outcome)
        done = {outcome.problem for outcome in resumed}
        self._priorities = {p: place for place, p in enumerate(problems) if p not in done}
        self._neighbours = Neighbours(self._tables, self._card, self._journal, problems)
        self._scheduler.add(list(self._priorities))

    def advance(self) -> float:
        """Saves what is due and deals what it can. Returns when it next has something to do."""
        now = time.monotonic()
        is_late = now >= self._request.search_deadline
        if now >= self._next_save or self._scheduler.is_done or is_late:
            self.save()
        for state, problem in self._scheduler.deal():
            if is_late:
                self._scheduler.finish(state, problem, has_winner=False)
                self._loop.report(Outcome(problem, self._card.device, Change.LEFT))
            else:
                self._send_job(self._runners[state], problem)
        pauses = [gpu.paused_until for gpu in self._scheduler.live if gpu.paused_until > now]
        return min([*pauses, self._next_save if self._unsaved else float("inf")])

    def save(self) -> None:
        if not self._unsaved:
            return
        started, unsaved, self._unsaved = time.monotonic(), self._unsaved, []
        outcomes, overtaken = self._recorder.save(unsaved)
        ended = time.monotonic()
        self._next_save = ended + max(SAVE_INTERVAL_S, (ended - started) / MAX_SAVING_SHARE)
        self._earlier |= {result.problem: reusable(result.entries) for result in overtaken}
        self._scheduler.add([result.problem for result in overtaken])
        for outcome in outcomes:
            self._loop.report(outcome)

    def stop(self, *, waits_for_library: bool) -> None:
        """Asks the runners for their unfinished races. See `has_stopped`, and then `save`."""
        self._is_stopping = True
        for each in self._runners.values():
            each.link.send(Stop(waits_for_library))

    @property
    def has_stopped(self) -> bool:
        return all(self._runners[state].has_ended for state in self._scheduler.live)

    def _send_job(self, to: _Runner, problem: Problem) -> None:
        to.jobs[problem] = job = Job(
            problem,
            self._priorities[problem],
            incumbents={kind: self._tables.incumbents(problem, kind) for kind in RACED_KINDS},
            neighbours_winners=self._neighbours.winners(problem),
            neighbours_timings=self._neighbours.timings(problem, to.known_shapes),
            earlier=self._earlier.pop(problem, ()),
        )
        self._send(to, job)

    def _send(self, to: _Runner, message: Job | Built) -> None:
        """News of compiles goes along: sending each to every runner would grow with the GPUs."""
        if news := self._compiled_kernels[to.known_kernels :]:
            to.known_kernels += len(news)
            to.link.send(Compiling(news))
        to.link.send(message)

    def _listen(self, source: _Runner) -> None:
        message: object = None
        while not isinstance(message, Stop | GpuLostError):
            try:
                message = source.link.receive()
            except GpuLostError as loss:
                message = loss
            self._loop.post(functools.partial(self._handle, source, message))

    def _handle(self, source: _Runner, message: object) -> None:
        scheduler, state = self._scheduler, source.state
        if state not in scheduler.live:
            return
        match message:
            case Result():
                self._take_result(source, message)
            case WantBuilds():
                futures = self._builder.submit(message.recipes.values(), message.priority)
                for key, future in zip(message.recipes, futures, strict=True):
                    self._forward_when_built(source, key, future)
            case Compiling():
                self._compiled_kernels += message.kernels
            case Void():
                scheduler.put_back(state, message.problem)
                if message.cause:
                    scheduler.pause(state, message.cause)
            case Stop():
                source.has_ended = True
            case GpuLostError():
                scheduler.drop(state, str(message))
            case BaseException():
                raise message
            case _:
                self._loop.note(str(message))
        for each in self._runners.values():
            if each.state not in scheduler.live and not each.has_ended:
                each.has_ended = True
                each.link.close()

    def _take_result(self, source: _Runner, result: Result) -> None:
        scheduler, problem = self._scheduler, result.problem
        job = source.jobs.pop(problem)
        has_crashed = result.rejected[Status.CRASHED] or result.rejected[Status.HUNG]
        is_doubtful = has_crashed and not result.has_winner and not self._is_stopping
        if is_doubtful and scheduler.grants_second_opinion(source.state, problem):
            scheduler.put_back(source.state, problem)
            return
        scheduler.finish(source.state, problem, has_winner=result.has_winner)
        if result.timings:
            self._neighbours.learn(result)
            source.known_shapes.add(problem)
        self._unsaved.append((job, result))

    def _forward_when_built(
        self, to: _Runner, key: BuildKey, build: Future[Build | Failure]
    ) -> None:
        def forward() -> None:
            outcome, blob = build.result(), None
            file = outcome.file if isinstance(outcome, Build) else None
            if file and not to.link.shares_files and file not in to.sent_files:
                to.sent_files.add(file)
                blob = file.read_bytes()
            self._send(to, Built(key, outcome, blob))

        build.add_done_callback(lambda _: self._loop.post(forward))

    def _abandon(self, problem: Problem, reason: str) -> None:
        self.has_abandoned_shapes = True
        self._loop.report(Outcome(problem, self._card.device, Change.FAILED, reason=reason))
