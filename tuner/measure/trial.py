"""What the search asks of a GPU, and what it hears back. Nothing here imports torch."""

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
    """A candidate with its builds, ready to run on a problem."""

    problem: Problem
    candidate: Candidate
    builds: tuple[Build, ...]


class Status(StrEnum):
    """How a trial ended."""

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
        """Whether the worker must end: its inputs may be overwritten, or its captures broken."""
        return self in (Status.OUT_OF_BOUNDS, Status.NOT_CAPTURED)


@dataclass(frozen=True)
class Verdict:
    """The result of checking or timing a trial."""

    status: Status
    error: float | None = None
    """The worst relative error norm of any row or tile."""
    detail: str = ""
    samples_us: tuple[float, ...] = ()
    lasting: bool = True
    """False where the machine was at fault, as when memory ran out."""

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED


class NoRoomError(TuneError):
    """A shape does not fit in the GPU's free memory. Other shapes may."""


class SharedGpuError(TuneError):
    """Another process works on the GPU, so its recent samples are void."""


class GpuLostError(Exception):
    """The GPU itself fails, whatever runs on it."""


class Bench(Protocol):
    """One GPU. A candidate's failure is a verdict, never an exception."""

    @property
    def card(self) -> Card: ...

    def check(self, trial: Trial) -> Verdict: ...

    def sample(self, trial: Trial, count: int) -> Verdict: ...

    def prepare(self, problem: Problem, backend: str, place: int) -> str | None:
        """Prepares one of the backend's families for the problem, and says why not if it fails."""

    def discover(self, problem: Problem, backend: str) -> list[Candidate]: ...

    def release(self, problem: Problem) -> None:
        """Frees the problem's tensors."""
