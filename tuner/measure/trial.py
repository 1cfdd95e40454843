"""Defines the requests that the search sends to a GPU, and their answers, without torch."""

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
        """Whether the worker must restart, because its inputs or its graphs may be damaged."""
        return self in (Status.OUT_OF_BOUNDS, Status.NOT_CAPTURED)


@dataclass(frozen=True)
class Verdict:
    """Holds the result of checking or timing a trial."""

    status: Status
    error: float | None = None
    """The worst relative error norm of any row or tile."""
    detail: str = ""
    samples_us: tuple[float, ...] = ()
    lasting: bool = True
    """Whether a retry would fail too. It is False if the machine was at fault, as when memory
    ran out."""

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED


class NoRoomError(TuneError):
    """A shape does not fit in the GPU's free memory. Other shapes may."""


class SharedGpuError(TuneError):
    """Another process is using the GPU, so the latest samples cannot be trusted."""


class GpuLostError(Exception):
    """The GPU itself fails, whatever runs on it."""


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

    def prepare(self, problem: Problem, backend: str, place: int) -> str | None:
        """Runs a family's set-up for the problem. Returns the reason if it fails, else None.

        `place` is the family's index among the backend's families that serve the problem.
        """

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        """Returns the candidates that the backend can list only on a GPU, such as hipBLASLt's."""

    def release(self, problem: Problem) -> None:
        """Frees the problem's tensors."""
