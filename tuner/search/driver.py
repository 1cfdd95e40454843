"""Defines `Driver`, which tunes a list of shapes on all GPUs of one model.

The driver runs in the command's own process. Each GPU has a runner process, to which the driver
sends a `Job` for each shape. The runner tunes the shape (its race), asks the driver for compiles,
and answers with a `RaceResult`. Only the driver writes the tables and the journal, which is the log
of trials from which an interrupted run resumes.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from tuner.build.builder import Builder
from tuner.build.recipe import Build, BuildKey, Failure
from tuner.executors import Link
from tuner.measure.trial import GpuLostError, Status
from tuner.ops.problem import Problem
from tuner.search import planning, runner
from tuner.search.history import History, NearbyWinners
from tuner.search.journal import Journal, reusable
from tuner.search.outcome import Change, Outcome
from tuner.search.race import Job, RaceResult
from tuner.search.recorder import Recorder
from tuner.search.request import Request, Task
from tuner.search.runner import Built, RaceDiscarded, Stop, WantBuilds
from tuner.search.scheduler import GpuState, Scheduler
from tuner.tables.store import Tables


class EventLoop(Protocol):
    """The main thread's queue, which the drivers of a run share."""

    def post(self, call: Callable[[], None]) -> None:
        """Queues a function for the main thread to call. Any thread may post."""

    def note(self, text: str) -> None:
        """Shows the user a note."""

    def report(self, outcomes: Sequence[Outcome]) -> None:
        """Receives one shape's outcomes, after they are saved."""


@dataclass(eq=False)
class _Runner:
    """Holds the driver's state for one GPU's runner."""

    link: Link
    state: GpuState
    """The scheduler's record of this GPU."""
    jobs: dict[Problem, Job] = field(default_factory=dict)
    """The jobs that were sent to the runner, and have no result yet."""
    sent_files: set[Path] = field(default_factory=set)
    """The compiled files whose bytes were sent to a runner that cannot read the driver's files."""
    has_ended: bool = False


