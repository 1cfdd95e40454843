"""The two lookups through which a server reaches a row: dispatch's and AITER's.

Each says what serves a shape, at which sizes to tune it, and why tuning it would be in vain.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.aiter.formats import format_of
from tuner.aiter.install import Install, installed, why_not_exportable
from tuner.aiter.inventory import inventory_of
from tuner.aiter.lookup import AiterTables, AiterTier
from tuner.aiter.ranking import Ranker
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Family, Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.plan import is_exportable, why_no_kernel
from tuner.shapes.shape import Buckets, Options, Shape, buckets_of, in_bucket, series_title
from tuner.tables.lookup import Tables, Tier
from tuner.tables.policy import DISPATCHED, trusted_us
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools.catalogue import Catalogue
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
class Finding:
    """What lookup does with one shape."""

    shape: Shape
    tier: Tier | AiterTier
    row: Row | None = None
    is_covered: bool = False
    """A row that was timed serves it."""
    remark: str = ""
    is_settled: bool = False
    """It was tuned, and tuning it again would not get it a row."""


class Lookup:
    """Dispatch's lookup in our tables."""

    name = "dispatch"
    last_step = Step.DISPATCHED

    def __init__(self, results: Path | None, device: Device, install: Install | None) -> None:
        self.device = device
        self._results = results
        self._install = install

    @functools.cached_property
    def tables(self) -> Catalogue:
        """A shape list is often made before its results folder is."""
        return Catalogue(self._results, self.device)

    def find(self, shape: Shape) -> Finding:
        remark = ""
        for choice in self.tables.row_choices(shape.problem):
            if not choice.objection:
                return Finding(shape, choice.tier, choice.row, choice.tier.is_measured, remark)
            remark = remark or f"passed over {choice.row and choice.row.place}: {choice.objection}"
        return Finding(shape, Tier.HEURISTIC, remark=remark)

    def buckets(self, problem: Problem, sizes: Collection[int]) -> dict[int, int | None]:
        """Where a new row must stand to serve each size. None for a size that no row can serve."""
        return buckets_of(sizes)

    def elsewhere(self, problem: Problem) -> list[str]:
        """Other devices that have rows of this series."""
        return self.tables.elsewhere(problem)

    def stops_at(self, obstacle: Obstacle) -> bool:
        return obstacle.step in (Step.TUNED, self.last_step)

    def obstacle(self, problem: Problem) -> Obstacle | None:
        """Ask at a series' smallest size, since larger ones may not fit in memory."""
        device, problem = self.device, problem.as_tuned(self.device)
        try:
            problem.require_fit(device)
        except TuneError as error:
            return Obstacle(Step.TUNED, str(error).removeprefix(f"{problem}: "))
        # A library has no space to search, so it answers at once.
        ours = [f for f in registry.families_for(problem, device) if f.role in DISPATCHED]
        ours.sort(key=lambda family: family.role is not Role.DEFAULT)
        unexportable = why_not_exportable(problem, device, self._install)
        if _has_kernel(ours, problem, device, Space()):
            # AITER's GEMMs pad any size, and listing them takes long.
            if self.last_step is Step.EXPORTED and problem.op == "moe":
                unexportable = unexportable or self._why_none_in_aiter(problem, ours)
            is_wanted = device.is_amd or self.last_step is Step.EXPORTED
            return Obstacle(Step.EXPORTED, unexportable) if unexportable and is_wanted else None
        cause = f"no kernel of ours runs these types on {device.gfx}"
        cause = why_no_kernel(ours, problem, device, Space()) if ours else cause
        if theirs := unexportable or self._why_none_in_aiter(problem, []):
            return Obstacle(Step.TUNED, f"{cause}; {theirs}" if device.is_amd else cause)
        remedy = "do, with --aiter" if self._install else "may: install it, or name it with --aiter"
        return Obstacle(Step.DISPATCHED, f"{cause}; AITER's own kernels {remedy}")

    def sift(self, shapes: Sequence[Shape]) -> dict[Obstacle, list[Shape]]:
        """The shapes that each obstacle stops."""
        stopped: dict[Obstacle, list[Shape]] = {}
        for same in grouped(shapes, lambda s: (s.problem.op, s.problem.series)).values():
            if obstacle := self.obstacle(min(same, key=lambda s: s.problem.size).problem):
                stopped.setdefault(obstacle, []).extend(same)
        return stopped

    def _why_none_in_aiter(self, problem: Problem, ours: Sequence[Family[Any]]) -> str | None:
        """Why neither a kernel of its own nor one of `ours` can stand in its table, if known."""
        tuned, format = [f for f in ours if f.role is Role.TUNED], format_of(problem)
        if _has_kernel(tuned, problem, self.device, Space(exportable=True)):
            return None
        if not (format and self._ranker):
            return None
        kernels, rejected = self._ranker.rank(problem, format)
        why = f" ({next(reversed(rejected))})" if rejected else ""
        return None if kernels else f"none of AITER's kernels takes it{why}"

    @functools.cached_property
    def _ranker(self) -> Ranker | None:
        """It also lists the kernels whose compiler only the tuning machine has."""
        install, device = self._install, self.device
        return Ranker(inventory_of(install, device.gfx), device) if install else None


