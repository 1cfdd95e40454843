"""Reads tables from any files and folders, ours or AITER's in any of its layouts."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tuner import csvfile, paths
from tuner.aiter import formats
from tuner.aiter import rows as aiter_rows
from tuner.aiter.formats import Format
from tuner.all_consumers import CONSUMERS
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.grouping import grouped
from tuner.ops import OPS
from tuner.tables import layout
from tuner.tables.file import row_reader
from tuner.tables.layout import DISPATCH, PREDICTED, TableId
from tuner.tables.reading import OnFault, RowReader, bulk, read_rows
from tuner.tables.row import DeviceKey, Row, table_columns
from tuner.tables.store import Tables, log_fault

_CSV_FILES = "*.[cC][sS][vV]"
SHAPE_LIST = "a list of shapes, without results"
OTHER_KIND = "another kind of file, with no tuned kernels"
_HEADER = "cu_num, the shape's columns and kernelName"
# If a table's first column is one of these, a line that starts with `#` is a commented-out row.
_FIRST_COLUMNS = ("gfx", "cu_num", "B", "M", "token")
# These columns mark a table as AITER's, unless it also has our `backend` column.
_AITER_MARKS = {"kernelid", "solidx", "libtype", "kernelname1"}


@dataclass(frozen=True)
class TableSource:
    """The rows of one file."""

    path: Path
    name: str
    """The table that the rows belong in: a consumer's name, or `PREDICTED`."""
    format: Format | None
    """AITER's kind of table, or None for one of ours."""
    rows: list[Row]
    faults: list[TuneError] = field(default_factory=list)
    """An error for each line that is not a row."""
    short_lines: list[int] = field(default_factory=list)
    """The numbers of the lines with fewer cells than the header."""
    separator: str = ","

    @property
    def is_history(self) -> bool:
        return self.format is None and self.path.parent.name == layout.HISTORY_FOLDER


@dataclass(frozen=True)
class Sources:
    """The tables that some paths hold."""

    tables: list[TableSource]
    skipped: dict[Path, str]
    """The CSV files that hold no results of a known kind, each with the reason."""

    @property
    def faults(self) -> list[TuneError]:
        return [fault for table in self.tables for fault in table.faults]

    def skipped_lines(self) -> list[str]:
        """Returns a line for each skipped file, and one for all the shape lists."""
        lines = [f"{path}: {why}" for path, why in self.skipped.items() if why != SHAPE_LIST]
        if lists := len(self.skipped) - len(lines):
            lines.append(f"{lists:,} untuned shape lists, which hold no results")
        return lines

    def rows(self, name: str | None = None) -> list[Row]:
        """Returns the rows of the tables with this name, or of all. Histories are left out."""
        tables = (t for t in self.tables if name in (None, t.name) and not t.is_history)
        return [row for table in tables for row in table.rows]

    def by_table(self, *, with_history: bool = False) -> dict[TableId, list[Row]]:
        """Returns the rows by the table of a results folder that each belongs in."""
        found: dict[TableId, list[Row]] = {}
        for table in self.tables:
            if with_history or not table.is_history:
                homes = grouped(table.rows, lambda row: (row.gfx, row.cu_num, row.problem.op))
                for (gfx, cu_num, op), rows in homes.items():
                    found.setdefault(TableId((gfx, cu_num), op, table.name), []).extend(rows)
        return found


def open_tables(named: Path | None, on_fault: OnFault = log_fault) -> Tables:
    """Opens what `--results` names: a results folder, or else any file or folder of tables."""
    is_file = bool(named and os.path.isfile(named))  # noqa: PTH113 (never raises)
    results = paths.results_dir(named, must_exist=not is_file)
    is_empty = not is_file and not any(results.rglob(_CSV_FILES))
    if is_empty or layout.devices_in(results):
        return Tables(results, on_fault)
    sources = read_sources([results], on_fault)
    return Tables(results, on_fault, sources.by_table(with_history=True))


@bulk()
def read_sources(
    inputs: Iterable[Path], on_fault: OnFault = log_fault, *, device: DeviceKey | None = None
) -> Sources:
    """Reads each file once. A table's history comes along even if only the table is named.

    Args:
        inputs: Files, and folders to search for them.
        on_fault: Is called with the error of each line that is not a row.
        device: The device of the rows that leave out their `gfx` or `cu_num`.

    Raises:
        TuneError: A file that was named, or that is named like a table, cannot be read at all.
    """
    tables, skipped = [], {}
    for path, given in _files(inputs):
        is_named = path is given
        is_list = "untuned" in path.name
        if not is_list and (purpose := formats.other_table(path)):
            skipped[path] = f"AITER's table for {purpose}, which tune does not handle"
            continue
        is_table = _is_our_table(path) or formats.format_for(path)
        if not is_named and _is_stray(path, given):
            skipped[path] = "it lies in a results folder, and is not one of that folder's tables"
            continue
        try:
            tables.append(read_file(path, device=device))
        except csvfile.OtherFileError as error:
            # Passing over a damaged table would lose its rows, and a check of it would pass.
            if not is_list and (is_named or is_table):
                raise
            is_other = isinstance(error, csvfile.NoHeaderError)
            skipped[path] = SHAPE_LIST if is_list else OTHER_KIND if is_other else error.reason.text
    sources = Sources(tables, skipped)
    for fault in sources.faults:
        on_fault(fault)
    return sources


