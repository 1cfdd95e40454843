"""A family is where an op meets a backend. Search, measuring and dispatch see only this."""

import enum
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.problem import Problem

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

P = TypeVar("P", bound=Problem)

_EMPTY_SPACE = "--space leaves no kernel of this family; without it, --list shows some that run"

Launch = Callable[..., Any]
"""`launch(empty, *inputs)` queues the work and returns the result: a tensor, or a tuple of them.

Results and workspaces come from `empty(shape, dtype=...)`, which the checker replaces with
poisoned memory between guard bands. A launch never synchronises, so a graph can capture it.
"""


class Role(enum.Enum):
    TUNED = enum.auto()
    DEFAULT = enum.auto()
    """What runs without a table. Its first candidate is the baseline, and needs no compiler."""
    RIVAL = enum.auto()
    """Another product's choice: timed beside the winner, and never written as one."""
    EXPORT_ONLY = enum.auto()
    """That product's own kernels: they race for the exportable table, and dispatch has none."""


class Ranked(NamedTuple):
    candidate: Candidate
    estimate_us: float
    tile: tuple[float, ...] = ()
    """The sizes that matter most, as logarithms: near tiles take similar times."""
    details: tuple[object, ...] = ()
    """The other parameters, which are either the same or not."""
    opens: bool = False
    """Whether a guided search times it in its first batch, whatever other shapes have shown."""


@dataclass(frozen=True)
class Ranking:
    entries: list[Ranked]
    """Most promising first."""
    valid: int
    rejected: Counter[str] = field(default_factory=Counter)


class Family(ABC, Generic[P]):
    backend: ClassVar[str]
    title: ClassVar[str]
    problem_type: ClassVar[type[Problem]]
    role: ClassVar[Role] = Role.TUNED
    discovers: ClassVar[bool] = False
    """Whether `discover` finds candidates that `rank` cannot list."""

    @abstractmethod
    def serves(self, problem: P, device: Device) -> bool:
        """Whether this family handles such types and layouts, whatever the sizes."""

    @abstractmethod
    def owns(self, problem: P, kernel: str) -> bool:
        """Whether the name is one of this family's."""

    @abstractmethod
    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking: ...

    @abstractmethod
    def objection(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        """Why the candidate cannot run this shape, if it cannot."""

    @abstractmethod
    def load(self, problem: P, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]) -> Launch:
        """`builds` answer `recipes`, in order."""

    def why_unavailable(self, *, named: bool = False) -> str | None:
        """Why this machine cannot compile the family's kernels, and what to do about it.

        Such a family does not race, though its rows stay valid. `named` says that the user asked
        for its backend, which may then fetch its compiler.
        """
        return None

    def recipes(self, problem: P, device: Device, candidate: Candidate) -> Sequence[Recipe]:
        """What to compile. It must not depend on the problem's axis: a row serves many sizes."""
        return []

    def describe(self, problem: P, device: Device, candidates: Sequence[Candidate]) -> list[Ranked]:
        """What `rank` would say of these valid candidates, where their times can teach anything."""
        return []

    def tile_columns(self, problem: P, candidate: Candidate) -> dict[str, int]:
        """The sizes of a candidate's tile under its library's own names, for people to read."""
        return {}

    def axis_names(self) -> Collection[str]:
        """What a user's JSON space can set."""
        return ()

    def prepare(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> None:
        """Lets a library compile what it compiles at its first call. This has no deadline.

        Raises:
            RuntimeError: With the reason why the family cannot run here.
        """
        return

    def discover(self, problem: P, gpu: "Gpu", inputs: Sequence[Any]) -> list[Candidate]:
        """Candidates that only a search on the device can name."""
        return []

    def stage_plans(self, problem: P, device: Device, space: Space) -> list[tuple[Problem, ...]]:
        """Ways to cut the problem into stages that are tuned alone, the most promising first."""
        return []

    def join(self, problem: P, plan: Sequence[Problem], winners: Sequence[Candidate]) -> Candidate:
        """The candidate that runs the winners of a plan's stages in turn."""
        raise NotImplementedError

    def expected_us(self, problem: P, device: Device, candidate: Candidate) -> float:
        """The model's time for one kernel. Lookup scales a row's time to other sizes by it."""
        return problem.roofline_us(device)

    def is_deterministic(self, problem: P, candidate: Candidate) -> bool:
        return True

    def roundings(self, problem: P, candidate: Candidate) -> int:
        """How many partial sums are added up in the output's own precision."""
        return 1

    def is_exportable(self, problem: P, candidate: Candidate) -> bool:
        """Whether AITER can be made to run it."""
        return False


def merged(rankings: Sequence[Ranking]) -> Ranking:
    """Takes each family's next best in turn."""
    placed: list[tuple[int, float, Ranked]] = [
        (place, entry.estimate_us, entry)
        for ranking in rankings
        for place, entry in enumerate(ranking.entries)
    ]
    entries = [entry for *_, entry in sorted(placed, key=lambda item: item[:2])]
    rejected = sum((ranking.rejected for ranking in rankings), Counter[str]())
    return Ranking(entries, sum(ranking.valid for ranking in rankings), rejected)


def explain_rejections(rejected: Counter[str]) -> str:
    """Names the cause that took the last candidates: the earlier ones prune every space."""
    return f"no valid candidate: {next(reversed(rejected), _EMPTY_SPACE)}"
