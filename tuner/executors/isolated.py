"""A bench and a compiler that each live in a worker, where a failure costs one candidate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tuner.build.recipe import Compiled, Failure, Recipe
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.executors.process import Worker, WorkerLostError
from tuner.gpu.releases import require_torch
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import GpuLostError, Status, Trial, Verdict
from tuner.ops.problem import Problem

START_DEADLINE_S = 300
# Room for a library's lazy start-up and a problem's reference.
CALL_DEADLINE_S = 60
ROOFLINES_PER_CALL = 1000
# A bad tile can take a few twins down with it; this many in a row is the GPU's fault.
LOSSES_IN_A_ROW = 8


def open_bench(index: int) -> object:
    require_torch()
    from tuner.gpu.device import Gpu
    from tuner.measure.bench import GpuBench

    return GpuBench(Gpu(index))


class IsolatedBench:
    def __init__(
        self,
        index: int,
        opener: Callable[[int], object] = open_bench,
        deadline_s: float = CALL_DEADLINE_S,
    ) -> None:
        self.worker = Worker(functools.partial(opener, index))
        self._deadline_s = deadline_s
        self._losses = 0
        self.worker.start()

    @functools.cached_property
    def description(self) -> tuple[Card, int]:
        """The card, and how many the machine has."""
        return self._await_start()

    @property
    def card(self) -> Card:
        return self.description[0]

    def check(self, trial: Trial) -> Verdict:
        return self._verdict("check", trial)

    def sample(self, trial: Trial, count: int) -> Verdict:
        return self._verdict("sample", trial, count)

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        try:
            return list(self._call("discover", problem, backend, deadline_s=START_DEADLINE_S))
        except WorkerLostError:
            return []

    def release(self, problem: Problem) -> None:
        if self.worker.is_running:
            try:
                self._call("release", problem, deadline_s=self._deadline_s)
            except WorkerLostError:
                self._losses += 1

    def _verdict(self, method: str, trial: Trial, *arguments: object) -> Verdict:
        slowest_s = ROOFLINES_PER_CALL * trial.problem.roofline_us(self.card.device) / 1e6
        try:
            verdict: Verdict = self._call(
                method, trial, *arguments, deadline_s=self._deadline_s + slowest_s
            )
        except WorkerLostError as loss:
            self._losses += 1
            if self._losses >= LOSSES_IN_A_ROW:
                raise GpuLostError(
                    f"{self._losses} kernels in a row failed; last: {loss}"
                ) from None
            return Verdict(Status.HUNG if loss.hung else Status.CRASHED, detail=str(loss))
        self._losses = 0
        if verdict.status.spoils_worker:
            self.worker.stop()
        return verdict

    def _call(self, method: str, *arguments: object, deadline_s: float) -> Any:
        if not self.worker.is_running:
            try:
                self._await_start()
            except TuneError as error:
                raise GpuLostError(str(error)) from None
        return self.worker.call(method, *arguments, deadline_s=deadline_s)

    def _await_start(self) -> tuple[Card, int]:
        try:
            card, count = self.worker.call("describe", deadline_s=START_DEADLINE_S)
        except WorkerLostError as loss:
            raise GpuLostError(f"its worker does not start: {loss}") from None
        return card, count


class _Compiler:
    def __init__(self, warm: bool = False) -> None:
        if warm:
            from tuner.kernels.registry import warm_up

            warm_up()

    def compile(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        return type(batch[0]).compile(batch)


class IsolatedCompiler:
    def __init__(self) -> None:
        # Below the timing workers, which must never wait for a core.
        self.worker = Worker(_Compiler, niceness=5)

    def warm_up(self) -> None:
        """Gets ready in the background, for a run that is sure to compile."""
        self.worker = Worker(functools.partial(_Compiler, warm=True), niceness=5)
        self.worker.start()

    def __call__(self, batch: Sequence[Recipe]) -> Compiled | Failure:
        deadline_s = sum(recipe.deadline_s for recipe in batch)
        try:
            outcome: Compiled | Failure = self.worker.call("compile", batch, deadline_s=deadline_s)
        except WorkerLostError as loss:
            return Failure(f"the compiler was lost: {loss}", lasting=False)
        return outcome
