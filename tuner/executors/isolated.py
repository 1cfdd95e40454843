"""Runs a bench or a compiler in a worker process, so that a crash costs only one candidate.

A bench (`measure.trial.Bench`) checks and times kernels on one GPU. A trial is one candidate kernel
on one shape, and a verdict is the trial's result. Tuning a shape is a race: each candidate is
screened (timed briefly), and the few finalists are then timed in turn, in a run-off of many rounds.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tuner.build.recipe import Compiled, Failure, Recipe
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.executors.process import GRACE_S, Action, CallDroppedError, Worker, WorkerLostError
from tuner.gpu.releases import require_torch
from tuner.kernels.candidate import Candidate
from tuner.measure import runoff
from tuner.measure.trial import Bench, GpuLostError, SharedGpuError, Status, Trial, Verdict
from tuner.ops.problem import Problem

SCREENING_SAMPLES = 3
START_DEADLINE_S = 300
DISCOVERY_DEADLINE_S = 120
# A call's deadline is `CALL_DEADLINE_S` plus `ROOFLINES_PER_CALL` times the problem's roofline
# time. The fixed part covers a library's lazy start-up and the computing of the reference result.
CALL_DEADLINE_S = 60
ROOFLINES_PER_CALL = 1000
# A loss is a call during which the worker crashed or hung. A few similar kernels may crash one
# after another, but this many losses in a row are the GPU's fault.
LOSSES_IN_A_ROW = 8


def open_bench(index: int) -> object:
    """Returns the `GpuBench` of the GPU with this index. It runs in the worker process."""
    require_torch()
    from tuner.gpu.device import Gpu
    from tuner.measure.bench import GpuBench

    return GpuBench(Gpu(index))


class IsolatedBench:
    """Runs one GPU's `Bench` in a worker process, which restarts after a crash or a hang.

    Several threads may call it, one for each race. The worker runs one call at a time, since
    overlapping kernels would spoil each other's times. The other threads' calls wait in the
    worker's pipe, so the GPU never waits for a thread to wake. A candidate's screening and a whole
    run-off each take one call, because a call for each sample would leave the GPU idle.
    """

    def __init__(
        self,
        index: int,
        opener: Callable[[int], object] = open_bench,
        deadline_s: float = CALL_DEADLINE_S,
    ) -> None:
        self.worker = Worker(functools.partial(opener, index))
        self.disturbances = 0
        """How often another process used the GPU, or the GPU was lost. A race is discarded if this
        count grows while the race runs."""
        self._deadline_s = deadline_s
        self._losses_in_a_row = 0
        self._is_preparing = False
        self._send_lock = threading.RLock()
        self._last_answered = threading.Event()
        """The event of the call that was sent last. It is set once that call has its answer."""
        self._last_answered.set()
        self.worker.start()

    @functools.cached_property
    def description(self) -> tuple[Card, int]:
        """Returns the card, and the number of GPUs in the machine."""
        return self._await_start()

    @property
    def card(self) -> Card:
        card, _ = self.description
        return card

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Waits until the worker is idle, and keeps it for this thread."""
        with self._send_lock:
            self._last_answered.wait()
            yield

    def check(self, trial: Trial) -> Verdict:
        return self._verdict("check", trial)

    def sample(self, trial: Trial, count: int) -> Verdict:
        return self._verdict("sample", trial, count)

    def screen(self, trial: Trial, hopeless_us: float) -> Verdict:
        """Checks the trial and times it a few times, or once if it takes over `hopeless_us`."""
        return self._verdict(_screen, trial, hopeless_us)

    def run_off(
        self, trials: Sequence[Trial], reported: Collection[Candidate]
    ) -> dict[Candidate, Verdict]:
        """Returns each finalist's interleaved samples, or its failure. See `runoff.run_off`.

        The candidates in `reported` are timed in every round, even if they are clearly losing.
        """
        deadline_s = self._deadline_s + len(trials) * self._time_allowance_s(trials[0].problem)
        with contextlib.suppress(WorkerLostError):
            verdicts = dict(self._call(_run_off, trials, reported, deadline_s=deadline_s))
            if not _needs_restart(verdicts):
                return verdicts
        # The run-off crashed the worker or left it unusable. Repeat it with one call for each
        # sample, to find the finalist that is to blame.
        with self.reserved():
            return _run_off(self, trials, reported)

    def prepare(self, problem: Problem, backend: str, family_index: int) -> str | None:
        """Lets a library build its modules, and returns the error message if that fails.

        `family_index` picks the kernel family among the backend's families for this problem.
        The build can take minutes, so the call has no deadline.
        """
        self._is_preparing = True
        try:
            fault: str | None = self._call(
                "prepare", problem, backend, family_index, deadline_s=None
            )
        except WorkerLostError as loss:
            return f"{Status.CRASHED}: {loss}"
        finally:
            self._is_preparing = False
        return fault

    def discover(
        self, problem: Problem, backend: str, deadline_s: float = DISCOVERY_DEADLINE_S
    ) -> list[Candidate]:
        """Returns what a library's own search finds, or nothing if that crashes or hangs."""
        try:
            return list(self._call("discover", problem, backend, deadline_s=deadline_s))
        except WorkerLostError:
            return []

    def release(self, problem: Problem) -> None:
        """Frees the tensors that the worker keeps for a problem."""
        if self.worker.is_running:
            try:
                self._call("release", problem, deadline_s=self._deadline_s)
            except WorkerLostError:
                self._losses_in_a_row += 1

    def close(self) -> None:
        """Ends the worker. A library that is building gets time to remove its lock file."""
        self.worker.stop(for_good=True, grace_s=GRACE_S if self._is_preparing else 0)

    def _time_allowance_s(self, problem: Problem) -> float:
        """Returns the part of a call's deadline that grows with the problem's size."""
        return ROOFLINES_PER_CALL * problem.roofline_us(self.card.device) / 1e6

    def _verdict(self, action: Action, trial: Trial, *arguments: object) -> Verdict:
        """Runs an action on the trial, and turns a crash or a hang into a failed verdict."""
        deadline_s = self._deadline_s + self._time_allowance_s(trial.problem)
        try:
            verdict: Verdict = self._call(action, trial, *arguments, deadline_s=deadline_s)
        except WorkerLostError as loss:
            self._losses_in_a_row += 1
            if self._losses_in_a_row >= LOSSES_IN_A_ROW:
                self.disturbances += 1
                raise GpuLostError(
                    f"{self._losses_in_a_row} kernels in a row failed; last: {loss}"
                ) from None
            status = Status.HUNG if loss.hung else Status.CRASHED
            # A kill from outside, as when memory runs out, is not the kernel's lasting fault.
            return Verdict(status, detail=str(loss), lasting=not loss.killed)
        self._losses_in_a_row = 0
        return verdict

    def _call(self, action: Action, *arguments: object, deadline_s: float | None) -> Any:
        """Calls the worker.

        `action` is the name of a method of the worker's bench, or a function that takes that bench.
        If an earlier call ends the worker, this call gets `CallDroppedError`, and the loop sends it
        again to the restarted worker.
        """
        while True:
            with contextlib.suppress(CallDroppedError), contextlib.ExitStack() as on_exit:
                with self._send_lock:
                    if not self.worker.is_running:
                        self._restart()
                    await_answer = self.worker.submit(action, *arguments)
                    # Answers must be read in order. So each call waits for the previous call's
                    # event, and sets its own event when it ends.
                    previous_answered = self._last_answered
                    self._last_answered = threading.Event()
                    on_exit.callback(self._last_answered.set)
                previous_answered.wait()
                try:
                    answer = await_answer(deadline_s)
                except (SharedGpuError, GpuLostError):
                    self.disturbances += 1
                    raise
                if _needs_restart(answer):
                    self.worker.stop()
                return answer

    def _restart(self) -> None:
        """Starts a new worker, once every call to the old worker has ended."""
        self._last_answered.wait()
        try:
            self._await_start()
        except (TuneError, GpuLostError) as error:
            self.disturbances += 1
            raise GpuLostError(str(error)) from None

    def _await_start(self) -> tuple[Card, int]:
        """Waits until the worker has opened its GPU, and returns the card and the GPU count."""
        try:
            card, count = self.worker.call("describe", deadline_s=START_DEADLINE_S)
        except WorkerLostError as loss:
            raise GpuLostError(f"its worker does not start: {loss}") from None
        return card, count


