"""Defines what the search sends to a GPU (a `Trial`) and gets back (a `Verdict`).

`Bench` is the interface that runs trials, and `bench.GpuBench` implements it in a worker process.
This module does not import torch, so that the other processes can use these types.
"""

from dataclasses import dataclass
from typing import Protocol

from tuner.build.recipe import Build
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.ops.problem import Problem
from tuner.values import StrEnum


@dataclass(frozen=True)
class Trial:
    """A trial is a candidate with its compiled builds, ready to run on a problem."""

    problem: Problem
    candidate: Candidate
    builds: tuple[Build, ...]


class Status(StrEnum):
    """Says how a trial ended."""

    PASSED = "passed"
    NOT_BUILT = "did not compile"
    REFUSED = "failed to launch"
    WRONG = "wrong result"
    OUT_OF_BOUNDS = "wrote out of bounds"
    NOT_CAPTURED = "cannot run in a graph"
    CRASHED = "crashed"
    HUNG = "hung"

    @property
    def spoils_worker(self) -> bool:
        """Whether a worker that survived must restart, as its inputs or graphs may be damaged."""
        return self in (Status.OUT_OF_BOUNDS, Status.NOT_CAPTURED)


@dataclass(frozen=True)
class Verdict:
    """Holds the result of checking or timing a trial."""

    status: Status
    error: float | None = None
    """The result's relative error against the reference, in its worst row or tile."""
    detail: str = ""
    samples_us: tuple[float, ...] = ()
    lasting: bool = True
    """Whether a retry would end the same way. False means that the machine was at fault, as when
    memory ran out."""

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED


class NoRoomError(TuneError):
    """A shape does not fit in the GPU's free memory. The run continues with the other shapes."""


class SharedGpuError(TuneError):
    """Another process is using the GPU, so the latest samples cannot be trusted."""


class GpuLostError(Exception):
    """The GPU itself fails, whichever kernel runs on it."""


class Bench(Protocol):
    """Checks and times kernels on one GPU.

    A candidate that fails gives a failed `Verdict`, and never raises an exception.
    """

    @property
    def card(self) -> Card: ...

    def check(self, trial: Trial) -> Verdict:
        """Runs the trial's kernel and compares its result with the reference."""

    def sample(self, trial: Trial, count: int) -> Verdict:
        """Times the trial `count` times, and returns the times in `Verdict.samples_us`."""

    def prepare(self, problem: Problem, backend: str, family_index: int) -> str | None:
        """Lets a library compile its modules for the problem. Returns the error, or None.

        `family_index` points into the list that `registry.families_for` returns for this problem
        and backend.
        """

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        """Returns the candidates that the backend can list only on a GPU, such as hipBLASLt's."""

    def release(self, problem: Problem) -> None:
        """Frees the problem's tensors."""
