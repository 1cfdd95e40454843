"""Defines the input and the result of a consumer's export.

A consumer is a program that reads tuned rows, such as AITER. `offers_of` collects the rows that
could be exported to it. The consumer takes some of them and *holds back* the others, each with a
reason. A *device* is an architecture with a CU count, and has one folder of tables. Two *cards*,
such as MI300X and MI325X, can share a device.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.devices import ARCHITECTURES, Device, describe
from tuner.errors import Reason, TuneError
from tuner.export.folder import Part
from tuner.grouping import grouped
from tuner.tables.layout import PREDICTED
from tuner.tables.reading import gc_paused
from tuner.tables.row import Row, card_model
from tuner.tables.store import Tables


@dataclass(frozen=True)
class Offers:
    """The rows of one consumer's tables that could be exported, for one card of each device."""

    devices: Sequence[Device]
    shapes: Sequence[Sequence[Row]]
    """For each shape, the rows that could be exported, with the preferred row first. A row whose
    kernel once gave a wrong result for the shape is left out."""
    refutations: Sequence[Row] = ()
    """The records of wrong results. No exported row may run such a kernel on such a shape."""

    def only_device(self) -> Device:
        """Returns the device, for an export that can serve only one."""
        if len(self.devices) > 1:
            names = " or ".join(f"{device.gfx}:{device.cu_num}" for device in self.devices)
            remedy = f"give --target {names}"
            raise TuneError("the tables are for several devices", code="devices", remedy=remedy)
        return self.devices[0]


class ExportOutcome(NamedTuple):
    """Says whether an export took one row, or why it held the row back."""

    row: Row
    held_back: Reason | None = None
    remark: str = ""
    """More about the row, such as the file and line of the row that it replaces."""


@dataclass(frozen=True)
class ConsumerExport:
    """One consumer's share of an export folder, and what became of each offered row."""

    part: Part
    """The files and environment variables that this consumer adds to the folder."""
    rows: Sequence[ExportOutcome] = field(default_factory=list)


def offers_of(
    tables: Tables, consumer: str, devices: Sequence[Device], *, predicted: bool = False
) -> Offers:
    """Returns a consumer's rows. With `predicted`, a shape without a row gets its prediction."""
    table_names = [consumer, PREDICTED] if predicted else [consumer]
    shapes: dict[object, list[Row]] = {}
    refutations: list[Row] = []
    for device, table_name in itertools.product(devices, table_names):
        # A series holds the rows of one layer at all its sizes.
        for series in tables.all_series(device, table_name):
            any_row = series.rows[0]
            # Wrong results are recorded in the consumer's table, and apply to predictions too.
            measured = tables.series(any_row.problem, device, consumer)
            if table_name == consumer:
                refutations += measured.refutations
            usable = (row for row in series.rows if not measured.refutation(row, row.problem.size))
            layer = device.key, any_row.identity.op, any_row.identity.series
            for size, rows in grouped(usable, lambda row: row.problem.size).items():
                shapes.setdefault((layer, size), rows)  # a prediction never replaces a measurement
    return Offers(devices, list(shapes.values()), refutations)


@gc_paused()
def devices_to_export(
    tables: Tables, target: Device | None, local_card: Callable[[], Device]
) -> list[Device]:
    """Returns one card for each device that has tables, or only the target.

    If a device's folder has rows of two cards, the card in this machine is chosen. `local_card`
    returns that card, and is called only in this case, because it is slow.

    Raises:
        TuneError: If the target has no table, or if neither of two cards is in this machine.
    """
    keys = [(gfx, cu_num) for gfx, cu_num in tables.devices if gfx in ARCHITECTURES]
    if not keys:
        remedy = "tune first, or name the tables with --results"
        raise TuneError(f"{tables.results} has no rows", code="no rows", remedy=remedy)
    if target and target.key not in keys:
        held = ", ".join(f"{gfx}:{cu_num}" for gfx, cu_num in keys)
        message = f"{tables.results} has no rows for {target.gfx}:{target.cu_num}, only for {held}"
        raise TuneError(message, code="no rows")
    if target:
        return [target]
    devices = []
    for key in keys:
        cards = tables.cards(key)
        if len(cards) > 1:
            local_model = card_model(local_card().card)
            cards = [local_model] if local_model in cards else cards
        if len(cards) > 1:
            raise TuneError(
                f"{tables.results} has rows of {' and '.join(cards)}",
                code="cards",
                remedy=f"name the card that will serve, as in --target {cards[0].lower()}",
            )
        devices.append(describe(*key, *cards))
    return devices
