"""Decides which rows go into one of AITER's tables. A row goes in only if it slows nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner.aiter.export.kernels import Kernels, UnfitError
from tuner.aiter.export.shipped import Layout, Line, Record, Slot, read_lines
from tuner.aiter.export.splits import clashes
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.aiter.lookup import tried_sizes
from tuner.aiter.rows import GFX_BY_CU_NUM, record_of
from tuner.measure.runoff import REPLACEMENT_GAIN
from tuner.tables import policy
from tuner.tables.row import Row
from tuner.values import StrEnum


class Outcome(StrEnum):
    FASTER = "faster than AITER"
    UNRACED = "not raced against AITER, which has no row for the shape"
    SHIPPED = "shipped already"
    HELD = "held back"


@dataclass(frozen=True)
class Decision:
    row: Row
    outcome: Outcome
    note: str = ""
    """Why it is held back."""
    other: str = ""
    """The place of the row that it replaces, or gives way to."""

    @property
    def summary(self) -> str:
        if self.is_exported:
            return f"exported: {self.outcome}{', replacing a shipped row' * bool(self.other)}"
        return f"{self.outcome}: {self.note}" if self.note else self.outcome

    @property
    def is_exported(self) -> bool:
        return self.outcome in (Outcome.FASTER, Outcome.UNRACED)


@dataclass
class Plan:
    layout: Layout
    kernels: Kernels
    lines: dict[Slot, Line]
    """The whole table: the shipped rows, and ours over them."""
    decisions: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan(install: Install, format: Format, offers: Sequence[Sequence[Row]], before: Path) -> Plan:
    """Each offer is one shape's rows, any of which could serve it. `before` is the last export."""
    layout = Layout(format, install.columns(format), install.is_current)
    vetoes: dict[str, str] = {}
    while True:  # holding one row back changes which kernels the others meet
        planned = _Planner(install, layout, before, vetoes).plan(offers)
        exported = (decision.row for decision in planned.decisions if decision.is_exported)
        if not (clashing := clashes(layout, planned.lines, exported)):
            return planned
        vetoes |= clashing


def gain(row: Row) -> float | None:
    """By what share AITER's own op was slower. None if the two were not raced."""
    theirs = row.number("aiter_us")
    return theirs / row.time_us - 1 if row.time_us and theirs and 0 < theirs < math.inf else None


def margin(row: Row) -> float:
    return max(REPLACEMENT_GAIN, row.number("noise") or 0)


