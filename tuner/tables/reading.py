"""Turns the lines of any table, ours or an imported one, into rows."""

import contextlib
import functools
import gc
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from tuner import values
from tuner.csvfile import Sheet, with_decimal_point
from tuner.errors import TuneError
from tuner.ops.problem import MISSING_VALUE, Problem
from tuner.tables.row import OPTIONAL_COLUMNS, Row, holds_fractions

RowReader = Callable[[dict[str, str], str], Row]
"""Makes a row from a line's cells and its `file:line`. The row may keep the dictionary itself."""
OnFault = Callable[[TuneError], None]
"""Receives the error for a line or a file that cannot be read, which the reader then skips."""

# pandas writes `34.0` in a column that has a gap, and an export must give `34` back.
_WHOLE_NUMBERS = ("kernelId", "solidx", "block_m", "run_1stage")
_devices: dict[tuple[str, str], tuple[str, int]] = {}
_size = functools.lru_cache(maxsize=2**16)(values.size)


@contextlib.contextmanager
def bulk() -> Iterator[None]:
    """Pauses the garbage collector, which takes a third of the time to read many rows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_rows(sheet: Sheet, read: RowReader, on_fault: OnFault | None = None) -> list[Row]:
    """Returns a row for each line. Without `on_fault`, a bad line raises `TuneError`."""
    rows, read_line = [], line_reader(sheet, read)
    for line, cells in sheet.lines:
        try:
            rows.append(read_line(line, cells))
        except TuneError as error:
            if on_fault is None:
                raise
            on_fault(bad_line(error, f"{sheet.path}:{line}"))
    return rows


def bad_line(error: TuneError, place: str) -> TuneError:
    """Returns the error with the line's place, and with a remedy that suits a table.

    The usual remedy for a missing value is a flag, which cannot apply to a table's line.
    """
    reason = error.at(place).reason
    remedy = "mend the line or delete it" if reason.code == MISSING_VALUE else reason.remedy
    return TuneError(reason.text, code=reason.code, place=place, remedy=remedy)


def line_reader(sheet: Sheet, read: RowReader) -> Callable[[int, list[str]], Row]:
    """Returns a function from a line's number and cells to its row."""
    header, path = column_names(sheet.respelled(OPTIONAL_COLUMNS).header), str(sheet.path)
    fractions = list(filter(holds_fractions, header))
    whole = [name for name in _WHOLE_NUMBERS if name in header]
    unnamed = [name for name, given in zip(header, sheet.header, strict=True) if not given]

    def read_line(line: int, texts: list[str]) -> Row:
        place, cells = f"{path}:{line}", dict(zip(header, texts, strict=False))
        for name in fractions:
            if "," in (text := cells.get(name, "")):
                cells[name] = with_decimal_point(text, sheet.separator, f"{place}: {name}")
        for name in whole:
            if cells.get(name, "").endswith((".0", ",0")):
                cells[name] = cells[name][:-2]
        for name in unnamed:
            is_pandas_index = name == header[0] and texts[0].isdecimal()
            if is_pandas_index or not cells.get(name):
                cells.pop(name, None)
        return read(cells, place)

    return read_line


def column_names(header: Sequence[str]) -> list[str]:
    """Returns the header with each unnamed column called `column N`, so that its cells survive."""
    return [name or f"column {place}" for place, name in enumerate(header, 1)]


def read_device(gfx: str, cu_num: str, place: str) -> tuple[str, int]:
    """Parses and caches a line's `gfx` and `cu_num`."""
    if (gfx, cu_num) not in _devices:
        if not re.fullmatch(r"[a-z]+\d\w{0,20}", gfx.lower(), re.ASCII):
            raise TuneError(
                f"{place}: gfx is '{gfx[:80]}'; name the GPU, such as gfx942, or delete the line"
            )
        _devices[gfx, cu_num] = gfx.lower(), values.read(values.size, cu_num, f"{place}: cu_num")
    return _devices[gfx, cu_num]


class ShapeReader:
    """Reads the problem in each line of a table, and parses each series only once.

    A series is a set of shapes that differ only along the axis, such as M.
    """

    def __init__(
        self,
        columns: Sequence[str],
        axis: str,
        present: Collection[str],
        parse: Callable[[Mapping[str, str], str], Problem],
    ) -> None:
        self._axis = axis
        self._others = [name for name in columns if name != axis and name in present]
        self._parse = parse
        self._series: dict[tuple[str, ...], tuple[type[Problem], dict[str, Any]]] = {}

    def take(self, cells: dict[str, str], place: str) -> Problem:
        """Returns the problem that a line describes, and removes its cells from `cells`."""
        size = cells.pop(self._axis, "")
        series = tuple([cells.pop(name, "") for name in self._others])
        if known := self._series.get(series):
            kind, fields = known
            try:
                fields[kind.axis] = _size(size)
                return kind(**fields)
            except (ValueError, TuneError):
                # `_parse` below raises the error with a full message
                pass
        shape = dict(zip(self._others, series, strict=True)) | {self._axis: size}
        problem = self._parse(shape, place)
        self._series[series] = type(problem), problem.fields()
        return problem
