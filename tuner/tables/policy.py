"""Decides which of a shape's records is its table row, for tuning, verification and merging alike.

A record is one kernel's result for a shape and a card (GPU model). One record becomes the row, and
the others go to the table's history. The class `Row` holds any record, wherever it goes.

`settle` keeps only one timing of each kernel, normally the newest, and chooses the row among those.
Every comparison is a total order, so merging tables gives the same result in any order and
grouping, and when repeated.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tuner.grouping import grouped
from tuner.kernels.candidate import Candidate
from tuner.tables import dates, migration, trust
from tuner.tables.row import Identity, Row, RowStatus, is_note

NOTE_SEPARATOR = " | "
_STATUS_ORDER = {status: place for place, status in enumerate(RowStatus)}


class Settled(NamedTuple):
    """The records of one shape and card, divided between the table and its history."""

    row: Row | None
    history: Sequence[Row] = ()


def settle(records: Sequence[Row]) -> Settled:
    """Chooses the row among the records of one shape and card, and drops the outdated records.

    A refutation is a record of a wrong result. It bars one build (compiled file) of its kernel from
    being the row, so the history keeps a refutation for each such build.

    An unchanged record is returned as the same object. Of equal records, the first is returned.
    """
    first = records[0]
    if len(records) == 1 or all(is_same(record, first) for record in records[1:]):
        return Settled(first) if may_be_row(first) else Settled(None, [first])

    kept_by_kernel: dict[Candidate, Row] = {}
    refutation_by_build: dict[tuple[Candidate, str], Row] = {}
    for record in sorted(records, key=_keep_order, reverse=True):
        kept_by_kernel.setdefault(record.candidate, record)
        if record.status is RowStatus.WRONG:
            refutation_by_build.setdefault((record.candidate, record["build"]), record)
    refutations = list(refutation_by_build.values())
    timings = [each for each in kept_by_kernel.values() if each.status is not RowStatus.WRONG]

    unrefuted = [record for record in timings if not refutation_of(record, refutations)]
    eligible = [record for record in unrefuted if may_be_row(record)]
    if refutations:
        eligible += _reinstated(unrefuted)
    row = best_of(eligible) if eligible else None

    history = [record for record in timings + refutations if record is not row]
    history.sort(key=_keep_order, reverse=True)
    if row is None:
        return Settled(None, _carry_notes_over(history, records))
    row, *history = _carry_notes_over([row, *history], records)
    return Settled(row, history)


def _reinstated(unrefuted: Sequence[Row]) -> list[Row]:
    """Returns the records that lost the row only to a kernel that has since been refuted.

    Suppose that kernel B replaces kernel A on Monday. A's record gets the status `REPLACED`, and
    both records carry Monday's date. On Tuesday, B is refuted, so B is not in `unrefuted`. That
    leaves no record from Monday or later that can be the row, which makes A eligible again.
    """
    # A replaced record with a `cause` lost the row by failing, and not by being slower.
    beaten = [each for each in unrefuted if each.status is RowStatus.REPLACED and not each["cause"]]
    last_replaced_at = max(map(dates.seconds, beaten), default=0)
    possible_rows = filter(may_be_row, unrefuted)
    if any(dates.seconds(record) >= last_replaced_at for record in possible_rows):
        return []
    return [record for record in beaten if dates.seconds(record) == last_replaced_at]


def may_be_row(record: Row) -> bool:
    """Returns whether a record's own status allows it to be a table's row."""
    return record.status not in (RowStatus.REPLACED, RowStatus.WRONG)


def refutation_of(row: Row, refutations: Iterable[Row]) -> Row | None:
    """Returns the record that proved the row's kernel wrong, if there is one.

    A row that names no build, such as one from AITER's tables, is refuted by a wrong result of any
    build of its kernel.
    """
    for refutation in refutations:
        builds_differ = refutation["build"] and row["build"] and refutation["build"] != row["build"]
        if refutation.candidate == row.candidate and not builds_differ:
            return refutation
    return None


def best_of(rows: Sequence[Row]) -> Row:
    """Returns the best of one shape's rows, whatever their order.

    An accurate row with a plausible time beats any other row, and then a dated row beats an undated
    row. Among the rows that remain, the fastest wins, unless a newer row `supersedes` it.
    """
    if len(rows) == 1:
        return rows[0]
    fewest_defects = min(map(_defects, rows))
    peers = [row for row in rows if _defects(row) == fewest_defects]

    def is_superseded(row: Row) -> bool:
        return any(supersedes(other, row) for other in peers)

    return min((row for row in peers if not is_superseded(row)), key=_speed_order)


def best_rows(rows: Iterable[Row]) -> dict[Identity, Row]:
    """Returns the best row of each shape and card.

    A table may have several such rows after `cat` or a git merge.
    """
    by_identity = grouped(rows, operator.attrgetter("identity"))
    return {identity: best_of(duplicates) for identity, duplicates in by_identity.items()}


def supersedes(new: Row, old: Row) -> bool:
    """Returns whether `new` takes the place of `old` even if `old` has the lower time.

    `new` must have the later date, and one of these must be true:

    - `new` is a later timing of the same kernel.
    - `new` was written by release 0.2.0, and lists the kernel of `old` as one that it replaced.
    - `new` ran under another GPU driver, so the two times are not comparable. Its search must then
      have finished, and have covered every backend and space that the search of `old` did.
    """
    if dates.seconds(new) <= dates.seconds(old):
        return False
    if new.candidate == old.candidate or migration.has_replaced(new.cells, old.candidate):
        return True
    # A row's `scope` has a word for each search that its kernel won, such as `ck` or `triton`.
    old_searches = old.scope | {old["backend"]}
    new_searches = new.scope | {new["backend"]}
    has_searched_as_widely = old_searches <= new_searches and not new["cut_short"]
    return new["driver"] != old["driver"] and has_searched_as_widely


def is_same(first: Row, second: Row) -> bool:
    """Returns whether two rows have equal problems and cells. An empty cell counts as absent."""
    if first.problem != second.problem:
        return False
    return first.cells == second.cells or _filled_cells(first) == _filled_cells(second)


def is_same_timing(first: Row, second: Row) -> bool:
    """Returns whether two rows are equal, apart from the columns that the user added."""
    return is_same(first, second) or _content_key(first) == _content_key(second)


def with_notes(row: Row, earlier: Sequence[Row]) -> Row:
    """Returns `row` with the notes (cells in user-added columns) of the `earlier` rows."""
    return _carry_notes_over([row], [row, *earlier])[0]


def _keep_order(record: Row) -> tuple[Any, ...]:
    """Returns a sort key for one kernel's records, under which the record to keep is the largest.

    An accurate record with a plausible time beats any other record, even a newer one. After that
    come the later date, the status that `RowStatus` lists later, and the lower time.
    """
    return (
        trust.row_error(record) is None,
        dates.seconds(record),
        _STATUS_ORDER[record.status],
        -_stated_us(record),
        _content_key(record),
    )


def _speed_order(row: Row) -> tuple[Any, ...]:
    """Orders rows with the fastest first, and then the newest."""
    return _stated_us(row), -dates.seconds(row), _content_key(row)


def _defects(row: Row) -> tuple[bool, bool, bool]:
    """Returns a sort key: whether the row is inaccurate, is implausibly timed, and is undated."""
    return bool(trust.accuracy_error(row)), bool(trust.time_error(row)), not dates.seconds(row)


def _stated_us(row: Row) -> float:
    """Returns the row's measured time, or else its predicted time, or else infinity."""
    predicted_us = row.number("predicted_us") or 0
    return row.time_us or (predicted_us if predicted_us > 0 else math.inf)


