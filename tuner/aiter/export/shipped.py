"""An AITER table as text, so that rows which we do not replace stay exactly as they are."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tuner import csvfile
from tuner.aiter import formats
from tuner.aiter.formats import Format
from tuner.aiter.rows import GFX_BY_CU_NUM, backend_of
from tuner.errors import TuneError
from tuner.tables.row import TAG

Record = dict[str, str]


class Slot(NamedTuple):
    """AITER's key. A table that holds one twice does not load."""

    device: tuple[str, str]
    series: tuple[str, ...]
    size: str
    tag: str


@dataclass(frozen=True)
class Layout:
    """One family's table in one version of AITER."""

    format: Format
    columns: list[str]
    is_current: bool

    def slot(self, record: Mapping[str, str], ignoring: str = "") -> Slot:
        keyed = (n for n in self.format.shape_columns if n in self.columns and n != ignoring)
        series = tuple([record.get(n, "").lower() for n in keyed if n != self.format.axis])
        gfx = record["gfx"] if self.is_current else ""
        tag = record.get(TAG, "")
        return Slot((gfx, record["cu_num"]), series, record.get(self.format.axis, ""), tag)

    @property
    def unmatched_column(self) -> str:
        """A column of the key that the choice of kernel overlooks."""
        if self.format is formats.MOE:
            return "act_type" if self.is_current else ""
        return "q_dtype_w" if self.format is formats.ROWWISE else ""


@dataclass(frozen=True)
class Line:
    record: Record
    place: str


def read_lines(paths: Iterable[Path], layout: Layout) -> dict[Slot, Line]:
    """In the files' order. Of two rows for one key the faster stays, as in AITER's own merge."""
    lines: dict[Slot, Line] = {}
    for path in paths:
        sheet = csvfile.read_sheet(path, layout.columns, lambda found: "cu_num" in found, "cu_num")
        for number, record in sheet.records:
            line = Line(_completed(record, layout, f"{path}:{number}"), f"{path}:{number}")
            held = lines.setdefault(slot := layout.slot(line.record), line)
            if held is not line and _time_us(record) < _time_us(held.record):
                lines[slot] = line
    return lines


def _completed(record: Record, layout: Layout, place: str) -> Record:
    """Files of one family differ in their columns, and an empty cell would read as true."""
    if not record.get("cu_num", "").isdecimal():
        raise TuneError(f"{place}: cu_num is '{record.get('cu_num', '')}'; restore AITER's file")
    if not record.get("gfx"):
        record["gfx"] = GFX_BY_CU_NUM.get(int(record["cu_num"]), "unknown")
    if "libtype" in layout.columns and "libtype" not in record:
        record["libtype"] = backend_of(record.get("kernelName", ""))
    if layout.format is formats.MOE:
        return dict.fromkeys(("run_1stage", "xbf16", "flat"), "0") | record
    return record


def _time_us(record: Record) -> float:
    try:
        return time_us if (time_us := float(record.get("us", ""))) > 0 else math.inf
    except ValueError:
        return math.inf
