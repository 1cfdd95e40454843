"""Decides how the winner of a shape's tuning changes a table, and makes the records for that.

A record is one kernel's result for a shape and a card (a GPU model). The table has the record that
is in use, called the row, and its history has the others. Both are of the class `Row`.

The search calls `records_for_winner` after the run-off. The kernel of the present row took part in
that run-off, so if another kernel won, the present one was slower or faulty. This module therefore
does not compare the two again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.devices import Device
from tuner.ops.problem import Problem
from tuner.search.outcome import Change
from tuner.tables import policy
from tuner.tables.layout import TableId
from tuner.tables.row import Row, RowStatus, card_model
from tuner.tables.series import Series
from tuner.tables.store import Tables
from tuner.tables.trust import row_error

# Two runs differ by up to these shares through noise alone. A smaller change in a row's gain over
# its baseline, or in its own time, does not rewrite the row.
GAIN_DRIFT = 0.03
TIME_DRIFT = 0.1
# The columns that say how a row was measured. A change in any of them rewrites the row.
_CONDITIONS = ("build", "driver", "card", "libraries", "baseline", "baseline_version", "cut_short")


@dataclass(frozen=True)
class ExistingRows:
    """What one table already has for one shape, as seen by the card that is being tuned."""

    own: Row | None = None
    """The row that was measured on this card."""
    borrowed: Sequence[Row] = ()
    """The rows that lookup uses if there is no `own` row, in its order of preference.

    They were measured on another card with the same `gfx` and CU count (MI325X for MI300X), or
    were imported from another program's table, such as AITER's.
    """
    records: Sequence[Row] = ()
    """Every record of this card, in the table and in its history."""

    @classmethod
    def read(
        cls, tables: Tables, table: TableId, problem: Problem, device: Device
    ) -> "ExistingRows":
        """Reads a shape's rows and records. `own` and `borrowed` omit rows with a wrong result."""
        card = card_model(device.card)
        rows = tables.shape_rows(table, problem)
        history = tables.shape_rows(table, problem, history=True)
        series = Series.of(rows, history, card)  # its `rows` are in lookup's order of preference
        # A refutation is a record that the row's kernel gave a wrong result.
        usable = [row for row in series.rows if not series.refutation(row, problem.size)]
        return cls(
            own=next((row for row in usable if row.card == card), None),
            borrowed=[row for row in usable if row.card != card],
            records=[record for record in rows + history if record.card == card],
        )

    @property
    def refutations(self) -> list[Row]:
        """The records of the kernels that gave a wrong result."""
        return [record for record in self.records if record.status is RowStatus.WRONG]

    def equals(self, other: "ExistingRows") -> bool:
        """Returns whether both hold the same rows and records, ignoring their line numbers."""
        rows = [*self.records, *self.borrowed]
        other_rows = [*other.records, *other.borrowed]
        return len(rows) == len(other_rows) and all(map(policy.is_same, rows, other_rows))


def records_for_winner(existing_rows: ExistingRows, winner: Row) -> tuple[Change, list[Row]]:
    """Returns how a winner changes the table, and the records to add for that change.

    Afterwards the row names the winner's kernel. If it did so before, and the new timing tells
    nothing new, no record is added.

    Do not call this if the present row's kernel could not be timed, since that row must stay.
    """
    old = existing_rows.own
    winner_records = [
        record for record in existing_rows.records if record.candidate == winner.candidate
    ]
    if old is None:
        change = Change.ADDED
    elif old.candidate != winner.candidate:
        change = Change.REPLACED
    elif _differs_enough(winner, old) or len(winner_records) > 1:
        # A merge can leave several records of one kernel. The new one supersedes them all.
        change = Change.REFRESHED
    else:
        return Change.KEPT, []
    # Mark every other kernel that could still become the row as replaced. Without that mark, a
    # later merge with an old copy of the table would choose the kernel if its old time is lower.
    new_records = [winner]
    for record in existing_rows.records:
        if policy.may_be_row(record) and record.candidate != winner.candidate:
            new_records.append(replaced(record, winner["date"], record["cause"]))
    return change, new_records


def replaced(row: Row, date: str, cause: str = "") -> Row:
    """Returns the record that takes a kernel out of the table as of this date.

    `cause` says how the kernel failed, and is empty if the kernel was only slower.
    """
    return row.with_cells({"status": RowStatus.REPLACED.value, "date": date, "cause": cause})


def _differs_enough(new: Row, old: Row) -> bool:
    """Returns whether a new timing of the same kernel differs enough to rewrite the row."""
    if old.problem != new.problem:  # the two differ in a field that is not in the table's key
        return True
    # A good timing repairs a row that was implausible, inaccurate, or marked as slow or replaced.
    if row_error(old) or old.status in (RowStatus.SLOW, RowStatus.REPLACED):
        return True
    # A row's `scope` lists the searches that its kernel has won, such as `ck` and `triton`.
    if old.scope != new.scope or any(old[name] != new[name] for name in _CONDITIONS):
        return True
    if not math.isclose(old.time_us or 0, new.time_us or 0, rel_tol=TIME_DRIFT):
        return True
    return not math.isclose(old.gain or 0, new.gain or 0, rel_tol=GAIN_DRIFT)