class AiterLookup(Lookup):
    """AITER's lookup, over the rows that it ships and those of ours that an export gives it."""

    name = "aiter"
    last_step = Step.EXPORTED

    def __init__(self, results: Path | None, device: Device, install: Install) -> None:
        super().__init__(results, device, install)
        self.theirs = AiterTables(install, self.tables)
        self._aiter_version = install.fingerprint

    def find(self, shape: Shape) -> Finding:
        answer = self.theirs.look_up(shape.problem)
        row, hidden, held = answer.row, answer.shadowed, answer.held
        remark = f"{row.place} comes before {hidden.place}" if row and hidden else ""
        if held and answer.tier in (AiterTier.DEFAULT, AiterTier.SHIPPED):
            remark = f"an export holds back {held.row.place}: {held.cause}"
        is_settled = bool(held and not row and self._was_searched(held.row))
        return Finding(shape, answer.tier, row, bool(row), remark, is_settled)

    def buckets(self, problem: Problem, sizes: Collection[int]) -> dict[int, int | None]:
        return self.theirs.buckets(problem, sizes)

    def elsewhere(self, problem: Problem) -> list[str]:
        return self.theirs.elsewhere(problem)

    def obstacle(self, problem: Problem) -> Obstacle | None:
        found = super().obstacle(problem)
        return found if found and self.stops_at(found) else None

    def _was_searched(self, row: Row) -> bool:
        """Whether a row that an export holds back is already the best that tuning can offer it."""
        family = registry.find_family(row.problem, self.device, row.candidate)
        can_go = family and is_exportable(family, row.problem, self.device, row.candidate)
        is_raced = row.number("aiter_us") and row["aiter_version"] in ("", self._aiter_version)
        return bool(can_go and is_raced and trusted_us(row))


def open_lookup(
    results: Path | None, device: Device, aiter: Path | None, *, prefers_aiter: bool = False
) -> Lookup:
    """That of the AITER in a folder, else dispatch's.

    With `prefers_aiter` it is what a server would use: on AMD's GPUs an installed AITER counts as
    if it were named, and on the others none does.
    """
    install = Install.at(aiter) if aiter else installed()
    if install and (device.is_amd if prefers_aiter else aiter):
        return AiterLookup(results, device, install)
    return Lookup(results, device, install)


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
        self._named = lookup.theirs if isinstance(lookup, AiterLookup) else None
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
            problem = self._named.reachable(problem) if self._named else problem
        return Shape(problem, series.calls, series.layer)

    def take_unreachable(self) -> int:
        """How many sizes had no bucket since this was last asked."""
        count, self._unreachable = self._unreachable, 0
        return count

    @functools.cached_property
    def _installed(self) -> AiterTables | None:
        install = installed()
        return AiterTables(install, _NoTables(Path(), self._options.device())) if install else None


def _has_kernel(
    families: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> bool:
    return any(family.rank(problem, device, space, 1).entries for family in families)


class _NoTables(Tables):
    def rows(self, op: str, kind: Kind, device: DeviceKey) -> list[Row]:
        return []
