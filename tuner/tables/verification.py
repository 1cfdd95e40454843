"""Stores the results of verifying an export, for later exports and nightly runs to act on.

To verify an export is to run each exported row through its consumer, such as AITER, and to check
the result and the time. The outcome goes into the row's `status` column.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.tables import dates, policy
from tuner.tables.layout import TableId
from tuner.tables.row import Row, RowStatus, as_cell, card_model
from tuner.tables.store import Tables


class Verification(NamedTuple):
    """What running one exported row through its consumer showed."""

    row: Row
    status: RowStatus
    """`VERIFIED`, `SLOW` or `WRONG`."""
    cause: str = ""
    """Why the row failed, for the table's `cause` column."""


def record_verification(
    tables: Tables, consumer: str, device: Device, verifications: Iterable[Verification]
) -> None:
    """Sets the status of each verified row in the consumer's table.

    An export may borrow a row, as when an MI325X falls back on an MI300X's row, or on a row of
    dispatch's table. A borrowed row is never changed. If it fails, a copy with the failed status is
    added to the consumer's table under the card (the GPU model) that ran it. If it passes, nothing
    is stored.
    """
    card = card_model(device.card)
    by_op = grouped(verifications, lambda verification: verification.row.problem.op)
    for op, op_verifications in by_op.items():
        table = TableId(device.key, op, consumer)
        with tables.locked([table]):
            records = []
            for row, status, cause in op_verifications:
                stored = tables.shape_rows(table, row.problem)
                outcome = {"status": status.value, "cause": as_cell(cause)}
                is_own_row = row.card == card and any(policy.is_same(row, old) for old in stored)
                if is_own_row:
                    records.append(row.with_cells(outcome))
                elif status is not RowStatus.VERIFIED:
                    stored += tables.shape_rows(table, row.problem, history=True)
                    # `scope` lists the searches that a row has won. The copy won none on this card.
                    origin = {"card": device.card, "date": dates.date_after(stored), "scope": ""}
                    records.append(row.with_cells(outcome | origin))
            if records:
                tables.add(table, records)
