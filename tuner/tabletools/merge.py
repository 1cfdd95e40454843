"""Merges tables into a results folder, with one row for each consumer, shape and card.

The policy in `tables/policy.py` decides everything. This module gathers the records for it, and
accounts for each row that was read.
"""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.files import require_writable
from tuner.grouping import grouped
from tuner.tables import dates, policy
from tuner.tables.layout import DISPATCH, PREDICTED, TableId
from tuner.tables.policy import Settled
from tuner.tables.reading import bulk
from tuner.tables.row import DeviceKey, Identity, Row, RowStatus, card_model
from tuner.tables.store import Tables
from tuner.tables.trust import row_error
from tuner.tabletools.sources import Sources, read_sources
from tuner.values import StrEnum

KEEP, STOP, NEWEST, FASTEST = "keep", "stop", "newest", "fastest"
"""What to do where two cards have measured one shape. A card's name keeps only that card's row."""

_identity = operator.attrgetter("identity")


class MergeAction(StrEnum):
    """What a merge does with a row. Each row that is read gets exactly one action."""

    ADDED = "added"
    REPLACING = "replacing a row"
    REPEATED = "already there"
    SUPERSEDED = "superseded"


class Overlap(NamedTuple):
    """A row that lost to another record of its shape and card."""

    kept: Row
    dropped: Row
    reason: str


@dataclass
class Merge:
    """Holds the account of what a merge read and wrote."""

    sources: Sources
    faults: list[TuneError]
    """The lines that cannot be read. They stay in their own files."""
    actions: Counter[MergeAction] = field(default_factory=Counter)
    tables: dict[Path, int] = field(default_factory=dict)
    """How many rows each table has afterwards."""
    changed: list[Path] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    conflicts: list[list[Row]] = field(default_factory=list)
    """The rows of each shape that several cards have measured, unless all cards are kept."""
    flawed: list[Row] = field(default_factory=list)
    """The rows that cannot be believed, and stay because their shape has no other."""
    stopped: bool = False
    """Whether conflicts kept anything from being written."""


@bulk()
def merge(
    inputs: Iterable[Path], output: Path, on_conflict: str = KEEP, device: DeviceKey | None = None
) -> Merge:
    """Merges tables into a results folder, whose own rows compete like any other.

    Args:
        inputs: Files and folders, ours or AITER's.
        on_conflict: `KEEP`, `STOP`, `NEWEST`, `FASTEST` or a card, for a shape of several cards.
        device: The device of the rows that do not name theirs.

    Raises:
        TuneError: A file cannot be read at all. Nothing is written then.
    """
    policies = (KEEP, STOP, NEWEST, FASTEST)
    if on_conflict not in policies and card_model(on_conflict).lower() not in CARDS:
        remedy = f"use {', '.join(policies)} or a card's name"
        raise TuneError(f"--on-conflict is '{on_conflict}'", code="bad policy", remedy=remedy)
    require_writable(output)
    faults: list[TuneError] = []
    result = Merge(read_sources(inputs, faults.append, device=device), faults)
    arriving = {
        table: _with_readable_dates(rows, faults)
        for table, rows in result.sources.by_table(with_history=True).items()
    }
    # A measurement removes its shape's prediction, so these two tables are merged together.
    pairs = (table._replace(name=name) for table in arriving for name in (DISPATCH, PREDICTED))
    touched = sorted({*arriving, *pairs}, key=lambda table: (table.name == PREDICTED, table))
    tables = Tables(output, faults.append)
    with tables.locked(touched):
        merged: dict[TableId, dict[Identity, Settled]] = {}
        held = {}
        for table in touched:
            rows = tables.rows(table)
            held[table] = [*rows, *tables.rows(table, history=True)]
            records = grouped([*held[table], *arriving.get(table, ())], _identity)
            settled = merged[table] = {each: policy.settle(same) for each, same in records.items()}
            if table.name == PREDICTED:
                _drop_measured(settled, merged[table._replace(name=DISPATCH)])
            elif on_conflict != KEEP:
                _choose_between_cards(settled, on_conflict, result)
            _account(result, records, settled, rows, held[table])
            standing = [each.row for each in settled.values() if each.row]
            if standing or rows:
                result.tables[table.path(output)] = len(standing)
            if table.name != PREDICTED:
                result.flawed += filter(row_error, standing)
        result.stopped = on_conflict == STOP and bool(result.conflicts)
        for table in () if result.stopped else touched:
            if tables.save(table, merged[table], held[table]):
                result.changed.append(table.path(output))
    return result


