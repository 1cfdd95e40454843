"""AITER's own lookup, over the rows that it ships and ours as an export would add them."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.aiter import formats
from tuner.aiter.export.folder import open_plan
from tuner.aiter.export.plan import Decision, Outcome, table_of
from tuner.aiter.formats import FALLBACK_TAG, Format, Order
from tuner.aiter.install import Install
from tuner.devices import folder_names
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.tables.lookup import Tables
from tuner.tables.row import TAG, Identity, Row
from tuner.tables.store import DeviceKey, Kind
from tuner.values import StrEnum, next_power_of_two

Key = tuple[str, ...]


class AiterTier(StrEnum):
    OURS = "ours"
    SHIPPED = "shipped"
    SHADOWED = "shadowed"
    """A shipped row, which lookup reaches before one of ours."""
    DEFAULT = "default"
    NO_TABLE = "no table"


@dataclass(frozen=True)
class Probe:
    size: int
    row: Row | None
    is_ours: bool


@dataclass(frozen=True)
class Answer:
    format: Format | None
    probes: list[Probe]
    """In AITER's order. It stops at the first that has a row."""
    held: Decision | None = None
    """Our row for one of these sizes, if an export holds it back."""

    @property
    def row(self) -> Row | None:
        return next((probe.row for probe in self.probes if probe.row), None)

    @property
    def shadowed(self) -> Row | None:
        """The row of ours that would serve if the shipped one were not there."""
        own = next((probe.row for probe in self.probes if probe.is_ours), None)
        return None if own is self.row else own

    @property
    def tier(self) -> AiterTier:
        if not self.row:
            return AiterTier.DEFAULT if self.format else AiterTier.NO_TABLE
        if self.shadowed:
            return AiterTier.SHADOWED
        return AiterTier.OURS if any(p.is_ours for p in self.probes) else AiterTier.SHIPPED


class AiterTables:
    def __init__(self, install: Install, ours: Tables) -> None:
        self.install = install
        self.ours = ours
        self.device = ours.device
        self.held: dict[Identity, Decision] = {}
        """Our rows that an export holds back, of the tables that were looked into."""
        self._shipped_by_device = functools.cache(self._read_install)
        self._shipped = functools.cache(self._read_shipped)
        self._own = functools.cache(self._read_own)

    def look_up(self, problem: Problem) -> Answer:
        format = formats.format_of(problem)
        if format is None:
            return Answer(None, [])
        key = self._key(format, problem)
        own, shipped = (
            rows(format, self.device.key).get(key, {}) for rows in (self._own, self._shipped)
        )
        sizes = self._tried(format, problem, problem.size)
        probes = [Probe(s, own.get(s) or shipped.get(s), s in own) for s in sizes]
        shapes = (Row(*self.device.key, problem.as_run(self.device).resized(s), {}) for s in sizes)
        held = (self.held.get(shape.identity) for shape in shapes) if self.held else ()
        return Answer(format, probes, next(filter(None, held), None))

    def buckets(self, problem: Problem, sizes: Iterable[int]) -> dict[int, int | None]:
        """Where a new row must stand to serve each size: not behind a row that exists.

        None for a size beyond the largest bucket.
        """
        format = formats.format_of(problem)
        if format is None:
            return {size: next_power_of_two(size) for size in sizes}
        key = self._key(format, problem)
        device = self.device.key
        taken = {
            *self._own(format, device).get(key, ()),
            *self._shipped(format, device).get(key, ()),
        }
        return {s: _bucket(s, self._tried(format, problem, s), taken, format) for s in sizes}

    def reachable(self, problem: Problem) -> Problem:
        """The problem, or its bucket if AITER never asks for this size."""
        format = formats.format_of(problem)
        tried = self._tried(format, problem, problem.size) if format else [problem.size]
        return problem if problem.size in tried else problem.resized(tried[0])

    def elsewhere(self, problem: Problem) -> list[str]:
        """Other devices that have rows of this series, if this one has none."""
        format = formats.format_of(problem)
        if format is None:
            return []
        key = self._key(format, problem)
        devices = {*self.ours.devices, *self._shipped_by_device(format)}
        found = [
            d for d in devices if key in self._shipped(format, d) or key in self._own(format, d)
        ]
        return [] if self.device.key in found else folder_names(found)

    def _tried(self, format: Format, problem: Problem, size: int) -> list[int]:
        return self.install.sizes_tried(format, size, getattr(problem, "N", 0))

    def _key(self, format: Format, problem: Problem) -> Key:
        ignored = (format.axis, self.install.unmatched_column(format))
        cells = format.cells(problem, self.device.gfx)
        return tuple(text for name, text in cells.items() if name not in ignored)

    def _read_install(self, format: Format) -> dict[DeviceKey, list[Row]]:
        return grouped(self.install.shipped_rows(format), lambda row: row.device_key)

    def _read_shipped(self, format: Format, device: DeviceKey) -> dict[Key, dict[int, Row]]:
        return self._index(format, self._shipped_by_device(format).get(device, []))

    def _read_own(self, format: Format, device: DeviceKey) -> dict[Key, dict[int, Row]]:
        """Only the rows that an export with the default settings takes."""
        kinds, op = (Kind.MEASURED, Kind.EXPORTABLE), format.problem_type.op
        rows = (row for kind in kinds for row in self.ours.rows(op, kind, device))
        shapes = grouped((row for row in rows if table_of(row) is format), lambda row: row.identity)
        if not shapes:
            return {}
        plan = open_plan(self.install, format)
        plan.add(shapes.values())
        held = (decision for decision in plan.decisions if decision.outcome is Outcome.HELD)
        self.held |= {(*d.row.identity[:5], ""): d for d in held}  # a spare row has a tag
        return self._index(format, (d.row for d in plan.decisions if d.is_exported))

    def _index(self, format: Format, rows: Iterable[Row]) -> dict[Key, dict[int, Row]]:
        """Of rows with one key, MoE takes the first and a C++ map the last."""
        index: dict[Key, dict[int, Row]] = defaultdict(dict)
        for row in reversed([*rows]) if format is formats.MOE else rows:
            is_foreign = row["aiter_fp8"] and format.order is not Order.CPP
            if row[TAG] != FALLBACK_TAG and not is_foreign:
                index[self._key(format, row.problem)][row.problem.size] = row
        return dict(index)


def _bucket(size: int, tried: list[int], taken: set[int], format: Format) -> int | None:
    if size == next_power_of_two(size) and size in tried:
        return size
    if format.order is Order.CPP and size > formats.LARGEST_IN_CPP and size not in taken:
        return None
    # A small size meets 16 before its own power of two.
    widest = 16 if 16 in tried else tried[-1]
    return next(s for s in tried if s in taken or s == widest)
