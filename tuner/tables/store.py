"""Table files under a results folder. Reading never writes; writing is locked and atomic."""

import contextlib
import enum
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tuner import csvfile, values
from tuner.devices import ARCHITECTURES, describe, folder_name
from tuner.files import unwritable, write_atomically
from tuner.ops import OPS
from tuner.ops.problem import Problem, cell
from tuner.tables.reading import RowReader, ShapeReader, read_device, read_rows
from tuner.tables.row import (
    DEVICE_COLUMNS,
    OPTIONAL_COLUMNS,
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
    return results / folder_name(*device) / f"{op}{kind.value}"


def is_table_path(path: Path) -> bool:
    is_named = any(path.name == f"{op}{kind.value}" for op in OPS for kind in Kind)
    return is_named and bool(_DEVICE_FOLDER.fullmatch(path.parent.name))


def devices_in(results: Path) -> list[DeviceKey]:
    matches = (
        _DEVICE_FOLDER.fullmatch(folder.name) for folder in results.glob("*_cu*") if folder.is_dir()
    )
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


def put_rows(results: Path, kind: Kind, *rows: Row) -> None:
    """Replaces these shapes' rows. The cells in the user's own columns carry over."""
    by_table: dict[tuple[DeviceKey, str], dict[Identity, Row]] = defaultdict(dict)
    for row in rows:
        by_table[row.device_key, row.problem.op][row.identity] = row
    for (device, op), new in by_table.items():
        with locked(results, device, op, kind) as path:
            write_atomically(path, render_table(op, _replaced(read_table(path, op), new)))


def _replaced(rows: list[Row], new: dict[Identity, Row]) -> Iterator[Row]:
    ours = {*RESULT_COLUMNS, *OPTIONAL_COLUMNS}
    notes: dict[Identity, dict[str, str]] = defaultdict(dict)
    for old in rows:
        if (identity := old.identity) in new:
            notes[identity] |= {name: text for name, text in old.cells.items() if name not in ours}
        else:
            yield old
    for identity, row in new.items():
        yield replace(row, cells=notes[identity] | dict(row.cells))


def remove_drafts(results: Path) -> None:
    """A living writer holds the table's lock, so a draft that is there under the lock is dead."""
    for table in ((d, op, kind) for d in devices_in(results) for op in OPS for kind in Kind):
        path = table_path(results, *table)
        if drafts := list(path.parent.glob(f".{path.name}.{'[0-9a-f]' * 32}.tmp")):
            with locked(results, *table):
                for draft in drafts:
                    draft.unlink(missing_ok=True)
