"""One consumer's lookup on one card, as `shapes`, `coverage` and `estimate` use it.

It says what serves a shape, at which sizes to tune it, and why tuning it would be in vain.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter.consumer import Aiter
from tuner.aiter.install import Install, installed
from tuner.consumers.base import Consumer
from tuner.consumers.dispatch import Dispatch
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.families import has_candidate, why_no_kernel
from tuner.shapes.shape import Buckets, Options, Shape, buckets_of, in_bucket, series_title
from tuner.tables.answer import Tier, first_usable
from tuner.tables.reading import OnFault
from tuner.tables.row import Row
from tuner.tables.series import Series
from tuner.tables.store import Tables, log_fault
from tuner.tabletools.sources import open_tables
from tuner.values import StrEnum, next_power_of_two

MAX_NAMES_SHOWN = 4
MAX_CAUSES_SHOWN = 10


class Step(StrEnum):
    """Of a shape's way to a server."""

    TUNED = "tuned"
    DISPATCHED = "dispatched"
    EXPORTED = "exported"


@dataclass(frozen=True)
class Obstacle:
    """What is known, before any tuning, to stop a whole series at one step."""

    step: Step
    cause: str

    def __str__(self) -> str:
        return f"cannot be {self.step}: {self.cause}"


@dataclass(frozen=True, slots=True)
class Served:
    """What a lookup does with one shape."""

    shape: Shape
    tier: Tier
    row: Row | None = None
    remark: str = ""
    is_settled: bool = False
    """Whether the shape was tuned, and tuning it again would not get it a row."""

    @property
    def is_covered(self) -> bool:
        """Whether a row that was timed serves the shape."""
        return self.tier.is_measured


