"""Defines `Family`, the interface to one backend's kernels for one kind of problem.

An example is CK's block-scale GEMM. Searching, measuring and runtime dispatch reach the kernels
only through this interface. A candidate is a kernel's name with a count of K splits. A race is the
tuning of one shape, and its winner becomes that shape's row in a table.
"""

import enum
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Protocol,
    TypeVar,
    runtime_checkable,
)

from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.problem import Problem

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

P = TypeVar("P", bound=Problem)

_EMPTY_SPACE = "--space leaves no kernel of this family; run --list without it to see valid kernels"

Launch = Callable[..., Any]
"""`launch(empty, *inputs)` queues the work and returns the result: a tensor, or a tuple of them.

Results and workspaces come from `empty(shape, dtype=...)`, which the checker replaces with
poisoned memory between guard bands. A launch never synchronises, so a graph can capture it.
"""


class Role(enum.Enum):
    """Says what part a family's kernels play in a race."""

    TUNED = enum.auto()
    """The family's kernels are searched for the fastest."""
    DEFAULT = enum.auto()
    """The kernel is a library's own choice, which needs no compiler and may become the row."""
    RIVAL = enum.auto()
    """The kernel is timed beside the winner for comparison, and never becomes the row."""


class Ranked(NamedTuple):
    """A candidate with its estimated time, and the features that the search compares."""

    candidate: Candidate
    estimate_us: float
    tile: tuple[float, ...] = ()
    """The logarithms of the tile's sizes. Kernels with similar tiles take similar times."""
    details: tuple[object, ...] = ()
    """The other parameters, which the search compares only for equality."""
    is_in_opening: bool = False
    """Whether the candidate is in the opening, the fixed batch that a guided search times first."""


@dataclass(frozen=True)
class Ranking:
    """Holds a family's best candidates for a shape, and counts the rejected ones by cause."""

    entries: list[Ranked]
    """The candidates, with the most promising first."""
    valid: int
    """How many candidates passed every rule, including those beyond the limit on `entries`."""
    rejected: Counter[str] = field(default_factory=Counter)


class Family(ABC, Generic[P]):
    """The kernels of one backend for one kind of problem, such as CK's block-scale GEMM."""

    backend: ClassVar[str]
    title: ClassVar[str]
    problem_type: ClassVar[type[Problem]]
    role: ClassVar[Role] = Role.TUNED

    @abstractmethod
    def serves(self, problem: P, device: Device) -> bool:
        """Returns whether this family handles such types and layouts, whatever the sizes."""

    @abstractmethod
    def owns(self, problem: P, kernel: str) -> bool:
        """Returns whether `kernel` is the name of one of this family's kernels."""

    @abstractmethod
    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        """Returns the `limit` most promising valid candidates, without compiling anything."""

    @abstractmethod
    def why_invalid(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        """Returns why the candidate cannot run this shape, or None if it can."""

    @abstractmethod
    def load(self, problem: P, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]) -> Launch:
        """Returns the candidate's launch. `builds` are its compiled `recipes`, in order."""

    def why_unavailable(self, *, named: bool = False) -> str | None:
        """Returns why this machine cannot compile the family's kernels, and what to do about it.

        An unavailable family is not tuned, though its existing rows stay valid. `named` is true if
        the user named this backend, in which case the backend may fetch its compiler.
        """
        return None

    def recipes(self, problem: P, device: Device, candidate: Candidate) -> Sequence[Recipe]:
        """Returns what must be compiled for the candidate.

        One row serves many sizes, so the recipes must not depend on the problem's size, such as M.
        """
        return []

    def describe(self, problem: P, device: Device, candidates: Sequence[Candidate]) -> list[Ranked]:
        """Returns the `Ranked` entries of these candidates, or [] if there is no cost model."""
        return []

    def tile_columns(self, problem: P, candidate: Candidate) -> dict[str, int]:
        """Returns the sizes of a candidate's tile under its library's own names."""
        return {}

    def axis_names(self) -> Collection[str]:
        """Returns the names of the kernel parameters that `--space` can set."""
        return ()

    def expected_us(self, problem: P, device: Device, candidate: Candidate) -> float:
        """Returns a kernel's modelled time. Lookup uses it to scale a row's time to a new size."""
        return problem.roofline_us(device)

    def is_deterministic(self, problem: P, candidate: Candidate) -> bool:
        """Returns whether the kernel gives the same bits on every call."""
        return True

    def roundings(self, problem: P, candidate: Candidate) -> int:
        """Returns how often the kernel rounds to the output's type, as at each atomic add.

        The checker allows a larger error for more roundings.
        """
        return 1


@runtime_checkable
class NeedsPreparing(Protocol):
    """A family whose library compiles something at its first call."""

    def prepare(self, problem: Any, gpu: "Gpu", inputs: Sequence[Any]) -> None:
        """Makes the first call, without a deadline. Raises `RuntimeError` if the call fails."""


@runtime_checkable
class Discovering(Protocol):
    """A family with kernels that only a search on the device can name."""

    def discover(self, problem: Any, gpu: "Gpu", inputs: Sequence[Any]) -> list[Candidate]:
        """Returns the fastest kernels that the library's own search finds."""


@runtime_checkable
class Staged(Protocol):
    """A family whose kernels are made of stages, each of which can be tuned alone."""

    def stage_plans(self, problem: Any, device: Device, space: Space) -> list[tuple[Problem, ...]]:
        """Returns the plans, most promising first. A plan is one way to cut a problem into stages.

        For example, a MoE layer has a plan of two GEMMs for each `block_m`.
        """

    def join(
        self, problem: Any, plan: Sequence[Problem], winners: Sequence[Candidate]
    ) -> Candidate:
        """Returns the candidate that runs the winners of a plan's stages in turn."""


def merged(rankings: Sequence[Ranking]) -> Ranking:
    """Interleaves rankings: every family's best candidate, then every second best, and so on.

    Candidates with the same place are ordered by estimate.
    """
    entries: list[Ranked] = []
    for same_place in itertools.zip_longest(*(ranking.entries for ranking in rankings)):
        present = [entry for entry in same_place if entry is not None]
        entries += sorted(present, key=lambda entry: entry.estimate_us)
    rejected = sum((ranking.rejected for ranking in rankings), Counter[str]())
    return Ranking(entries, sum(ranking.valid for ranking in rankings), rejected)


def explain_rejections(rejected: Counter[str]) -> str:
    """Returns a message with the cause that rejected the last remaining candidates.

    Earlier causes are left out, because they prune part of every space.
    """
    causes = list(rejected)
    return f"no valid candidate: {causes[-1] if causes else _EMPTY_SPACE}"
