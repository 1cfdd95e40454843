"""Decides which of a shape's records is its row, for tuning, verification and merging alike.

`settle` keeps two kinds of record: the newest one of each kernel, and the newest refutation of each
build. Each is a maximum under a fixed order, and the row is a function of the records that are
kept. That is why merging gives the same result in any order and grouping, and when repeated.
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
    """Chooses the row among the records of one identity, and drops those that are outdated.

    An unchanged record is returned as the same object. Of equal records, the first is returned.
    """
    first = records[0]
    if len(records) == 1 or all(is_same(record, first) for record in records[1:]):
        return Settled(first) if can_stand(first) else Settled(None, [first])
    newest: dict[Candidate, Row] = {}
    refutations: dict[tuple[Candidate, str], Row] = {}
    for record in sorted(records, key=_recency, reverse=True):
        newest.setdefault(record.candidate, record)
        if record.status is RowStatus.WRONG:
            refutations.setdefault((record.candidate, record["build"]), record)
    wrong = list(refutations.values())
    others = [record for record in newest.values() if record.status is not RowStatus.WRONG]
    sound = [record for record in others if not refutation_of(record, wrong)]
    eligible = list(filter(can_stand, sound)) + (_reinstated(sound) if wrong else [])
    row = best_of(eligible) if eligible else None
    history = sorted((r for r in others + wrong if r is not row), key=_recency, reverse=True)
    if row is None:
        return Settled(None, _with_notes(history, records))
    row, *history = _with_notes([row, *history], records)
    return Settled(row, history)


def _reinstated(sound: Sequence[Row]) -> list[Row]:
    """Returns the records that lost their row only to a kernel that has since been refuted.

    A winner has the same date as the records that it replaced. So if the replaced records are newer
    than every record that could be the row, the kernel that replaced them must have been refuted.
    """
    beaten = [r for r in sound if r.status is RowStatus.REPLACED and not r["cause"]]
    latest = max(map(dates.seconds, beaten), default=0)
    if any(can_stand(record) and dates.seconds(record) >= latest for record in sound):
        return []
    return [record for record in beaten if dates.seconds(record) == latest]


def can_stand(record: Row) -> bool:
    """Returns whether a record's own status allows it to be a table's row."""
    return record.status not in (RowStatus.REPLACED, RowStatus.WRONG)


def refutation_of(row: Row, refutations: Iterable[Row]) -> Row | None:
    """Returns the record that proved the row's kernel wrong, if there is one.

    A row that names no build, such as an imported one, is refuted by a wrong result of any build.
    """
    for wrong in refutations:
        builds = {wrong["build"], row["build"]} - {""}
        if wrong.candidate == row.candidate and len(builds) < 2:
            return wrong
    return None


def best_of(rows: Sequence[Row]) -> Row:
    """Returns the row that stands for a shape, whatever the order of the rows.

    A believable row comes before one that is not, and one with a date before one without. Then
    the fastest wins, among the rows that no newer row has superseded.
    """
    if len(rows) == 1:
        return rows[0]
    standing = min(map(_standing, rows))
    peers = [row for row in rows if _standing(row) == standing]
    current = (row for row in peers if not any(supersedes(other, row) for other in peers))
    return min(current, key=_speed)


def best_rows(rows: Iterable[Row]) -> dict[Identity, Row]:
    """Returns one row for each identity, for a table in which `cat` or git has repeated some."""
    by_identity = grouped(rows, operator.attrgetter("identity"))
    return {identity: best_of(same) for identity, same in by_identity.items()}


def supersedes(new: Row, old: Row) -> bool:
    """Returns whether a later row makes an earlier row's time void, even if that time is lower.

    That is so if it timed the same kernel again. Times under two drivers are not comparable, so a
    later row under another driver also wins, if its search finished and was at least as wide.
    """
    if dates.seconds(new) <= dates.seconds(old):
        return False
    if new.candidate == old.candidate or migration.has_replaced(new.cells, old.candidate):
        return True
    is_as_wide = old.scope | {old["backend"]} <= new.scope | {new["backend"]}
    return new["driver"] != old["driver"] and is_as_wide and not new["cut_short"]


def is_same(first: Row, second: Row) -> bool:
    """Returns whether two rows say the same. An empty cell equals a missing one."""
    if first.problem != second.problem:
        return False
    return first.cells == second.cells or _filled(first) == _filled(second)


def is_same_timing(first: Row, second: Row) -> bool:
    """Returns whether two rows say the same, apart from the user's notes."""
    return is_same(first, second) or _tie_break(first) == _tie_break(second)


def with_notes(row: Row, earlier: Sequence[Row]) -> Row:
    """Returns the row with the cells that earlier rows of its shape have in the user's columns."""
    return _with_notes([row], [row, *earlier])[0]


def _recency(record: Row) -> tuple[Any, ...]:
    """Returns a sort key for one kernel's records, under which the deciding record comes last."""
    return (
        trust.row_error(record) is None,
        dates.seconds(record),
        _STATUS_ORDER[record.status],
        -_stated_us(record),
        _tie_break(record),
    )


def _speed(row: Row) -> tuple[Any, ...]:
    """Orders rows with the fastest first, and then the newest."""
    return _stated_us(row), -dates.seconds(row), _tie_break(row)


def _standing(row: Row) -> tuple[bool, bool, bool]:
    """Returns a sort key that puts accurate, plausibly timed and dated rows first."""
    return bool(trust.accuracy_error(row)), bool(trust.time_error(row)), not dates.seconds(row)


def _stated_us(row: Row) -> float:
    predicted_us = row.number("predicted_us") or 0
    return row.time_us or (predicted_us if predicted_us > 0 else math.inf)


def _tie_break(row: Row) -> tuple[Any, ...]:
    """Returns a sort key from a row's cells, without the user's notes, which a merge may move."""
    cells = sorted(cell for cell in _filled(row).items() if not is_note(cell[0]))
    return cells, repr(row.problem)


def _filled(row: Row) -> dict[str, str]:
    return {name: text for name, text in row.cells.items() if text}


def _with_notes(kept: list[Row], records: Sequence[Row]) -> list[Row]:
    """Returns the kept records with the cells that any record has in the user's own columns.

    A note such as `owner` is about the shape, so it goes to the first kept record, which is the
    table's row. A note such as `prod_us` is a time of one kernel, so it stays with that kernel.
    """
    columns = {name for record in records for name in record.cells if is_note(name)}
    noted = []
    for place, row in enumerate(kept):
        notes = {}
        for name in columns:
            if name.endswith("_us"):
                notes[name] = _joined(r[name] for r in records if r.candidate == row.candidate)
            else:
                notes[name] = _joined(r[name] for r in records) if place == 0 else ""
        is_unchanged = all(row[name] == text for name, text in notes.items())
        noted.append(row if is_unchanged else row.with_cells(notes))
    return noted


def _joined(notes: Iterable[str]) -> str:
    """Joins notes that disagree, so that `ana` and `bo` become `ana | bo`."""
    distinct = set(notes) - {""}
    if len(distinct) < 2:
        return "".join(distinct)
    parts = {part for note in distinct for part in note.split(NOTE_SEPARATOR)}
    return NOTE_SEPARATOR.join(sorted(parts))
