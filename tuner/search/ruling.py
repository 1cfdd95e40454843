"""Decides how the winner of a shape's tuning changes a table, and makes the records for that.

A record is one kernel's result for a shape and a card (a GPU model). The row is the record that is
in use, and the table's history keeps the other records.

The search calls `rule` with the winner. The winner differs from the row's kernel only if it beat
that kernel in the same timing rounds on the same card, or if that kernel proved faulty.
A row that could not be timed stays.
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
class Held:
    """The existing rows and records of one shape in one table, from the view of one card."""

    own: Row | None = None
    """The card's own row."""
    borrowed: Sequence[Row] = ()
    """The rows that lookup falls back on, in its order: those of other cards with the same `gfx`
    and CU count (MI325X for MI300X), and a row that was imported from another product."""
    records: Sequence[Row] = ()
    """Every record of this card, in the table and in its history."""

    @classmethod
    def read(cls, tables: Tables, table: TableId, problem: Problem, device: Device) -> "Held":
        card = card_model(device.card)
        rows = tables.shape_rows(table, problem)
        history = tables.shape_rows(table, problem, history=True)
        series = Series.of(rows, history, card)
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

    def equals(self, other: "Held") -> bool:
        """Returns whether both hold the same rows and records, ignoring their line numbers."""
        rows = [*self.records, *self.borrowed]
        other_rows = [*other.records, *other.borrowed]
        return len(rows) == len(other_rows) and all(map(policy.is_same, rows, other_rows))


def rule(held: Held, winner: Row) -> tuple[Change, list[Row]]:
    """Returns how a winner changes the table, and the records to add for that change.

    The caller must have checked that the card's present row, if any, may be replaced.
    """
    old = held.own
    winner_records = [record for record in held.records if record.candidate == winner.candidate]
    if old is None:
        change = Change.ADDED
    elif old.candidate != winner.candidate:
        change = Change.REPLACED
    elif _differs_enough(winner, old) or len(winner_records) > 1:
        # If the kernel has several records, write a new one that supersedes them all.
        change = Change.REFRESHED
    else:
        return Change.KEPT, []
    # Each loser is recorded as replaced. Otherwise a merge with an older copy of the table would
    # bring a loser back if its old time looks faster.
    new_records = [winner]
    for record in held.records:
        if policy.can_stand(record) and record.candidate != winner.candidate:
            new_records.append(replaced(record, winner["date"], record["cause"]))
    return change, new_records


def replaced(row: Row, date: str, cause: str = "") -> Row:
    """Returns the record that takes a kernel out of the table as of this date."""
    return row.with_cells({"status": RowStatus.REPLACED.value, "date": date, "cause": cause})


def _differs_enough(new: Row, old: Row) -> bool:
    """Returns whether a new timing of the same kernel differs enough to rewrite the row."""
    if old.problem != new.problem or row_error(old):
        return True
    if old.status in (RowStatus.SLOW, RowStatus.REPLACED):
        return True
    if old.scope != new.scope or any(old[name] != new[name] for name in _CONDITIONS):
        return True
    if not math.isclose(old.time_us or 0, new.time_us or 0, rel_tol=TIME_DRIFT):
        return True
    return not math.isclose(old.gain or 0, new.gain or 0, rel_tol=GAIN_DRIFT)
