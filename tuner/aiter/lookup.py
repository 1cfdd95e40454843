"""Predicts which row AITER would use for a call after an export, without importing AITER.

`tune lookup`, `coverage` and `estimate` use this module. AITER tries a few sizes in turn, such as
M = 50, then 64, and takes the first row that it finds. It would have two kinds of row: the shipped
rows, which come with AITER, and the exported rows, which are ours. An export holds some of our rows
back, for example if they did not beat AITER's kernel.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tuner.aiter import formats, guarantees
from tuner.aiter.export.plan import Decision, Plan, RowOutcome, table_of
from tuner.aiter.formats import FALLBACK_TAG, Format, Order
from tuner.aiter.install import Install
from tuner.consumers.export import Offers, offers_of
from tuner.devices import Device, folder_names
from tuner.errors import Reason
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.tables.answer import Answer, Tier
from tuner.tables.row import TAG, DeviceKey, Row, RowStatus
from tuner.tables.store import Tables
from tuner.tables.trust import trusted_us
from tuner.values import next_power_of_two

Key = tuple[str, ...]
"""The cells of AITER's key without the size. They identify a series: one layer at any size."""
RowIndex = dict[Key, dict[int, Row]]
"""A table's rows, by series and then by size."""


class AiterTables:
    """The tables that AITER would load on one card after an export.

    AITER has a table for each op, and a `Format` stands for one of those tables.
    """

    def __init__(self, install: Install, ours: Tables, device: Device) -> None:
        self.install, self.device = install, device
        self._ours = ours
        # Our rows that an export would hold back, by op, series and size. `_plan_export` adds them.
        self._held_back: dict[tuple[object, ...], Decision] = {}
        # These are the three methods below, with caches, so that each table is read only once.
        self._shipped_by_device = functools.cache(self._read_shipped_by_device)
        self._shipped = functools.cache(self._index_shipped)
        self._exported = functools.cache(self._plan_export)

    def answers(self, problem: Problem) -> Iterator[Answer]:
        """Yields the row that AITER would use for the call, if there is one.

        Before that row, it yields our rows that AITER would miss, each with the reason. AITER
        misses a row that the export holds back. It also misses a shadowed row: for M = 50, a
        shipped row for 50 shadows our row for 64.
        """
        format = formats.format_of(problem)
        if format is None:
            return
        key = self._key(format, problem)
        sizes = self._sizes_tried(format, problem, problem.size)
        exported = self._exported(format).get(key, {})  # this also fills `_held_back`
        shipped = self._shipped(format, self.device.key).get(key, {})

        def our_answer(row: Row, reason: Reason | None = None, is_settled: bool = False) -> Answer:
            tier = Tier.EXACT if row.problem.size == problem.size else Tier.PADDED
            return Answer(tier, row.candidate, row, reason, is_settled)

        series = problem.with_device_defaults(self.device).series
        for size in sizes:
            if held := self._held_back.get((problem.op, series, size)):
                reason = Reason("held back", f"an export holds it back: {held.cause}")
                yield our_answer(held.row, reason, is_settled=self._is_retuning_futile(held))
            if size in exported:
                yield our_answer(exported[size])
                return
            if shipped_row := shipped.get(size):
                reason = Reason("shadowed", f"{shipped_row.place} comes before it")
                for later_size in sizes:
                    if later_size in exported:
                        yield our_answer(exported[later_size], reason)
                yield Answer(Tier.SHIPPED, shipped_row.candidate, shipped_row)
                return

    def buckets(self, problem: Problem, sizes: Iterable[int]) -> dict[int, int | None]:
        """Maps each call size to the size to tune, so that AITER finds our row before any other.

        None means that only a row of that very size would serve the call. This happens to a large M
        in the tables that AITER looks up in C++, where such an M is not rounded up.
        """
        format = formats.format_of(problem)
        if format is None:
            return {size: next_power_of_two(size) for size in sizes}
        key = self._key(format, problem)
        sizes_with_row = set(self._exported(format).get(key, ()))
        sizes_with_row.update(self._shipped(format, self.device.key).get(key, ()))
        return {
            size: _bucket(size, self._sizes_tried(format, problem, size), sizes_with_row, format)
            for size in sizes
        }

    def shipped_elsewhere(self, problem: Problem) -> list[str]:
        """Returns the GPUs for which AITER ships rows of this series, or [] if this GPU is one."""
        format = formats.format_of(problem)
        if format is None:
            return []
        key = self._key(format, problem)
        all_devices = self._shipped_by_device(format)
        devices = [device for device in all_devices if key in self._shipped(format, device)]
        return [] if self.device.key in devices else folder_names(devices)

    def _is_retuning_futile(self, held: Decision) -> bool:
        """Returns whether tuning the shape again would only repeat the row that is held back."""
        row = held.row
        version = self.install.baseline_version(row.problem, self.device)
        is_baseline_current = row["baseline_version"] in ("", version)
        has_valid_timings = bool(row.gain and trusted_us(row))  # for the row and for its baseline
        # If the row's kernel is safe only with a flag such as `--bf16-only`, and the user has not
        # passed the flag, a new search would pick another kernel.
        needs_flag = guarantees.why_unsafe(row.problem, row.candidate, self.install)
        is_slow = row.status is RowStatus.SLOW  # it lost in verification, and must be timed again
        return is_baseline_current and has_valid_timings and not needs_flag and not is_slow

    @functools.cached_property
    def _offers(self) -> Offers:
        """Our rows that could be exported to AITER, and the records of wrong results."""
        return offers_of(self._ours, "aiter", [self.device])

    def _sizes_tried(self, format: Format, problem: Problem, size: int) -> list[int]:
        return self.install.sizes_tried(format, size, getattr(problem, "N", 0))

    def _key(self, format: Format, problem: Problem) -> Key:
        """Returns the cells that AITER's lookup compares, apart from the size."""
        ignored = (format.axis, self.install.unmatched_column(format))
        cells = format.cells(problem, self.device.gfx)
        return tuple(text for name, text in cells.items() if name not in ignored)

    def _read_shipped_by_device(self, format: Format) -> dict[DeviceKey, list[Row]]:
        return grouped(self.install.shipped_rows(format), lambda row: row.device_key)

    def _index_shipped(self, format: Format, device: DeviceKey) -> RowIndex:
        return self._index(format, self._shipped_by_device(format).get(device, []))

    def _plan_export(self, format: Format) -> RowIndex:
        """Returns our rows that an export would take, and stores the others in `_held_back`."""
        rows_by_shape = [rows for rows in self._offers.shapes if table_of(rows[0]) is format]
        if not rows_by_shape:
            return {}
        plan = Plan(self.install, format)
        plan.add(rows_by_shape, self._offers.refutations)  # decides on each row as an export does
        for decision in plan.decisions:
            if decision.outcome is RowOutcome.HELD:
                problem = decision.row.problem
                self._held_back[problem.op, problem.series, problem.size] = decision
        exported = [decision.row for decision in plan.decisions if decision.is_exported]
        return self._index(format, exported)

    def _index(self, format: Format, rows: Sequence[Row]) -> RowIndex:
        """Returns the rows by series and size.

        Among duplicates, the first row wins in the MoE table, and the last in all others.
        """
        index: RowIndex = defaultdict(dict)
        if format is formats.MOE:
            rows = rows[::-1]  # a later row overwrites an earlier one below
        for row in rows:
            # The cell `aiter_fp8` is set if the row names an fp8 encoding that its GPU does not
            # use. No call then matches the row, except in AITER's C++ lookup, which ignores types.
            has_wrong_type = row["aiter_fp8"] and format.order is not Order.CPP
            is_fallback = row[TAG] == FALLBACK_TAG  # AITER reads it only where FlyDSL is missing
            if not is_fallback and not has_wrong_type:
                index[self._key(format, row.problem)][row.problem.size] = row
        return dict(index)


def _bucket(size: int, tried: list[int], sizes_with_row: set[int], format: Format) -> int | None:
    """Returns the size to tune for a call of `size`, for which AITER looks up the sizes `tried`.

    For M = 70, AITER may try 70, 80 and 128. The coarsest size, 128, is tuned, since one row there
    serves many calls. But if 80 already has a row, AITER would stop there, so 80 is tuned instead.
    """
    if size == next_power_of_two(size) and size in tried:
        return size  # a power of two, such as 64, gets a row of its own
    if format.order is Order.CPP and size > formats.LARGEST_IN_CPP and size not in sizes_with_row:
        return None
    # `tried` does not always ascend: for M = 3, AITER tries 3, 16 and then 4.
    coarsest = 16 if 16 in tried else tried[-1]
    return next(padded for padded in tried if padded in sizes_with_row or padded == coarsest)