def read_file(
    path: Path, *, format: Format | None = None, device: DeviceKey | None = None
) -> TableSource:
    """Reads one file. Pass `format` if it is already known which of AITER's tables this is."""
    faults: list[TuneError] = []
    document = csvfile.Document(path, read_text(path), _FIRST_COLUMNS, _is_header, _HEADER)
    sheet = document.sheet(faults.append)
    names = set(map(csvfile.fold, sheet.columns))
    if format or ("backend" not in names and names & _AITER_MARKS) or not _op_of(names):
        sheet = sheet.respelled(formats.COLUMNS)
        format = format or _format_of(sheet)
        name, read = DISPATCH, aiter_rows.row_reader(sheet, format)
    else:
        op, name = _op_of(names), _table_name(path)
        sheet = sheet.respelled(table_columns(op))
        read = row_reader(sheet, op, name)
    if sheet.lines and "cu_num" not in sheet.header and not device:
        remedy = "add the column, or name the GPU to `tune merge --target`"
        raise TuneError("cu_num is missing", code="no device", place=str(path), remedy=remedy)
    rows = read_rows(sheet, _on_device(read, device) if device else read, faults.append)
    if rows and all(row["predicted_us"] and not row["us"] for row in rows):
        name = PREDICTED  # under whatever name the file was copied
    width = len(sheet.columns)
    short_lines = [line for line, cells in sheet.lines if len(cells) < width]
    return TableSource(path, name, format, rows, faults, short_lines, sheet.separator)


def _on_device(read: RowReader, device: DeviceKey) -> RowReader:
    gfx, cu_num = device[0], str(device[1])

    def read_on_device(cells: dict[str, str], place: str) -> Row:
        if cells.get("gfx", "") in ("", "0", gfx) and cells.get("cu_num", "") in ("", cu_num):
            cells |= {"gfx": gfx, "cu_num": cu_num}
        return read(cells, place)

    return read_on_device


def _files(inputs: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Yields each file with the input that led to it, which may be the file itself."""
    seen = set()
    for path in inputs:
        history = path.parent / layout.HISTORY_FOLDER / path.name
        files = [path, history] if os.path.isfile(history) else [path]  # noqa: PTH113
        if path.is_dir():
            found = (file for file in path.rglob(_CSV_FILES) if not file.is_dir())
            files = sorted(file for file in found if not _is_hidden(file.relative_to(path)))
            if not files:
                raise TuneError(f"{path} holds no CSV file; name a folder that has tables")
        for file in files:
            if file.resolve() not in seen:
                seen.add(file.resolve())
                yield file, path


def _is_stray(path: Path, given: Path) -> bool:
    """Returns whether a file lies in a results folder without being one of its tables.

    An example is a copy in `backup/`, which tuning and export never read.
    """
    if _is_our_table(path) or formats.format_for(path):
        return False
    if layout.device_of(path.parent):
        return True
    has_table_name = path.name.partition(".")[0] in OPS
    return has_table_name and path.parent != given and bool(layout.devices_in(path.parent.parent))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "~$")) for part in path.parts)


def _is_header(columns: Collection[str]) -> bool:
    names = set(map(csvfile.fold, columns))
    # AITER's earliest tables have no cu_num. Its lists of kernels have no times.
    return bool(names & {"cunum", "us"} and names & {"kernelname", *_AITER_MARKS})


def _op_of(names: Collection[str]) -> str:
    """Returns the op whose table has these folded columns, or the empty string."""
    matches = {}
    for op, kind in OPS.items():
        found = [column for column in kind.columns() if csvfile.fold(column.name) in names]
        if all(column in found for column in kind.columns() if column.required):
            matches[op] = len(found)
    return max(matches, key=matches.__getitem__, default="")


def _is_our_table(path: Path) -> bool:
    table = layout.table_at(path)
    return table is not None and table.name in (*CONSUMERS, PREDICTED)


def _table_name(path: Path) -> str:
    """Returns `aiter` for `gemm.aiter.csv`. A file with no such ending is dispatch's table."""
    ending = path.name.lower().removesuffix(".csv").rpartition(".")[2]
    return ending if "." in path.stem and ending in (*CONSUMERS, PREDICTED) else DISPATCH


def _format_of(sheet: csvfile.Sheet) -> Format:
    by_kernel = (
        aiter_rows.format_of_kernel(cell)
        for _, cells in sheet.lines
        for cell in cells
        if "_" in cell
    )
    by_name = formats.format_for(sheet.path, sheet.columns)
    format = next(filter(None, itertools.chain([by_name], by_kernel)), None)
    if format is None:
        raise csvfile.OtherFileError(
            "cannot tell what its rows compute",
            place=str(sheet.path),
            remedy="add a dtype column, or put AITER's name for the table in the file's name, such "
            f"as {formats.BLOCKSCALE.file_name}",
        )
    return format
