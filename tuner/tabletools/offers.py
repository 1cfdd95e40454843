"""The rows of a results folder that an export starts from."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tuner.devices import Device, describe
from tuner.errors import TuneError
from tuner.tables.row import Identity, Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools.sources import read_sources


@dataclass(frozen=True)
class Offers:
    rows: dict[Kind, list[Row]]
    unused_predictions: int

    def by_shape(self) -> list[list[Row]]:
        """For each shape its winner and its best kernel for AITER, else its prediction."""
        shapes: dict[Identity, list[Row]] = defaultdict(list)
        for row in self.rows[Kind.MEASURED] + self.rows[Kind.EXPORTABLE]:
            shapes[row.identity].append(row)
        for row in self.rows[Kind.PREDICTED]:
            shapes.setdefault(row.identity, [row])
        return [shapes[identity] for identity in sorted(shapes)]

    def only_device(self) -> Device:
        """For an export that serves one device. Raises `TuneError` if the rows have several."""
        keys = sorted({row.device_key for rows in self.rows.values() for row in rows})
        if not keys:
            raise TuneError("the tables hold only predictions; add --predicted to export those")
        if len(keys) > 1:
            names = " or ".join(f"{gfx}:{cu_num}" for gfx, cu_num in keys)
            raise TuneError(f"the tables are for several devices; give --target {names}")
        return describe(*keys[0])


def read_offers(results: Path, device: DeviceKey | None, *, predicted: bool) -> Offers:
    sources = read_sources([results])
    rows = {
        kind: [row for row in sources.rows(kind) if device in (None, row.device_key)]
        for kind in Kind
    }
    if not any(rows.values()):
        held = sorted({f"{row.gfx}:{row.cu_num}" for row in sources.rows()})
        if device and held:
            raise TuneError(
                f"{results} has no rows for {device[0]}:{device[1]}, only for {', '.join(held)}"
            )
        raise TuneError(f"{results} has no rows; tune first, or name the tables with --results")
    unused = 0 if predicted else len(rows[Kind.PREDICTED])
    return Offers(rows if predicted else rows | {Kind.PREDICTED: []}, unused)