class Lookup:
    """A consumer, with the tables and the card that it looks shapes up for.

    Args:
        exporter: The consumer whose obstacles are named too, since a user may go on to export.
    """

    def __init__(
        self,
        consumer: Consumer,
        results: Path | None,
        device: Device,
        exporter: Aiter,
        on_fault: OnFault = log_fault,
    ) -> None:
        self.consumer, self.device = consumer, device
        self.last_step = Step.DISPATCHED if isinstance(consumer, Dispatch) else Step.EXPORTED
        self._results, self._exporter, self._on_fault = results, exporter, on_fault

    @functools.cached_property
    def tables(self) -> Tables:
        """The tables. They are opened late, since a shape list is often made before they exist."""
        return open_tables(self._results, self._on_fault)

    def series(self, problem: Problem) -> Series:
        tuned = self.consumer.as_tuned(problem, self.device)
        return self.tables.series(tuned, self.device, self.consumer.name)

    def find(self, shape: Shape) -> Served:
        answers = self.consumer.lookup(self.tables, shape.problem, self.device)
        answer, passed_over = first_usable(answers)
        remarks = (
            f"passed over {other.row.place}: {other.reason}" for other in passed_over if other.row
        )
        remark = next(remarks, "")
        if answer:
            return Served(shape, answer.tier, answer.row, remark)
        is_settled = any(other.is_settled for other in passed_over)
        return Served(shape, Tier.DEFAULT, None, remark, is_settled)

    def buckets(self, problem: Problem, sizes: Collection[int]) -> Mapping[int, int | None]:
        """Returns where a new row must stand to serve each size, or None where no row can."""
        return self.consumer.sizes_to_tune(self.tables, problem, self.device, sizes)

    def stops_at(self, obstacle: Obstacle) -> bool:
        return obstacle.step in (Step.TUNED, self.last_step)

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Ask at a series' smallest size, since larger ones may not fit in memory."""
        device, problem = self.device, problem.as_tuned(self.device)
        try:
            problem.require_fit(device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        ours = self._why_no_kernel(Dispatch(), problem)
        if ours is None and not (device.is_amd or self.last_step is Step.EXPORTED):
            return None
        reason = self._exporter.why_no_table(problem, device)
        theirs = reason.text if reason else None
        # AITER's GEMMs pad any size, and listing its kernels takes long.
        if not theirs and (ours or (self.last_step is Step.EXPORTED and problem.op == "moe")):
            theirs = self._exporter.why_no_kernel(problem, device)
        if ours is None:
            return Obstacle(Step.EXPORTED, theirs) if theirs else None
        if theirs:
            return Obstacle(Step.TUNED, f"{ours}; {theirs}" if device.is_amd else ours)
        if self.last_step is Step.EXPORTED:
            return None
        remedy = "may: install it, or name it with --aiter"
        remedy = "do, with --aiter" if self._exporter.install else remedy
        return Obstacle(Step.DISPATCHED, f"{ours}; AITER's own kernels {remedy}")

    def sift(self, shapes: Sequence[Shape]) -> dict[Obstacle, list[Shape]]:
        """The shapes that each obstacle stops."""
        stopped: dict[Obstacle, list[Shape]] = {}
        for same in grouped(shapes, lambda s: (s.problem.op, s.problem.series)).values():
            if obstacle := self.obstacle(min(same, key=lambda s: s.problem.size).problem):
                stopped.setdefault(obstacle, []).extend(same)
        return stopped

    def _why_no_kernel(self, consumer: Consumer, problem: Problem) -> str | None:
        # A library has no space to search, so it answers at once and goes first.
        families = consumer.families(problem, self.device)
        families = sorted(families, key=lambda family: family.role is not Role.DEFAULT)
        if has_candidate(families, problem, self.device, Space()):
            return None
        if not families:
            return f"no kernel of ours runs these types on {self.device.gfx}"
        return why_no_kernel(families, problem, self.device, Space())


def open_lookup(
    results: Path | None,
    device: Device,
    aiter: Path | None,
    *,
    prefers_aiter: bool = False,
    on_fault: OnFault = log_fault,
) -> Lookup:
    """Returns the lookup of the AITER in a folder, or else dispatch's.

    With `prefers_aiter` it is what a server would use: on AMD's GPUs an installed AITER counts as
    if it were named, and on the others none does.
    """
    exporter = Aiter(Install.at(aiter) if aiter else installed())
    is_wanted = device.is_amd if prefers_aiter else aiter
    consumer = exporter if exporter.install and is_wanted else Dispatch()
    return Lookup(consumer, results, device, exporter, on_fault)


def sentences(stopped: dict[Obstacle, list[Shape]], device: Device) -> Iterator[str]:
    """For the result of `Lookup.sift`."""
    for obstacle, shapes in list(stopped.items())[:MAX_CAUSES_SHOWN]:
        names = list(dict.fromkeys(s.layer or series_title(s.problem) for s in shapes))
        more = f" and {len(names) - MAX_NAMES_SHOWN:,} more" * (len(names) > MAX_NAMES_SHOWN)
        yield f"On {device.card}, {', '.join(names[:MAX_NAMES_SHOWN])}{more} {obstacle}."
    if count := sum(map(len, list(stopped.values())[MAX_CAUSES_SHOWN:])):
        yield f"{count:,} more shapes have other obstacles, which `tune coverage` lists."


class Bucketing:
    """Chooses the sizes to tune, so that a lookup finds a row of ours for each size that is served.

    Without a lookup it follows dispatch's, and finds this machine's GPU only if it has to.
    """

    def __init__(self, options: Options, lookup: Lookup | None) -> None:
        self._options = options
        self._named = lookup if lookup and lookup.last_step is Step.EXPORTED else None
        self._unreachable = 0

    def covering(self, problem: Problem, sizes: Collection[int]) -> set[int]:
        """The buckets that serve these sizes of the problem's series."""
        by_size = self._named.buckets(problem, sizes) if self._named else buckets_of(sizes)
        buckets = list(by_size.values())
        self._unreachable += buckets.count(None)
        if sizes and not self._named and self._installed:
            # AITER tries finer sizes first, where a row that it ships would hide our power of two.
            theirs = self._installed.buckets(problem, sizes).values()
            buckets += [size for size in theirs if size and size != next_power_of_two(size)]
        return set(filter(None, buckets))

    def reachable(self, series: Shape, size: int) -> Shape:
        """The series at this size, or at its bucket if lookup would never ask for the size."""
        problem = series.problem.resized(size)
        if self._options.buckets is not Buckets.NONE:
            problem = in_bucket(problem)
            if self._named:
                tuned = self._named.consumer.as_tuned(problem, self._named.device)
                problem = problem.resized(tuned.size)
        return Shape(problem, series.calls, series.layer)

    def take_unreachable(self) -> int:
        """How many sizes had no bucket since this was last asked."""
        count, self._unreachable = self._unreachable, 0
        return count

    @functools.cached_property
    def _installed(self) -> Lookup | None:
        """The installed AITER's lookup over the rows that it ships, and none of ours."""
        aiter = Aiter()
        if not aiter.install:
            return None
        lookup = Lookup(aiter, None, self._options.device(), aiter)
        lookup.tables = Tables(Path(), loose={})
        return lookup
