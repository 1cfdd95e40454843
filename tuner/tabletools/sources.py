"""Reads tables from any files and folders, for `tune merge`, `tune check` and `tune diff`.

A file may be in `tune`'s format, or in any of AITER's formats (AITER has one `Format` for each kind
of GEMM or MoE table). The header and the file's name tell which. Other CSV files in a folder are
skipped, each with a reason. A consumer is a program that reads tables, and each has its own table.
A table's history is a file of the same name in `history/`, with its replaced and wrong kernels.
"""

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
from tuner.tables.reading import OnFault, RowReader, gc_paused, read_rows
from tuner.tables.row import DeviceKey, Row, table_columns
from tuner.tables.store import Tables, log_fault

_CSV_FILES = "*.[cC][sS][vV]"
SHAPE_LIST = "a list of shapes, without results"
OTHER_KIND = "another kind of file, with no tuned kernels"
# Describes a table's header, for the error about a file that has none.
_HEADER = "cu_num, the shape's columns and kernelName"
# If a table's first column is one of these, a line that starts with `#` is a commented-out row.
_FIRST_COLUMNS = ("gfx", "cu_num", "B", "M", "token")
# These columns mark a table as AITER's, unless it also has `tune`'s `backend` column. They are
# written as `csvfile.fold` normalises names, which turns `kernelId` into `kernelid`.
_AITER_MARKS = {"kernelid", "solidx", "libtype", "kernelname1"}


@dataclass(frozen=True)
class TableSource:
    """The rows of one file."""

    path: Path
    name: str
    """The table that the rows belong in: a consumer's name, or `PREDICTED`. The rows of a file in
    AITER's format belong in dispatch's table."""
    format: Format | None
    """AITER's kind of table, or None for a table in `tune`'s format."""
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
        shape_lists = len(self.skipped) - len(lines)
        if shape_lists == 1:
            lines.append("1 untuned shape list, which holds no results")
        elif shape_lists:
            lines.append(f"{shape_lists:,} untuned shape lists, which hold no results")
        return lines

    def rows(self, name: str | None = None) -> list[Row]:
        """Returns the rows of the tables with this name, or of all. Histories are left out."""
        rows = []
        for table in self.tables:
            if name in (None, table.name) and not table.is_history:
                rows += table.rows
        return rows

    def by_table(self, *, with_history: bool = False) -> dict[TableId, list[Row]]:
        """Groups the rows by the table that would hold them in a results folder."""
        rows_by_table: dict[TableId, list[Row]] = {}
        for table in self.tables:
            if table.is_history and not with_history:
                continue
            # One of AITER's files may have rows of several devices.
            groups = grouped(table.rows, lambda row: (row.gfx, row.cu_num, row.problem.op))
            for (gfx, cu_num, op), rows in groups.items():
                table_id = TableId((gfx, cu_num), op, table.name)
                rows_by_table.setdefault(table_id, []).extend(rows)
        return rows_by_table


def open_tables(named: Path | None, on_fault: OnFault = log_fault) -> Tables:
    """Opens what `--results` names: a results folder, or else any file or folder of tables."""
    # Unlike `Path.is_file`, `os.path.isfile` never raises.
    is_file = bool(named and os.path.isfile(named))  # noqa: PTH113
    results = paths.results_dir(named, must_exist=not is_file)
    is_empty = not is_file and not any(results.rglob(_CSV_FILES))
    if is_empty or layout.devices_in(results):  # a results folder has a subfolder for each device
        return Tables(results, on_fault)
    sources = read_sources([results], on_fault)
    return Tables(results, on_fault, sources.by_table(with_history=True))


@gc_paused()
def read_sources(
    inputs: Iterable[Path], on_fault: OnFault = log_fault, *, device: DeviceKey | None = None
) -> Sources:
    """Reads each file once. A table's history comes along even if only the table is named.

    Args:
        inputs: Files, and folders to search for them.
        on_fault: Is called with the error of each line that is not a row.
        device: The device to assume for rows that lack `gfx` or `cu_num`.

    Raises:
        TuneError: A file in `inputs`, or a file with a table's name, cannot be read at all.
    """
    tables, skipped = [], {}
    for path, given in _files(inputs):
        is_explicit = path is given  # the user named this file, and not just its folder
        is_shape_list = "untuned" in path.name
        unhandled_op = None if is_shape_list else formats.other_table(path)
        if unhandled_op:
            skipped[path] = f"AITER's table for {unhandled_op}, which tune does not handle"
            continue
        if not is_explicit and _is_stray(path, given):
            skipped[path] = "it lies in a results folder, and is not one of that folder's tables"
            continue
        try:
            tables.append(read_file(path, device=device))
        except csvfile.OtherFileError as error:
            if is_shape_list:
                skipped[path] = SHAPE_LIST
            elif is_explicit or _has_table_name(path):
                # Skipping a damaged table would lose its rows, and `tune check` would pass it.
                raise
            elif isinstance(error, csvfile.NoHeaderError):
                skipped[path] = OTHER_KIND
            else:
                skipped[path] = error.reason.text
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
    op = _op_of(names)
    has_aiter_columns = "backend" not in names and names & _AITER_MARKS
    if format or has_aiter_columns or not op:
        sheet = sheet.respelled(formats.COLUMNS)
        format = format or _format_of(sheet)
        name, read = DISPATCH, aiter_rows.row_reader(sheet, format)
    else:
        name = _table_name(path)
        sheet = sheet.respelled(table_columns(op))
        read = row_reader(sheet, op, name)
    if sheet.lines and "cu_num" not in sheet.header and not device:
        remedy = "add the column, or name the GPU to `tune merge --target`"
        raise TuneError("cu_num is missing", code="no device", place=str(path), remedy=remedy)
    rows = read_rows(sheet, _on_device(read, device) if device else read, faults.append)
    if rows and all(row["predicted_us"] and not row["us"] for row in rows):
        name = PREDICTED  # a copy of a file of predictions may have any name
    width = len(sheet.columns)
    short_lines = [line for line, cells in sheet.lines if len(cells) < width]
    return TableSource(path, name, format, rows, faults, short_lines, sheet.separator)


