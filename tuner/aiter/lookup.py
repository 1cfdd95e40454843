"""Reimplements AITER's lookup, over its shipped rows and the rows that an export would add."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tuner.aiter import formats
from tuner.aiter.export.plan import Decision, Plan, RowOutcome, table_of
from tuner.aiter.formats import FALLBACK_TAG, Format, Order
from tuner.aiter.install import Install
from tuner.consumers.export import Offers, offers_of
from tuner.devices import Device, folder_names
from tuner.errors import Reason
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.tables.answer import Answer, Tier
from tuner.tables.row import TAG, DeviceKey, Row
from tuner.tables.store import Tables
from tuner.tables.trust import trusted_us
from tuner.values import next_power_of_two

Key = tuple[str, ...]
"""The cells of AITER's key for a series."""


class AiterTables:
    """The tables that AITER would load on one card after an export with the default settings."""

    def __init__(self, install: Install, ours: Tables, device: Device) -> None:
        self.install, self.device = install, device
        self._ours = ours
        self._held_back: dict[tuple[object, ...], Decision] = {}
        self._shipped_by_device = functools.cache(self._read_install)
        self._shipped = functools.cache(self._read_shipped)
        self._own = functools.cache(self._read_own)

    def answers(self, problem: Problem) -> Iterator[Answer]:
        """Yields our rows that AITER would not use, each with its reason, and then its choice."""
        format = formats.format_of(problem)
        if format is None:
            return
        key, sizes = self._key(format, problem), self._tried(format, problem, problem.size)
        own = self._own(format).get(key, {})
        shipped = self._shipped(format, self.device.key).get(key, {})

        def answer(row: Row, reason: Reason | None = None, is_settled: bool = False) -> Answer:
            tier = Tier.EXACT if row.problem.size == problem.size else Tier.PADDED
            return Answer(tier, row.candidate, row, reason, is_settled)

        series = problem.as_run(self.device).series
        for size in sizes:
            if held := self._held_back.get((problem.op, series, size)):
                reason = Reason("held back", f"an export holds it back: {held.cause}")
                yield answer(held.row, reason, is_settled=self._is_settled(held))
            if size in own:
                yield answer(own[size])
                return
            if row := shipped.get(size):
                for hidden in (own[later] for later in sizes if later in own):
                    yield answer(hidden, Reason("shadowed", f"{row.place} comes before it"))
                yield Answer(Tier.SHIPPED, row.candidate, row)
                return

    def buckets(self, problem: Problem, sizes: Iterable[int]) -> dict[int, int | None]:
        """Maps each size to the size to tune, so that AITER finds our row before any other.

        The answer is None for a size beyond the largest bucket.
        """
        format = formats.format_of(problem)
        if format is None:
            return {size: next_power_of_two(size) for size in sizes}
        key = self._key(format, problem)
        device = self.device.key
        taken = {
            *self._own(format).get(key, ()),
            *self._shipped(format, device).get(key, ()),
        }
        return {s: _bucket(s, self._tried(format, problem, s), taken, format) for s in sizes}

    def shipped_elsewhere(self, problem: Problem) -> list[str]:
        """Returns the other devices for which AITER ships this series, if it lacks it for ours."""
        format = formats.format_of(problem)
        if format is None:
            return []
        key = self._key(format, problem)
        found = [d for d in self._shipped_by_device(format) if key in self._shipped(format, d)]
        return [] if self.device.key in found else folder_names(found)

    def _is_settled(self, held: Decision) -> bool:
        """Returns whether a row that is held back is already the best that tuning can offer."""
        version = self.install.baseline_version(held.row.problem, self.device)
        is_current = held.row["baseline_version"] in ("", version)
        return is_current and bool(held.row.gain and trusted_us(held.row)) and not held.row.status

    @functools.cached_property
    def _offers(self) -> Offers:
        return offers_of(self._ours, "aiter", [self.device])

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

    def _read_own(self, format: Format) -> dict[Key, dict[int, Row]]:
        """Returns the rows that an export takes, and notes those that it holds back."""
        shapes = [rows for rows in self._offers.shapes if table_of(rows[0]) is format]
        if not shapes:
            return {}
        plan = Plan(self.install, format)
        plan.add(shapes, self._offers.refutations)
        for decision in plan.decisions:
            if decision.outcome is RowOutcome.HELD:
                problem = decision.row.problem
                self._held_back[problem.op, problem.series, problem.size] = decision
        return self._index(format, (d.row for d in plan.decisions if d.is_exported))

    def _index(self, format: Format, rows: Iterable[Row]) -> dict[Key, dict[int, Row]]:
        """Returns the rows by series and size.

        Among duplicates, the first row wins in the MoE table, and the last in all others.
        """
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
    # For M <= 16, AITER tries the M = 16 row before the next power of two.
    widest = 16 if 16 in tried else tried[-1]
    return next(s for s in tried if s in taken or s == widest)
