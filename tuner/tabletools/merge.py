"""Merges tables into a results folder, with one row for each device and shape."""

import contextlib
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.files import require_writable
from tuner.grouping import grouped
from tuner.tables import policy, store
from tuner.tables.policy import best_of, card_name, is_same, row_error
from tuner.tables.reading import bulk
from tuner.tables.row import SPARE, TAG, Identity, Row, is_note
from tuner.tables.store import DeviceKey, Kind, TableFile
from tuner.tabletools.sources import Sources, read_sources
from tuner.values import StrEnum

STOP, NEWEST, FASTEST = "stop", "newest", "fastest"
"""What to do where two cards have measured one shape. A card's name prefers that card."""


class Action(StrEnum):
    """What merge does with a row. Each row that is read gets exactly one."""

    ADDED = "added"
    REPLACING = "replacing a row"
    REPEATED = "already there"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Overlap:
    """Two different rows for one shape."""

    kept: Row
    dropped: Row
    reason: str


@dataclass
class Merge:
    """What a merge read and wrote."""

    sources: Sources
    actions: Counter[Action] = field(default_factory=Counter)
    tables: dict[Path, int] = field(default_factory=dict)
    """The rows that each table has afterwards."""
    changed: list[Path] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    conflicts: list[list[Row]] = field(default_factory=list)
    """For each shape that several cards have measured, the best row of each."""
    flawed: list[Row] = field(default_factory=list)
    """Rows that cannot be believed, and stay because their shape has no other."""
    faults: list[str] = field(default_factory=list)
    """The lines that cannot be read, each with its place. They stay in their own files."""
    stopped: bool = False
    """Whether conflicts kept anything from being written."""


@bulk()
def merge(
    inputs: Iterable[Path], output: Path, on_conflict: str = STOP, device: DeviceKey | None = None
) -> Merge:
    """Merges tables into a results folder, whose own rows compete like any other.

    Args:
        inputs: Files and folders, ours or AITER's.
        on_conflict: `STOP`, `NEWEST`, `FASTEST` or a card, for shapes that two cards measured.
        device: For the rows that do not name theirs.

    Raises:
        TuneError: For a file that cannot be read. Nothing is written then.
    """
    if on_conflict not in (STOP, NEWEST, FASTEST) and card_name(on_conflict).lower() not in CARDS:
        raise TuneError(
            f"--on-conflict is '{on_conflict}'; use {STOP}, {NEWEST}, {FASTEST} or a card's name"
        )
    require_writable(output)
    result = Merge(read_sources(inputs, tolerant=True, device=device))
    arriving: dict[tuple[DeviceKey, str], dict[Kind, list[Row]]] = defaultdict(
        lambda: {kind: [] for kind in Kind}
    )
    for table in result.sources.tables:
        result.faults += (f"{place}: {fault}" for place, fault in table.faults)
        for row in table.rows:
            try:
                policy.measured_at(row)
                arriving[row.device_key, row.problem.op][table.kind].append(row)
            except TuneError as error:
                result.faults.append(str(error))
    edits = []
    with contextlib.ExitStack() as locks:
        for (key, op), by_kind in sorted(arriving.items()):
            measured: dict[Identity, Row] = {}
            for kind, rows in by_kind.items():
                path = locks.enter_context(store.locked(output, key, op, kind))
                file = TableFile(path, op, lambda fault: result.faults.append(str(fault)))
                present = file.rows()
                merger = _Merger(present, on_conflict, result)
                merged = merger.merge(rows, measured if kind is Kind.PREDICTED else {})
                if kind is Kind.MEASURED:
                    measured = merged
                    result.flawed += filter(row_error, merged.values())
                if merged or present:
                    result.tables[file.path] = len(merged)
                removed, added = (
                    _without(present, merged.values()),
                    _without(merged.values(), present),
                )
                if removed or added:
                    edits.append((file, removed, added))
        result.stopped = on_conflict == STOP and bool(result.conflicts)
        for file, removed, added in [] if result.stopped else edits:
            file.save(removed, added)
            result.changed.append(file.path)
    return result


