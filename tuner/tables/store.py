"""Table files under a results folder. Reading never writes; writing is locked and atomic."""

import contextlib
import enum
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tuner import csvfile, values
from tuner.devices import ARCHITECTURES, describe
from tuner.files import unwritable, write_atomically
from tuner.ops import OPS
from tuner.ops.problem import Problem, cell
from tuner.tables.reading import RowReader, ShapeReader, read_device, read_rows
from tuner.tables.row import (
    DEVICE_COLUMNS,
    IMPORTED_COLUMNS,
    RESULT_COLUMNS,
    Identity,
    Row,
    is_note,
    table_columns,
)

DeviceKey = tuple[str, int]

_DEVICE_FOLDER = re.compile(r"(\w+)_cu(\d+)")


class Kind(enum.Enum):
    """The tables that one op has on one device, by their file endings."""

    MEASURED = ".csv"
    PREDICTED = ".predicted.csv"
    EXPORTABLE = ".aiter.csv"
    """The best measured kernels that AITER can run."""


def table_path(results: Path, device: DeviceKey, op: str, kind: Kind = Kind.MEASURED) -> Path:
    return results / f"{device[0]}_cu{device[1]}" / f"{op}{kind.value}"


def is_table_path(path: Path) -> bool:
    is_named = any(path.name == f"{op}{kind.value}" for op in OPS for kind in Kind)
    return is_named and bool(_DEVICE_FOLDER.fullmatch(path.parent.name))


def devices_in(results: Path) -> list[DeviceKey]:
    matches = (_DEVICE_FOLDER.fullmatch(folder.name) for folder in results.glob("*_cu*/"))
    return sorted((match[1], int(match[2])) for match in matches if match)


def state_dir(results: Path) -> Path:
    """Locks and the journal: beside the tables, and out of git's sight."""
    folder = results / ".tune"
    if not (folder / ".gitignore").exists():
        write_atomically(folder / ".gitignore", "*\n")
    return folder


def read_table(path: Path, op: str) -> list[Row]:
    """A table that does not exist yet has no rows."""
    if not path.exists():
        return []
    needed = {*DEVICE_COLUMNS, "kernelName"}
    sheet = csvfile.read_sheet(path, table_columns(op), needed.issubset, "gfx, cu_num, kernelName")
    return rows_of(sheet, op)


def rows_of(sheet: csvfile.Sheet, op: str) -> list[Row]:
    return read_rows(sheet, row_reader(sheet, op))


def row_reader(sheet: csvfile.Sheet, op: str) -> RowReader:
    kind = OPS[op]
    shapes = ShapeReader(
        [column.name for column in kind.columns()], kind.axis, sheet.columns, kind.from_cells
    )

    def read(cells: dict[str, str], place: str) -> Row:
        gfx, cu_num = read_device(cells.pop("gfx", ""), cells.pop("cu_num", ""), place)
        if cells.get("split_k") != "1":
            splits = values.read(values.size, cells.get("split_k") or "1", f"{place}: split_k")
            cells["split_k"] = str(splits)
        if "backend" in cells:
            cells["backend"] = cells["backend"].lower()
        problem = shapes.take(cells, place)
        if gfx in ARCHITECTURES:
            problem = problem.as_run(describe(gfx, cu_num))
        return Row(gfx, cu_num, problem, cells, place)

    return read


def render_table(op: str, rows: Iterable[Row]) -> str:
    """Sorted by series and then along the axis, so that a git diff reads well."""
    keyed = sorted(((row.identity, row) for row in rows), key=operator.itemgetter(0))
    extra = set().union(*(row.cells for _, row in keyed)) - set(RESULT_COLUMNS)
    used = (n for n in extra if is_note(n) or any(row.cells.get(n) for _, row in keyed))
    results = [*RESULT_COLUMNS, *sorted(used)]
    header = [*table_columns(op), *results[len(RESULT_COLUMNS) :]]
    return csvfile.render_lines(header, _lines(OPS[op], keyed, results))


def _lines(
    kind: type[Problem], keyed: list[tuple[Identity, Row]], results: list[str]
) -> Iterator[list[str]]:
    """Spells each series once."""
    varying = [
        (place, column.name)
        for place, column in enumerate(kind.columns(), len(DEVICE_COLUMNS))
        if column.name == kind.axis or not column.in_key
    ]
    blanks = [""] * len(results)
    series, head = None, [""]
    for identity, row in keyed:
        if identity[:4] != series:
            series, head = identity[:4], [row.gfx, str(row.cu_num), *row.problem.cells().values()]
        for place, name in varying:
            head[place] = cell(getattr(row.problem, name))
        yield [*head, *map(row.cells.get, results, blanks)]


@contextlib.contextmanager
def locked(results: Path, device: DeviceKey, op: str, kind: Kind) -> Iterator[Path]:
    """A table's path, while other writers wait. Take several in the order of their paths."""
    import filelock

    path = table_path(results, device, op, kind)
    try:
        with filelock.FileLock(state_dir(results) / f"{path.parent.name}.{path.name}.lock"):
            yield path
    except OSError as error:
        raise unwritable(results, error) from None


def update_table(
    results: Path, device: DeviceKey, op: str, kind: Kind, change: Callable[[list[Row]], list[Row]]
) -> None:
    """Rewrites one table from its current rows."""
    with locked(results, device, op, kind) as path:
        before = read_table(path, op)
        after = change(list(before))
        if after != before:
            write_atomically(path, render_table(op, after))


def put_row(results: Path, kind: Kind, row: Row, own_columns: Iterable[str] = ()) -> None:
    """Replaces the row of this shape. Cells outside our columns and `own_columns` carry over."""
    ours = {*RESULT_COLUMNS, *IMPORTED_COLUMNS, *own_columns}
    identity = row.identity

    def change(rows: list[Row]) -> list[Row]:
        kept: list[Row] = []
        notes: dict[str, str] = {}
        for old in rows:
            if old.identity == identity:
                notes |= {name: text for name, text in old.cells.items() if name not in ours}
            else:
                kept.append(old)
        return [*kept, replace(row, cells=notes | dict(row.cells))]

    update_table(results, row.device_key, row.problem.op, kind, change)
