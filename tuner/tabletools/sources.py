"""Tables from anywhere: files or folders, ours or AITER's in any of its layouts."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tuner import csvfile
from tuner.aiter import formats
from tuner.aiter import rows as aiter_rows
from tuner.aiter.formats import Format
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.ops import OPS
from tuner.tables import store
from tuner.tables.reading import RowReader, bulk, read_rows
from tuner.tables.row import Row, table_columns
from tuner.tables.store import DeviceKey, Kind

SHAPE_LIST = "a list of shapes, without results"
OTHER_KIND = "another kind of file, with no tuned kernels"
_HEADER = "cu_num, the shape's columns and kernelName"
# A line that starts with `#` under one of these is a row that was commented out.
_FIRST_COLUMNS = ("gfx", "cu_num", "B", "M", "token")
# What AITER's tables have, and one of ours only together with `backend`.
_AITER_MARKS = {"kernelid", "solidx", "libtype", "kernelname1"}


@dataclass(frozen=True)
class Table:
    """One file's rows."""

    path: Path
    kind: Kind
    format: Format | None
    """None for one of ours."""
    rows: list[Row]
    faults: list[tuple[str, str]] = field(default_factory=list)
    """The place and the fault of each line that is no row."""
    short_lines: list[int] = field(default_factory=list)
    """Those with fewer cells than the header."""
    separator: str = ","


@dataclass(frozen=True)
class Sources:
    """The tables that some paths hold."""

    tables: list[Table]
    skipped: dict[Path, str]
    """CSV files that hold no results of a known family, and why each was passed over."""

    def skipped_lines(self) -> list[str]:
        lines = [f"{path}: {why}" for path, why in self.skipped.items() if why != SHAPE_LIST]
        lists = len(self.skipped) - len(lines)
        return lines + [f"{lists:,} untuned shape lists, which hold no results"] * bool(lists)

    def rows(self, kind: Kind | None = None) -> list[Row]:
        return [row for table in self.tables if kind in (None, table.kind) for row in table.rows]


@bulk()
def read_sources(
    paths: Iterable[Path], *, tolerant: bool = False, device: DeviceKey | None = None
) -> Sources:
    """Reads each file once.

    Args:
        paths: Files, and folders to search for them.
        tolerant: A bad line is one of its table's faults, instead of a `TuneError`.
        device: For the rows that leave out their `gfx` or `cu_num`.
    """
    tables, skipped = [], {}
    for path, is_named in _files(paths):
        if "untuned" not in path.name and (purpose := formats.other_table(path)):
            skipped[path] = f"AITER's table for {purpose}, which tune does not handle"
            continue
        try:
            tables.append(read_file(path, tolerant=tolerant, device=device))
        except csvfile.OtherFileError as error:
            is_list = "untuned" in path.name
            # Passing over a damaged table would lose its rows, and a check of it would pass.
            if not is_list and (is_named or store.is_table_path(path) or formats.format_for(path)):
                raise
            reason = str(error).removeprefix(f"{path}: ").partition(";")[0]
            reason = OTHER_KIND if isinstance(error, csvfile.NoHeaderError) else reason
            skipped[path] = SHAPE_LIST if is_list else reason
    return Sources(tables, skipped)


def read_file(
    path: Path,
    *,
    format: Format | None = None,
    tolerant: bool = False,
    device: DeviceKey | None = None,
) -> Table:
    """`format` is for a caller who knows that the file is AITER's, and its family."""
    faults: list[tuple[str, str]] = []
    document = csvfile.Document(path, read_text(path), _FIRST_COLUMNS, _is_header, _HEADER)
    sheet = document.sheet(faults if tolerant else None)
    if "cu_num" not in sheet.header and not device:
        raise TuneError(
            f"{path}: cu_num is missing; add the column, or name the GPU to `tune merge --target`"
        )
    names = set(map(csvfile.fold, sheet.columns))
    if format or ("backend" not in names and names & _AITER_MARKS) or not _op_of(names):
        sheet = sheet.respelled(formats.COLUMNS)
        format = format or _format_of(sheet)
        kind, read = Kind.MEASURED, aiter_rows.row_reader(sheet, format)
    else:
        op = _op_of(names)
        sheet = sheet.respelled(table_columns(op))
        kind, read = _kind_of(path), store.row_reader(sheet, op)
    rows = read_rows(
        sheet, _on_device(read, device) if device else read, faults if tolerant else None
    )
    if rows and all(row["predicted_us"] and not row["us"] for row in rows):
        kind = Kind.PREDICTED  # under whatever name it was copied
    width = len(sheet.columns)
    short_lines = [line for line, cells in sheet.lines if len(cells) < width]
    return Table(path, kind, format, rows, faults, short_lines, sheet.separator)


def _on_device(read: RowReader, device: DeviceKey) -> RowReader:
    gfx, cu_num = device[0], str(device[1])

    def read_on_device(cells: dict[str, str], place: str) -> Row:
        if cells.get("gfx", "") in ("", "0", gfx) and cells.get("cu_num", "") in ("", cu_num):
            cells |= {"gfx": gfx, "cu_num": cu_num}
        return read(cells, place)

    return read_on_device


def _files(paths: Iterable[Path]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named rather than found in a folder."""
    seen = set()
    for path in paths:
        files = [path]
        if path.is_dir():
            found = (file for file in path.rglob("*.[cC][sS][vV]") if not file.is_dir())
            files = sorted(file for file in found if not _is_hidden(file.relative_to(path)))
            if not files:
                raise TuneError(f"{path} holds no CSV file; name a folder that has tables")
        for file in files:
            if file.resolve() not in seen:
                seen.add(file.resolve())
                yield file, file is path


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "~$")) for part in path.parts)


def _is_header(columns: Collection[str]) -> bool:
    names = set(map(csvfile.fold, columns))
    # AITER's earliest tables have no cu_num. Its lists of kernels have no times.
    return bool(names & {"cunum", "us"} and names & {"kernelname", *_AITER_MARKS})


def _op_of(names: Collection[str]) -> str:
    """The op whose table has these folded columns, or the empty string."""
    matches = {}
    for op, kind in OPS.items():
        found = [column for column in kind.columns() if csvfile.fold(column.name) in names]
        if all(column in found for column in kind.columns() if column.required):
            matches[op] = len(found)
    return max(matches, key=matches.__getitem__, default="")


def _kind_of(path: Path) -> Kind:
    others = (Kind.PREDICTED, Kind.EXPORTABLE)
    return next((kind for kind in others if path.name.lower().endswith(kind.value)), Kind.MEASURED)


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
            f"{sheet.path}: cannot tell what its rows compute; add a dtype column, or put "
            f"AITER's name for the table in the file's name, such as {formats.BLOCKSCALE.file_name}"
        )
    return format