def _on_device(read: RowReader, device: DeviceKey) -> RowReader:
    """Wraps `read` to fill in a missing `gfx` or `cu_num`, unless a line names another device."""
    gfx, cu_num = device[0], str(device[1])

    def read_on_device(cells: dict[str, str], place: str) -> Row:
        gfx_agrees = cells.get("gfx", "") in ("", "0", gfx)  # AITER's merge fills gaps with 0
        cu_num_agrees = cells.get("cu_num", "") in ("", cu_num)
        if gfx_agrees and cu_num_agrees:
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
            csv_files = (file for file in path.rglob(_CSV_FILES) if not file.is_dir())
            files = sorted(file for file in csv_files if not _is_hidden(file.relative_to(path)))
            if not files:
                raise TuneError(f"{path} holds no CSV file; name a folder that has tables")
        for file in files:
            if file.resolve() not in seen:
                seen.add(file.resolve())
                yield file, path


def _is_stray(path: Path, given: Path) -> bool:
    """Returns whether a file lies in a results folder without being one of its tables.

    An example is `results/backup/gemm.csv`, which tuning and export never read. `given` is the
    input in which the file was found: a user who names `results/backup` does want that file.
    """
    if _has_table_name(path):
        return False
    if layout.device_of(path.parent):  # it lies in a device's folder under another name
        return True
    is_named_for_op = path.name.partition(".")[0] in OPS
    if not is_named_for_op or path.parent == given:
        return False
    is_beside_device_folders = bool(layout.devices_in(path.parent.parent))
    return is_beside_device_folders


def _is_hidden(path: Path) -> bool:
    """Returns whether the path has a hidden part, or is an Excel lock file such as `~$gemm.csv`."""
    return any(part.startswith((".", "~$")) for part in path.parts)


def _is_header(columns: Collection[str]) -> bool:
    names = set(map(csvfile.fold, columns))
    names_a_kernel = bool(names & {"kernelname", *_AITER_MARKS})
    # AITER's earliest tables have no `cu_num`, so `us` also marks a table. AITER's lists of kernels
    # have neither column.
    return names_a_kernel and ("cunum" in names or "us" in names)


def _op_of(names: Collection[str]) -> str:
    """Returns the op whose shape columns best match a header, or the empty string.

    Of the ops whose required columns are all present, the op with the most columns present wins.
    `names` are the header's columns, normalised by `csvfile.fold`.
    """
    match_counts = {}
    for op, problem_type in OPS.items():
        columns = problem_type.columns()
        present = [column for column in columns if csvfile.fold(column.name) in names]
        if all(column in present for column in columns if column.required):
            match_counts[op] = len(present)
    return max(match_counts, key=lambda op: match_counts[op], default="")


def _has_table_name(path: Path) -> bool:
    """Returns whether the path is that of a results folder's table, or of an AITER table."""
    table = layout.table_at(path)
    if table is not None and table.name in (*CONSUMERS, PREDICTED):
        return True
    return bool(formats.format_for(path))


def _table_name(path: Path) -> str:
    """Returns `aiter` for `gemm.aiter.csv`. A file with no such ending is dispatch's table."""
    ending = path.name.lower().removesuffix(".csv").rpartition(".")[2]
    has_ending = "." in path.stem  # `aiter.csv` has none
    return ending if has_ending and ending in (*CONSUMERS, PREDICTED) else DISPATCH


def _format_of(sheet: csvfile.Sheet) -> Format:
    """Tells AITER's format from the file's name and columns, or else from a kernel's name."""
    if format := formats.format_for(sheet.path, sheet.columns):
        return format
    for _, cells in sheet.lines:
        for cell in cells:
            may_be_kernel_name = "_" in cell
            format = aiter_rows.format_of_kernel(cell) if may_be_kernel_name else None
            if format:
                return format
    raise csvfile.OtherFileError(
        "cannot tell what its rows compute",
        place=str(sheet.path),
        remedy="add a dtype column, or put AITER's name for the table in the file's name, such "
        f"as {formats.BLOCKSCALE.file_name}",
    )