def _needs_restart(answer: object) -> bool:
    """Returns whether the answer holds a verdict after which the worker must be restarted."""
    verdicts = answer.values() if isinstance(answer, dict) else [answer]
    return any(isinstance(each, Verdict) and each.status.spoils_worker for each in verdicts)


def _screen(bench: Bench, trial: Trial, hopeless_us: float) -> Verdict:
    """Does the work of `IsolatedBench.screen`, inside the worker process."""
    checked = bench.check(trial)
    if not checked.passed:
        return checked
    first = bench.sample(trial, 1)
    if not first.passed:
        return first
    samples_us = first.samples_us
    if samples_us[0] < hopeless_us:
        more = bench.sample(trial, SCREENING_SAMPLES - 1)
        if not more.passed:
            return more
        samples_us += more.samples_us
    return replace(checked, samples_us=samples_us)


def _run_off(
    bench: Bench, trials: Sequence[Trial], reported: Collection[Candidate]
) -> dict[Candidate, Verdict]:
    """Times the finalists on `bench`: the worker's own bench, or else an `IsolatedBench`."""
    by_candidate = {trial.candidate: trial for trial in trials}
    failures: dict[Candidate, Verdict] = {}

    def sample(candidate: Candidate) -> float | None:
        verdict = bench.sample(by_candidate[candidate], 1)
        if verdict.passed:
            return verdict.samples_us[0]
        failures[candidate] = verdict
        return None

    samples = runoff.run_off(list(by_candidate), sample, reported)
    passed = {
        candidate: Verdict(Status.PASSED, samples_us=tuple(samples_us))
        for candidate, samples_us in samples.items()
    }
    return failures | passed


class _Compiler:
    """Runs compiles inside the worker process. With `warm`, the backends are set up in advance."""

    def __init__(self, warm: bool = False) -> None:
        if warm:
            from tuner.kernels.registry import warm_up

            warm_up()

    def compile(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        recipe_class = type(batch[0])  # all recipes of a batch are of one class
        return recipe_class.compile(batch)


class IsolatedCompiler:
    """Compiles one batch at a time in a worker process, which restarts after a crash or a hang."""

    def __init__(self) -> None:
        # Compiles have a lower priority than the timing workers, which must never wait for a core.
        self.worker = Worker(_Compiler, niceness=5)

    def warm_up(self) -> None:
        """Starts the worker in the background, for a run that is sure to compile."""
        self.worker = Worker(functools.partial(_Compiler, warm=True), niceness=5)
        self.worker.start()

    def __call__(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        deadline_s = sum(recipe.deadline_s for recipe in batch)
        try:
            outcome: Compiled | Failure = self.worker.call("compile", batch, deadline_s=deadline_s)
        except WorkerLostError as loss:
            return Failure(f"the compiler was lost: {loss}", lasting=False)
        return outcome
