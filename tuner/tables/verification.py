"""Stores the results of verifying an export, for later exports and nightly runs to act on."""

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


def record_verification(
    tables: Tables, consumer: str, device: Device, verifications: Iterable[Verification]
) -> None:
    """Sets the status of each verified row in the consumer's table.

    An export may also use another card's row, or dispatch's. If such a row fails, this card gets
    a record of its own that says so, and the row itself stays as it is.
    """
    model = card_model(device.card)
    for op, of_op in grouped(verifications, lambda each: each.row.problem.op).items():
        table = TableId(device.key, op, consumer)
        with tables.locked([table]):
            records = []
            for row, status, cause in of_op:
                held = tables.shape_rows(table, row.problem)
                cells = {"status": status.value, "cause": as_cell(cause)}
                if row.card == model and any(policy.is_same(row, other) for other in held):
                    records.append(row.with_cells(cells))
                elif status is not RowStatus.VERIFIED:
                    held += tables.shape_rows(table, row.problem, history=True)
                    origin = {"card": device.card, "date": dates.date_after(held), "scope": ""}
                    records.append(row.with_cells(cells | origin))
            if records:
                tables.add(table, records)
