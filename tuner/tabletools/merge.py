"""Implements `tune merge`, which merges tables into a results folder.

A record is one kernel's result for a shape and card (a GPU model, such as MI300X). For each shape
and card, `policy.settle` chooses the record that becomes the table's row, and keeps the others as
history. This module gathers the records from the inputs and from the folder, applies
`--on-conflict` to shapes that several cards have measured, and counts what became of each row.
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
from tuner.tables.reading import gc_paused
from tuner.tables.row import DeviceKey, Identity, Row, RowStatus, card_model
from tuner.tables.store import Tables
from tuner.tables.trust import row_error
from tuner.tabletools.sources import Sources, read_sources
from tuner.values import StrEnum

KEEP, STOP, NEWEST, FASTEST = "keep", "stop", "newest", "fastest"
"""The values of `--on-conflict`, for a shape that several cards have measured: keep every card's
row, write nothing, or keep only the newest or the fastest row. A card's name is also a value."""

SettledTable = dict[Identity, Settled]
"""The chosen row (or None) and the history, for each `Identity` (shape and card) of one table."""

_identity = operator.attrgetter("identity")


class MergeAction(StrEnum):
    """What a merge does with an input row. A row gets at most one action."""

    ADDED = "added"
    REPLACING = "replacing a row"
    REPEATED = "already there"
    SUPERSEDED = "superseded"


class Overlap(NamedTuple):
    """A row (`dropped`) that lost to another record (`kept`) of the same shape and card."""

    kept: Row
    dropped: Row
    reason: str


@dataclass
class Merge:
    """Reports what a merge read and wrote."""

    sources: Sources
    """The input files, with their rows."""
    faults: list[TuneError]
    """The lines that cannot be read. They are not merged, and their files keep them."""
    actions: Counter[MergeAction] = field(default_factory=Counter)
    tables: dict[Path, int] = field(default_factory=dict)
    """How many rows each table has afterwards."""
    changed: list[Path] = field(default_factory=list)
    """The tables that were written."""
    overlaps: list[Overlap] = field(default_factory=list)
    conflicts: list[list[Row]] = field(default_factory=list)
    """For each shape that several cards have measured, those cards' rows. Empty with `KEEP`."""
    flawed: list[Row] = field(default_factory=list)
    """The rows with an implausible time or a large error, kept because no other row exists."""
    stopped: bool = False
    """Whether nothing was written, because `--on-conflict stop` met a conflict."""


@gc_paused()
def merge(
    inputs: Iterable[Path], output: Path, on_conflict: str = KEEP, device: DeviceKey | None = None
) -> Merge:
    """Merges tables into a results folder, whose existing rows compete with the new rows.

    Args:
        inputs: Files and folders of tables, in `tune`'s format or AITER's.
        on_conflict: What to do if several cards have measured a shape: `KEEP`, `STOP`, `NEWEST`,
            `FASTEST`, or the name of the card whose row is kept.
        device: The device to assume for rows that lack `gfx` or `cu_num`.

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
    input_records = {
        table: _with_readable_dates(rows, faults)
        for table, rows in result.sources.by_table(with_history=True).items()
    }
    touched = _tables_to_merge(input_records)
    tables = Tables(output, faults.append)
    with tables.locked(touched):
        merged: dict[TableId, SettledTable] = {}
        stored = {}
        for table in touched:
            old_rows = tables.rows(table)
            stored[table] = [*old_rows, *tables.rows(table, history=True)]
            records = grouped([*stored[table], *input_records.get(table, ())], _identity)
            settled = {identity: policy.settle(group) for identity, group in records.items()}
            if table.name == PREDICTED:
                _drop_predictions(settled, measured=merged[table._replace(name=DISPATCH)])
            elif on_conflict != KEEP:
                _choose_between_cards(settled, on_conflict, result)
            merged[table] = settled
            _count_actions(result, records, settled, old_rows, stored[table])
            new_rows = [each.row for each in settled.values() if each.row]
            if new_rows or old_rows:
                result.tables[table.path(output)] = len(new_rows)
            if table.name != PREDICTED:
                result.flawed += filter(row_error, new_rows)
        result.stopped = on_conflict == STOP and bool(result.conflicts)
        if not result.stopped:
            for table in touched:
                if tables.save(table, merged[table], stored[table]):
                    result.changed.append(table.path(output))
    return result


def _tables_to_merge(input_tables: Iterable[TableId]) -> list[TableId]:
    """Returns the tables that get new rows, with the dispatch and prediction tables of their ops.

    A measured row in dispatch's table removes its shape's prediction. The two tables are therefore
    always merged together, and the predictions come last.
    """
    tables: set[TableId] = set()
    for table in input_tables:
        tables |= {table, table._replace(name=DISPATCH), table._replace(name=PREDICTED)}
    return sorted(tables, key=lambda table: (table.name == PREDICTED, table))


def _with_readable_dates(rows: list[Row], faults: list[TuneError]) -> list[Row]:
    """Returns the rows with readable dates, and adds an error to `faults` for each other row."""
    readable = []
    for row in rows:
        try:
            if row.status is not RowStatus.WRONG:  # a wrong result counts whatever its date
                dates.require_readable(row)
            readable.append(row)
        except TuneError as error:
            faults.append(error)
    return readable


def _drop_predictions(predicted: SettledTable, measured: SettledTable) -> None:
    """Removes from `predicted` the shapes that any card has measured, and all history."""
    if not predicted:
        return
    measured_shapes = set()
    for identity, (row, history) in measured.items():
        # A record with an implausible time or a large error does not count as a measurement.
        if any(record and not row_error(record) for record in (row, *history)):
            measured_shapes.add(identity._replace(card=""))  # a prediction names no card
    for identity, (row, _) in predicted.items():
        predicted[identity] = Settled(None if identity in measured_shapes else row)


def _choose_between_cards(settled: SettledTable, choice: str, result: Merge) -> None:
    """Keeps one card's row for each shape, and notes each such choice in `result.conflicts`.

    In `settled`, the other cards lose their row, and keep only their records of wrong results. An
    imported row, which names no card, and an implausible or inaccurate row are left alone.
    """
    rows = (row for row, _ in settled.values() if row and row.card and not row_error(row))
    for rivals in grouped(rows, lambda row: row.identity._replace(card="")).values():
        if len(rivals) < 2:
            continue
        rivals.sort(key=lambda row: row.card)
        result.conflicts.append(rivals)
        chosen = _chosen_row(rivals, choice)
        for row in rivals:
            if row is not chosen:
                # A slower kernel in the history would become this card's row at the next merge, so
                # the history is dropped too.
                history = settled[row.identity].history
                settled[row.identity] = Settled(None, _refutations(history))


def _chosen_row(rivals: list[Row], choice: str) -> Row:
    """Returns the row that `--on-conflict` picks among several cards' rows of one shape."""
    if choice in (STOP, NEWEST):  # with `STOP` nothing is written, so the pick is only reported
        return max(rivals, key=dates.seconds)
    if choice == FASTEST:
        return min(rivals, key=lambda row: row.time_us or 0)
    for row in rivals:
        if row.card == card_model(choice):
            return row
    raise TuneError(
        f"--on-conflict is '{choice}', and {rivals[0].place} conflicts between "
        f"{' and '.join(row.card for row in rivals)}",
        code="bad policy",
        remedy=f"name one of those cards, or use {NEWEST} or {FASTEST}",
    )


