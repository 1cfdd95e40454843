"""Gathers the rows that an export starts from, and defines what it reports about each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.devices import ARCHITECTURES, Device, describe
from tuner.errors import Reason, TuneError
from tuner.export.folder import Part
from tuner.grouping import grouped
from tuner.tables.layout import PREDICTED
from tuner.tables.reading import bulk
from tuner.tables.row import Row, card_model
from tuner.tables.store import Tables


@dataclass(frozen=True)
class Offers:
    """The rows that a results folder offers one consumer, for one card of each device."""

    devices: Sequence[Device]
    shapes: Sequence[Sequence[Row]]
    """For each shape, the rows that could serve it, with the preferred row first. A row whose
    kernel is refuted for the shape is not among them."""
    refutations: Sequence[Row] = ()
    """The records of wrong results. No exported row may run such a kernel on such a shape."""

    def only_device(self) -> Device:
        """Returns the device, for an export that can serve only one."""
        if len(self.devices) > 1:
            names = " or ".join(f"{device.gfx}:{device.cu_num}" for device in self.devices)
            remedy = f"give --target {names}"
            raise TuneError("the tables are for several devices", code="devices", remedy=remedy)
        return self.devices[0]


class Exported(NamedTuple):
    """Says whether an export took one row, or why it held the row back."""

    row: Row
    held_back: Reason | None = None
    remark: str = ""
    """More about the row, such as the place of the row that it replaces."""


@dataclass(frozen=True)
class ConsumerExport:
    """One consumer's share of an export folder, and what became of each offered row."""

    part: Part
    rows: Sequence[Exported] = field(default_factory=list)


def offers_of(
    tables: Tables, consumer: str, devices: Sequence[Device], *, predicted: bool = False
) -> Offers:
    """Returns a consumer's rows. With `predicted`, a prediction stands in where there is none."""
    shapes: dict[object, list[Row]] = {}
    refutations: list[Row] = []
    for device in devices:
        for name in (consumer, PREDICTED) if predicted else (consumer,):
            for series in tables.all_series(device, name):
                own = tables.series(series.rows[0].problem, device, consumer)
                refutations += own.refutations if name == consumer else ()
                sound = (row for row in series.rows if not own.refutation(row, row.problem.size))
                # `identity[2:4]` is the op and the series.
                key = device.key, series.rows[0].identity[2:4]
                for size, rows in grouped(sound, lambda row: row.problem.size).items():
                    shapes.setdefault((key, size), rows)
    return Offers(devices, list(shapes.values()), refutations)


@bulk()
def devices_to_export(
    tables: Tables, target: Device | None, card_at_hand: Callable[[], Device]
) -> list[Device]:
    """Returns one card for each device that has tables, or only the target.

    If two cards share a device's folder, this machine's card is chosen when it is one of them.

    Raises:
        TuneError: There is no such table, or nothing says which of two cards is meant.
    """
    keys = [key for key in tables.devices if key[0] in ARCHITECTURES]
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
        if len(cards) > 1 and (here := card_model(card_at_hand().card)) in cards:
            cards = [here]
        if len(cards) > 1:
            raise TuneError(
                f"{tables.results} has rows of {' and '.join(cards)}",
                code="cards",
                remedy=f"name the card that will serve, as in --target {cards[0].lower()}",
            )
        devices.append(describe(*key, *cards))
    return devices