def _with_readable_dates(rows: list[Row], faults: list[TuneError]) -> list[Row]:
    readable = []
    for row in rows:
        try:
            if row.status is not RowStatus.WRONG:  # a refutation holds whatever its date
                dates.require_readable(row)
            readable.append(row)
        except TuneError as error:
            faults.append(error)
    return readable


def _drop_measured(predicted: dict[Identity, Settled], measured: dict[Identity, Settled]) -> None:
    """Drops the predictions that lost to another, and those of shapes that have been measured."""
    if not predicted:
        return
    shapes = {
        identity._replace(card="")
        for identity, (row, history) in measured.items()
        if any(record and not row_error(record) for record in (row, *history))
    }
    for identity, (row, _) in predicted.items():
        predicted[identity] = Settled(None if identity in shapes else row)


def _choose_between_cards(settled: dict[Identity, Settled], choice: str, result: Merge) -> None:
    """Keeps one card's row for each shape, and the other cards' records of wrong results."""
    rows = (row for row, _ in settled.values() if row and row.card and not row_error(row))
    for same in grouped(rows, lambda row: row.identity._replace(card="")).values():
        if len(same) < 2:
            continue
        same.sort(key=lambda row: row.card)
        result.conflicts.append(same)
        if choice in (STOP, NEWEST):
            chosen = max(same, key=dates.seconds)
        elif choice == FASTEST:
            chosen = min(same, key=lambda row: row.time_us or 0)
        else:
            named = [row for row in same if row.card == card_model(choice)]
            if not named:
                raise TuneError(
                    f"--on-conflict is '{choice}', and {same[0].place} conflicts between "
                    f"{' and '.join(row.card for row in same)}",
                    code="bad policy",
                    remedy=f"name one of those, or {NEWEST} or {FASTEST}",
                )
            chosen = named[0]
        for row in same:
            if row is not chosen:
                # A runner-up would become the row at the next merge, so it goes too.
                history = settled[row.identity].history
                settled[row.identity] = Settled(None, _refutations(history))


def _account(
    result: Merge,
    records: dict[Identity, list[Row]],
    settled: dict[Identity, Settled],
    old_rows: Sequence[Row],
    held: Sequence[Row],
) -> None:
    """Counts what became of each arriving row, and notes each row that lost."""
    was_held, was_row = set(map(id, held)), set(map(id, old_rows))
    for identity, same in records.items():
        row, history = settled[identity]
        if len(same) == 1 and row:
            result.actions[MergeAction.ADDED] += id(row) not in was_held
            continue
        # Adding notes copies a record but keeps its file and line, so those identify the winner.
        chosen = next((record for record in same if row and record.place == row.place), None)
        for record in filter(policy.can_stand, same):
            if record is chosen:
                is_replacing = any(id(other) in was_row for other in same)
                action = MergeAction.REPLACING if is_replacing else MergeAction.ADDED
            elif chosen and policy.is_same_timing(record, chosen):
                action = MergeAction.REPEATED
            else:
                action = MergeAction.SUPERSEDED
                winner = policy.refutation_of(record, _refutations(history)) or chosen
                if winner and (id(record) in was_row or id(record) not in was_held):
                    result.overlaps.append(Overlap(winner, record, _reason(winner, record)))
            result.actions[action] += id(record) not in was_held


def _refutations(history: Sequence[Row]) -> list[Row]:
    return [record for record in history if record.status is RowStatus.WRONG]


def _reason(kept: Row, dropped: Row) -> str:
    """Returns why the kept record counts, and the dropped row does not."""
    if kept.status is RowStatus.WRONG:
        return "the kernel gave a wrong result"
    if (error := row_error(dropped)) and not row_error(kept):
        return f"in the other, {error.text}"
    if kept["date"] and not dropped["date"]:
        return "dated"
    if policy.supersedes(kept, dropped) or (kept.time_us or 0) > (dropped.time_us or 0):
        return "newer"
    return "faster" if kept.time_us != dropped.time_us else "as good"