def _count_actions(
    result: Merge,
    records: dict[Identity, list[Row]],
    settled: SettledTable,
    old_rows: Sequence[Row],
    stored: Sequence[Row],
) -> None:
    """Adds what became of each input row to `result.actions`, and the losers to `result.overlaps`.

    Args:
        records: All records of one table, from the inputs and from the results folder.
        settled: The row and history that the merge chose from `records`.
        old_rows: The rows that the table had before the merge.
        stored: `old_rows` and the table's old history.
    """
    # An input may repeat a stored record exactly, so the two are told apart by `id`.
    stored_ids, old_row_ids = set(map(id, stored)), set(map(id, old_rows))
    for identity, group in records.items():
        row, history = settled[identity]
        if len(group) == 1 and row:
            # The usual case: the only record is the row, and is new unless it was already stored.
            result.actions[MergeAction.ADDED] += 0 if id(row) in stored_ids else 1
            continue
        chosen = _original_record(row, group) if row else None
        # A record that is marked as wrong or replaced cannot become a row, and is not counted.
        for record in filter(policy.may_be_row, group):
            is_from_input = id(record) not in stored_ids
            if record is chosen:
                had_row = any(id(other) in old_row_ids for other in group)
                action = MergeAction.REPLACING if had_row else MergeAction.ADDED
            elif chosen and policy.is_same_timing(record, chosen):
                action = MergeAction.REPEATED
            else:
                action = MergeAction.SUPERSEDED
                # The record lost to a report that its kernel is wrong, or else to the new row.
                winner = policy.refutation_of(record, _refutations(history)) or chosen
                # A record that was already in the history lost earlier, and is not reported again.
                if winner and (is_from_input or id(record) in old_row_ids):
                    result.overlaps.append(Overlap(winner, record, _reason(winner, record)))
            result.actions[action] += 1 if is_from_input else 0


def _original_record(row: Row, records: Sequence[Row]) -> Row | None:
    """Returns the record that became `row`.

    `row` may be a copy, to which `policy.settle` has added cells of the user's own columns from
    other records. The copy keeps the record's `place` (file and line), so that is compared.
    """
    for record in records:
        if record.place == row.place:
            return record
    return None


def _refutations(history: Sequence[Row]) -> list[Row]:
    """Returns the records of kernels that gave a wrong result."""
    return [record for record in history if record.status is RowStatus.WRONG]


def _reason(kept: Row, dropped: Row) -> str:
    """Returns why `kept` won over `dropped`, in a few words for the merge's report."""
    if kept.status is RowStatus.WRONG:
        return "the kernel gave a wrong result"
    error = row_error(dropped)
    if error and not row_error(kept):
        return f"in the other, {error.text}"
    if kept["date"] and not dropped["date"]:
        return "dated"
    # A slower row can only have won by being newer.
    if policy.supersedes(kept, dropped) or (kept.time_us or 0) > (dropped.time_us or 0):
        return "newer"
    return "faster" if kept.time_us != dropped.time_us else "as good"
