"""Turns CSV lines into `Row`s. These steps are shared by `tune`'s tables and AITER's.

Each format supplies a `RowReader`, which interprets the columns. This module first undoes what a
spreadsheet or pandas may have done to the cells, such as a decimal comma or an index column.
A `Sheet` is a file's header and lines, already split into cells.
"""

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
"""Makes a row from a line's cells and its `file:line`. The dictionary is then its own."""
OnFault = Callable[[TuneError], None]
"""Receives the error for a line or a file that cannot be read, which the reader then skips."""

# pandas saves `34` as `34.0` if the column has an empty cell, and an export must write `34` again.
_INTEGER_COLUMNS = ("kernelId", "solidx", "block_m", "run_1stage")
_device_cache: dict[tuple[str, str], tuple[str, int]] = {}
_parse_size = functools.lru_cache(maxsize=2**16)(values.size)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would take a third of the time of reading many rows."""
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
    """Returns a function that makes a row from a line's number and cells, by way of `read`."""
    header = column_names(sheet.respelled(OPTIONAL_COLUMNS).header)
    path = str(sheet.path)
    fraction_columns = list(filter(holds_fractions, header))
    integer_columns = [name for name in _INTEGER_COLUMNS if name in header]
    unnamed_columns = [name for name, given in zip(header, sheet.header, strict=True) if not given]

    def read_line(line: int, texts: list[str]) -> Row:
        place = f"{path}:{line}"
        cells = dict(zip(header, texts, strict=False))
        for name in fraction_columns:
            if "," in cells.get(name, ""):
                cells[name] = with_decimal_point(cells[name], sheet.separator, f"{place}: {name}")
        for name in integer_columns:
            if cells.get(name, "").endswith((".0", ",0")):
                cells[name] = cells[name][:-2]
        # pandas saves its row index as an unnamed first column. Drop that cell and any empty one.
        for name in unnamed_columns:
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
    if (gfx, cu_num) not in _device_cache:
        if not re.fullmatch(r"[a-z]+\d\w{0,20}", gfx.lower(), re.ASCII):  # such as gfx942 or sm90
            raise TuneError(
                f"{place}: gfx is '{gfx[:80]}'; name the GPU, such as gfx942, or delete the line"
            )
        _device_cache[gfx, cu_num] = (
            gfx.lower(),
            values.read(values.size, cu_num, f"{place}: cu_num"),
        )
    return _device_cache[gfx, cu_num]


class ShapeReader:
    """Reads the problem in each line of a table, and parses each series only once.

    The axis is the size that varies between calls, such as M, and a series is a set of shapes that
    differ only in that size. After a series' first line, only the axis of each line is parsed.

    Args:
        columns: The columns that can describe a problem.
        axis: The column of the axis.
        present: The columns that the file has.
        parse: Makes a problem from its cells and the line's `file:line`.
    """

    def __init__(
        self,
        columns: Sequence[str],
        axis: str,
        present: Collection[str],
        parse: Callable[[Mapping[str, str], str], Problem],
    ) -> None:
        self._axis = axis
        self._series_columns = [name for name in columns if name != axis and name in present]
        self._parse = parse
        # Maps a series' cells to the class and the constructor arguments of its problems.
        self._series: dict[tuple[str, ...], tuple[type[Problem], dict[str, Any]]] = {}

    def take(self, cells: dict[str, str], place: str) -> Problem:
        """Returns the problem that a line describes, and removes its cells from `cells`."""
        size = cells.pop(self._axis, "")
        series = tuple([cells.pop(name, "") for name in self._series_columns])
        if cached := self._series.get(series):
            problem_type, fields = cached
            try:
                fields[problem_type.axis] = _parse_size(size)
                return problem_type(**fields)
            except (ValueError, TuneError):
                # `_parse` below raises the error with a full message
                pass
        shape = dict(zip(self._series_columns, series, strict=True)) | {self._axis: size}
        problem = self._parse(shape, place)
        self._series[series] = type(problem), problem.fields()
        return problem