def _content_key(row: Row) -> tuple[Any, ...]:
    """Returns a row's problem and cells as a sort key, which breaks all remaining ties.

    The user's notes are left out, because `_carry_notes_over` moves them between records.
    """
    cells = sorted((name, text) for name, text in _filled_cells(row).items() if not is_note(name))
    return cells, repr(row.problem)


def _filled_cells(row: Row) -> dict[str, str]:
    return {name: text for name, text in row.cells.items() if text}


def _carry_notes_over(kept: list[Row], records: Sequence[Row]) -> list[Row]:
    """Returns the `kept` records with the notes of all `records`, so that no note is lost.

    A note is a cell in a column that the user added. A note such as `owner` is about the shape, so
    it moves to the first kept record, which is the table's row. A note whose column ends in `_us`,
    such as `prod_us`, is a time of one kernel, so it stays with that kernel.
    """
    note_columns = {name for record in records for name in record.cells if is_note(name)}
    annotated = []
    for position, row in enumerate(kept):
        notes = {}
        for name in note_columns:
            if name.endswith("_us"):
                sources = [record for record in records if record.candidate == row.candidate]
            elif position == 0:
                sources = list(records)
            else:
                sources = []
            notes[name] = _joined(record[name] for record in sources)
        is_unchanged = all(row[name] == text for name, text in notes.items())
        annotated.append(row if is_unchanged else row.with_cells(notes))
    return annotated


def _joined(notes: Iterable[str]) -> str:
    """Joins notes that disagree, so that `ana` and `bo` become `ana | bo`."""
    distinct = set(notes) - {""}
    if len(distinct) < 2:
        return "".join(distinct)
    parts = {part for note in distinct for part in note.split(NOTE_SEPARATOR)}
    return NOTE_SEPARATOR.join(sorted(parts))