class _Planner:
    def __init__(
        self, install: Install, layout: Layout, before: Path, vetoes: Mapping[str, str]
    ) -> None:
        """`vetoes` has the cause for each row's place."""
        self._layout = layout
        self._vetoes = vetoes
        self._shipped = read_lines(install.table_files(layout.format), layout)
        self._before = read_lines([before] if before.is_file() else [], layout)
        self._plan = Plan(layout, Kernels(install, layout), dict(self._shipped))
        # By the key that picks the kernel, which can be shorter than the table's.
        self._serving: dict[Slot, Line] = {}
        for line in self._shipped.values():
            self._serving.setdefault(self._short_slot(line.record), line)
        self._ours: dict[Slot, Line] = {}
        self._protected: dict[Slot, Row] = {}

    def plan(self, offers: Iterable[Sequence[Row]]) -> Plan:
        rows = list(filter(None, map(self._runnable, offers)))
        for row in rows:
            self._protect_if_lost(row)
        # A kernel that was chosen with a bias is safe without one, and AITER's key has no bias.
        rows.sort(key=lambda row: (gain(row) is None, not getattr(row.problem, "bias", False)))
        for row in rows:
            try:
                self._plan.decisions.append(self._decide(row))
            except UnfitError as cause:
                self._plan.decisions.append(Decision(row, Outcome.HELD, str(cause)))
        return self._plan

    def _runnable(self, offer: Sequence[Row]) -> Row | None:
        runnable, causes = [], []
        for row in offer:
            try:
                self._plan.kernels.require_runnable(row)
                runnable.append(row)
            except UnfitError as cause:
                causes.append(Decision(row, Outcome.HELD, str(cause)))
        if not runnable:
            self._plan.decisions.append(causes[-1])
        return policy.best_of(runnable) if runnable else None

    def _protect_if_lost(self, row: Row) -> None:
        """AITER's choice for this shape is faster than any of ours, so no new row may catch it."""
        if (found := gain(row)) is not None and found < -margin(row):
            for slot in self._tried(row, record_of(row, self._layout.format)):
                self._protected[slot] = row
                if slot in self._serving:
                    return

    def _decide(self, row: Row) -> Decision:
        record = self._plan.kernels.spelt(row)
        slot, tried = self._layout.slot(record), self._tried(row, record)
        shipped = self._shipped.get(slot)
        if shipped and _runs_same(shipped.record, record):
            return Decision(row, Outcome.SHIPPED, other=shipped.place)
        self._require_sound(row, slot, tried)
        found = gain(row)
        if found is None:
            if serving := shipped or next(filter(None, map(self._serving.get, tried)), None):
                note = "it was not raced against AITER, so the shipped row stays"
                return Decision(row, Outcome.HELD, note, serving.place)
        elif found <= margin(row) and not self._ties_with_itself(row, slot, record, found):
            note = "it does not beat AITER by more than noise"
            return Decision(row, Outcome.HELD, note, shipped.place if shipped else "")
        if lost := self._protected.get(self._short_slot(record)):
            note = "it would also serve a shape at which AITER was faster"
            return Decision(row, Outcome.HELD, note, lost.place)
        self._take(row, slot, record)
        outcome = Outcome.UNRACED if found is None else Outcome.FASTER
        return Decision(row, outcome, other=shipped.place if shipped else "")

    def _require_sound(self, row: Row, slot: Slot, tried: list[Slot]) -> None:
        if not self._layout.is_current and GFX_BY_CU_NUM.get(row.cu_num, row.gfx) != row.gfx:
            raise UnfitError(f"this AITER would take it for a {GFX_BY_CU_NUM[row.cu_num]} row")
        if policy.error_flaw(row):
            raise UnfitError("its error is over the limit")
        if row.is_imported:
            return
        if cause := self._vetoes.get(row.place):
            raise UnfitError(cause)
        if row["us"] and policy.time_flaw(row):
            raise UnfitError("its time cannot be believed")
        if slot.size not in (found.size for found in tried):
            raise UnfitError(f"this AITER never asks for this {self._layout.format.axis}")

    def _ties_with_itself(self, row: Row, slot: Slot, record: Record, found: float) -> bool:
        """Once an export is in use, AITER's op in a later race is our own kernel."""
        earlier = self._before.get(slot)
        return bool(earlier and _runs_same(earlier.record, record)) and found >= -margin(row)

    def _take(self, row: Row, slot: Slot, record: Record) -> None:
        short, lines = self._short_slot(record), self._plan.lines
        other = self._ours.get(short) or self._serving.get(short)
        if slot in lines and lines[slot] is not self._shipped.get(slot):
            if not _runs_same(lines[slot].record, record):
                self._warn_shared(row, lines[slot], "the other is exported")
            raise UnfitError("another of our rows has the same key in AITER")
        if other and self._layout.slot(other.record) != slot and not row.is_imported:
            if self._layout.unmatched_column == "act_type":
                raise UnfitError("AITER ignores the activation, and has a row for another")
            if other.record["kernelName"] != record["kernelName"]:
                self._warn_shared(row, other, "both run this row's kernel")
        line = Line(self._plan.kernels.record(row), row.place)
        if self._layout.unmatched_column == "q_dtype_w":
            lines.pop(slot, None)  # the last row of a C++ key wins
        lines[slot] = self._ours[short] = line

    def _warn_shared(self, row: Row, other: Line, result: str) -> None:
        self._plan.warnings.append(
            f"{row.place} ({row.problem}) and {other.place} have different kernels and one key "
            f"in AITER; {result}"
        )

    def _short_slot(self, record: Record) -> Slot:
        return self._layout.slot(record, self._layout.unmatched_column)

    def _tried(self, row: Row, record: Record) -> list[Slot]:
        layout, problem = self._layout, row.problem
        n = getattr(problem, "N", 0)
        sizes = tried_sizes(layout.format, problem.size, n, is_current=layout.is_current)
        slot = self._short_slot(record)
        return [slot._replace(size=str(size)) for size in sizes]


def _runs_same(first: Record, second: Record) -> bool:
    deciding = ("kernelName", "kernelName1", "kernelName2", "splitK", "ksplit", "solidx")
    return all(first.get(name, "") == second.get(name, "") for name in deciding)