class Driver:
    """Assigns shapes to the runners, compiles kernels for them, and saves their results.

    The caller calls `start` once, then `advance` repeatedly, and finally `stop`. All methods run in
    the main thread, except `_listen`: each runner has a thread that listens to it, and posts its
    messages to the main thread.
    """

    def __init__(
        self,
        gpus: Sequence[Link],
        tables: Tables,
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
        self._runners = {gpu_runner.state: gpu_runner for gpu_runner in runners}
        self._scheduler = Scheduler(
            gpus=list(self._runners),
            problems=[],
            note=loop.note,
            abandon=self._abandon,
            is_ready=self._is_ready,
            settings=request.settings,
        )
        self._recorder = Recorder(tables, self._card, journal)
        self._unsaved: list[tuple[Job, RaceResult]] = []
        self._next_save = 0.0
        self._is_stopping = False
        self._is_compiling_ahead = False

    def start(self, tasks: Sequence[Task]) -> None:
        """Starts the runners and queues the shapes, except any that an interrupted run finished."""
        request = self._request
        # The first message to a runner is the function that it must run. Shapes follow as jobs.
        request_without_shapes = replace(request, problems=(), routes={})
        elapsed_s = time.monotonic() - request.started
        serve = functools.partial(runner.serve, request_without_shapes, elapsed_s)
        for gpu_runner in self._runners.values():
            gpu_runner.link.send(serve)
            threading.Thread(target=self._listen, args=[gpu_runner], daemon=True).start()

        # An interrupted run left the outcomes of its finished shapes, and the trials of the rest.
        finished, self._earlier_trials = self._journal.resume_state(self._card)
        self._tasks = {}
        for task in tasks:
            if outcomes := self._recorder.resumed(task, finished.get(task.problem, ())):
                self._loop.report(outcomes)
            else:
                self._tasks[task.problem] = task

        problems, settings = list(self._tasks), request.settings
        # The kernels of earlier shapes are compiled first.
        self._compile_priorities = {problem: index for index, problem in enumerate(problems)}
        concurrent_races = settings.races_per_gpu * len(self._runners)
        # A shape's search starts from the timings and the winners of similar shapes.
        past_timings = self._journal.past_timings(self._card)
        self._similar_timings = History(problems, concurrent_races, past_timings, settings)
        self._nearby_winners = NearbyWinners(self._tables, self._card.device, problems, settings)
        self._scheduler.add(problems)

    def advance(self) -> float:
        """Saves results that are due, and sends waiting shapes to free GPUs.

        Returns:
            The monotonic time at which to call this method again.
        """
        now = time.monotonic()
        is_out_of_budget = now >= self._request.search_deadline
        if now >= self._next_save or self._scheduler.is_done or is_out_of_budget:
            self.save()
        for gpu, problem in self._scheduler.deal():
            if is_out_of_budget:
                self._scheduler.finish(gpu, problem, has_winner=False)
                self._give_up(problem, Change.LEFT)  # reported as left for a later run
            else:
                self._send_job(self._runners[gpu], problem)
        wake_ups = [gpu.paused_until for gpu in self._scheduler.live if gpu.paused_until > now]
        if self._unsaved:
            wake_ups.append(self._next_save)
        return min(wake_ups, default=float("inf"))

    def save(self) -> None:
        """Saves the finished races.

        A result is outdated if the shape's rows in the table changed during its race. That shape is
        queued again, and its next race reuses the screening trials of this one.
        """
        if not self._unsaved:
            return
        started = time.monotonic()
        unsaved = self._unsaved
        self._unsaved = []
        saved, outdated = self._recorder.save(unsaved)
        ended = time.monotonic()
        settings = self._request.settings
        # A slow save is followed by a long pause, so that saving takes a bounded share of the time.
        pause_s = max(settings.save_interval_s, (ended - started) / settings.max_saving_share)
        self._next_save = ended + pause_s
        self._earlier_trials |= {result.problem: reusable(result.entries) for result in outdated}
        self._scheduler.add([result.problem for result in outdated])
        for result in saved:
            self._loop.report(result.outcomes)

    def stop(self, *, waits_for_library: bool) -> None:
        """Asks the runners to send the trials of their unfinished races, and then to end.

        The caller should wait for `has_stopped`, and then call `save`. If a library such as AITER
        is compiling one of its own modules, `waits_for_library` lets that compile finish first.
        """
        self._is_stopping = True
        for gpu_runner in self._runners.values():
            gpu_runner.link.send(Stop(waits_for_library))

    @property
    def has_stopped(self) -> bool:
        return all(self._runners[state].has_ended for state in self._scheduler.live)

    def _is_ready(self, problem: Problem) -> bool:
        """Returns whether the shapes whose timings guide this shape's search have all finished."""
        return self._similar_timings.is_ready(problem)

    def _send_job(self, recipient: _Runner, problem: Problem) -> None:
        """Sends a runner one shape, with everything that is already known about the shape.

        That is its rows in the tables (`existing_rows`), the winners and the timings (`lessons`) of
        similar shapes, and the trials of an earlier race for the same shape.
        """
        task = self._tasks[problem]
        job = Job(
            task,
            priority=self._compile_priorities[problem],
            existing_rows=self._recorder.existing_rows(task),
            nearby_winners=self._nearby_winners.of(problem),
            lessons=self._similar_timings.lessons(problem),
            earlier=self._earlier_trials.pop(problem, ()),
        )
        recipient.jobs[problem] = job
        recipient.link.send(job)

    def _give_up(self, problem: Problem, change: Change, reason: str = "") -> None:
        """Reports that a shape gets no row, and unblocks the shapes that wait for its timings."""
        self._similar_timings.learn(problem, {})  # marks the shape as finished, with no timings
        table = self._tasks[problem].consumers[0].name
        self._loop.report([Outcome(problem, self._card.device, change, reason=reason, table=table)])

    def _listen(self, source: _Runner) -> None:
        """Posts a runner's messages to the main thread, until the runner stops or is lost."""
        message: object = None
        while not isinstance(message, Stop | GpuLostError):
            try:
                message = source.link.receive()
            except GpuLostError as loss:
                message = loss
            self._loop.post(functools.partial(self._handle, source, message))

    def _handle(self, source: _Runner, message: object) -> None:
        """Acts on one message from a runner, and then closes the runners of any dropped GPUs."""
        scheduler, state = self._scheduler, source.state
        if state not in scheduler.live:
            return
        match message:
            case RaceResult():
                self._take_result(source, message)
            case WantBuilds():
                futures = self._builder.submit(message.recipes.values(), message.priority)
                for key, future in zip(message.recipes, futures, strict=True):
                    self._forward_when_built(source, key, future)
                has_cache_miss = not all(future.done() for future in futures)
                if has_cache_miss:
                    self._start_compiling_ahead()
            case RaceDiscarded():  # another process used the GPU, so the shape must be timed again
                scheduler.put_back(state, message.problem)
                if message.cause:
                    scheduler.pause(state, message.cause)
            case Stop():  # a runner echoes the driver's `Stop` as its last message
                source.has_ended = True
            case GpuLostError():
                scheduler.drop(state, str(message))
            case BaseException():
                raise message
            case _:  # any other message is text for the user
                self._loop.note(str(message))
        for gpu_runner in self._runners.values():
            if gpu_runner.state not in scheduler.live and not gpu_runner.has_ended:
                gpu_runner.has_ended = True
                gpu_runner.link.close()

    def _start_compiling_ahead(self) -> None:
        """Starts to queue the builds that later races will need.

        To find those builds, a thread ranks every shape's candidates, and each race later repeats
        that ranking. The thread therefore starts only at the first miss in the kernel cache, so
        that a run with a warm cache does not rank its shapes twice.
        """
        if not self._is_compiling_ahead:
            self._is_compiling_ahead = True
            arguments = self._builder, list(self._tasks.values()), self._card.device, self._request
            threading.Thread(target=planning.queue_builds, args=arguments, daemon=True).start()

    def _take_result(self, source: _Runner, result: RaceResult) -> None:
        """Queues a race's result for saving, or requeues the shape for another GPU."""
        scheduler, problem = self._scheduler, result.problem
        job = source.jobs.pop(problem)
        statuses = {entry.verdict.status for entry in result.entries}
        has_crashed = bool(statuses & {Status.CRASHED, Status.HUNG})
        # If kernels crashed and none won, the GPU may be at fault. The scheduler then grants the
        # shape one retry, provided that there is another GPU.
        is_gpu_suspect = has_crashed and not result.has_winner and not self._is_stopping
        if is_gpu_suspect and scheduler.should_retry_elsewhere(source.state, problem):
            scheduler.put_back(source.state, problem)
            return
        scheduler.finish(source.state, problem, has_winner=result.has_winner)
        self._similar_timings.learn(problem, result.lessons)
        self._unsaved.append((job, result))

    def _forward_when_built(
        self, recipient: _Runner, key: BuildKey, build: Future[Build | Failure]
    ) -> None:
        """Sends a finished build to a runner, with its bytes if the runner cannot read the file."""

        def forward() -> None:
            outcome, blob = build.result(), None
            file = outcome.file if isinstance(outcome, Build) else None
            if file and not recipient.link.shares_files and file not in recipient.sent_files:
                recipient.sent_files.add(file)
                blob = file.read_bytes()
            recipient.link.send(Built(key, outcome, blob))

        build.add_done_callback(lambda _: self._loop.post(forward))

    def _abandon(self, problem: Problem, reason: str) -> None:
        """Fails a shape for which no GPU is left."""
        self.has_abandoned_shapes = True
        self._give_up(problem, Change.FAILED, reason)