class _Merger:
    """Merges rows into those of one table, and accounts for each in the log."""

    def __init__(self, present: list[Row], on_conflict: str, log: Merge) -> None:
        self._present, self._on_conflict, self._log = present, on_conflict, log
        self._held = set(map(id, present))

    def merge(self, arriving: list[Row], measured: Mapping[Identity, Row]) -> dict[Identity, Row]:
        """`measured` holds the rows that beat any of this table's."""
        shapes = grouped([*self._present, *arriving], operator.attrgetter("identity"))
        for identity in [identity for identity, rows in shapes.items() if rows[1:]]:
            self._spare_our_rows(identity, shapes)
        merged = {}
        for identity, rows in shapes.items():
            if identity in measured and not row_error(measured[identity]):
                self._count(Action.SUPERSEDED, rows)
                self._log.overlaps += [Overlap(measured[identity], r, "measured") for r in rows]
            elif len(rows) == 1:
                self._count(Action.ADDED, rows)
                merged[identity] = rows[0]
            else:
                merged[identity] = self._settle(rows)
        return merged

    def _spare_our_rows(self, identity: Identity, shapes: dict[Identity, list[Row]]) -> None:
        """As in tuning: an imported row that dispatch cannot run stays, with ours beside it."""
        rows = shapes[identity]
        ours = [row for row in rows if not row.is_imported]
        imported = _without(rows, ours)
        if identity[-1] or not (ours and imported):
            return
        theirs = best_of(imported)
        is_raced = any(
            row.candidate == theirs.candidate or policy.has_displaced(row, theirs) for row in ours
        )
        if is_raced or row_error(theirs) or policy.is_dispatchable(theirs):
            return
        shapes[identity] = imported
        for row in ours:
            spare = row.with_cells({TAG: SPARE})
            shapes.setdefault(spare.identity, []).append(spare)
            if id(row) in self._held:
                self._held.add(id(spare))

    def _settle(self, rows: list[Row]) -> Row:
        if all(is_same(row, rows[0]) for row in rows[1:]):
            twins = rows
        else:
            bare = [_without_notes(row) for row in rows]
            chosen = self._winner(bare)
            twins = [row for row, plain in zip(rows, bare, strict=True) if is_same(plain, chosen)]
        winner, losers = twins[0], _without(rows, twins)
        self._count(Action.REPLACING if id(rows[0]) in self._held else Action.ADDED, [winner])
        self._count(Action.REPEATED, twins[1:])
        self._count(Action.SUPERSEDED, losers)
        self._log.overlaps += [Overlap(winner, row, _reason(winner, row)) for row in losers]
        if not any(map(is_note, set().union(*(row.cells for row in rows)))):
            return winner
        noted = policy.with_notes(_without_notes(winner), rows)
        return winner if is_same(noted, winner) else noted

    def _winner(self, rows: list[Row]) -> Row:
        by_card = grouped(rows, policy.card_of)
        leaders = {card: best_of(found) for card, found in sorted(by_card.items()) if card}
        if len(leaders) < 2:
            return best_of(rows)
        self._log.conflicts.append(list(leaders.values()))
        if self._on_conflict in (STOP, NEWEST):
            return policy.newest(leaders.values())
        if self._on_conflict == FASTEST:
            return min(leaders.values(), key=lambda row: row.time_us or 0)
        if (card := card_name(self._on_conflict)) not in leaders:
            raise TuneError(
                f"--on-conflict is '{self._on_conflict}', and {rows[0].place} conflicts between "
                f"{' and '.join(leaders)}; name one of those, or {NEWEST} or {FASTEST}"
            )
        return leaders[card]

    def _count(self, action: Action, rows: list[Row]) -> None:
        """Only the arriving rows are counted."""
        for row in rows:
            self._log.actions[action] += id(row) not in self._held


def _without(rows: Iterable[Row], others: Iterable[Row]) -> list[Row]:
    left_out = set(map(id, others))
    return [row for row in rows if id(row) not in left_out]


def _without_notes(row: Row) -> Row:
    return replace(row, cells={name: text for name, text in row.cells.items() if not is_note(name)})


def _reason(kept: Row, dropped: Row) -> str:
    """Why the kept row is the better one."""
    if (found := row_error(dropped)) and not row_error(kept):
        return f"in the other, {found.message}"
    if "" not in (cards := {policy.card_of(kept), policy.card_of(dropped)}) and len(cards) > 1:
        return f"from {kept['card']}, not {dropped['card']}"
    if kept["date"] and not dropped["date"]:
        return "dated"
    if policy.supersedes(kept, dropped):
        return "newer"
    return "faster" if (kept.time_us or math.inf) < (dropped.time_us or math.inf) else "as good"
