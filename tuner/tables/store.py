"""Table files under a results folder. Reading never writes; writing is locked and atomic."""

import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from tuner import csvfile, values
from tuner.devices import ARCHITECTURES, describe
from tuner.errors import TuneError
from tuner.files import unwritable, write_atomically
from tuner.ops import OPS
from tuner.tables.row import DEVICE_COLUMNS, RESULT_COLUMNS, Row, table_columns

DeviceKey = tuple[str, int]


class Kind(enum.Enum):
    """The tables that one op has on one device, by their file endings."""

    MEASURED = ".csv"
    PREDICTED = ".predicted.csv"
    EXPORTABLE = ".aiter.csv"
    """The best measured kernels that AITER can run."""


def table_path(results: Path, device: DeviceKey, op: str, kind: Kind = Kind.MEASURED) -> Path:
    return results / f"{device[0]}_cu{device[1]}" / f"{op}{kind.value}"


def devices_in(results: Path) -> list[DeviceKey]:
    matches = (re.fullmatch(r"(\w+)_cu(\d+)", folder.name) for folder in results.glob("*_cu*/"))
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
    kind = OPS[op]
    rows = []
    for line, cells in sheet.records:
        place = f"{sheet.path}:{line}"
        shape = {column.name: cells.pop(column.name, "") for column in kind.columns()}
        gfx = cells.pop("gfx", "").lower()
        if not re.fullmatch(r"[a-z]+\d\w*", gfx, re.ASCII):
            raise TuneError(f"{place}: gfx is '{gfx}'; name the GPU, such as gfx942")
        cu_num = values.read(values.size, cells.pop("cu_num", ""), f"{place}: cu_num")
        splits = values.read(values.size, cells.get("split_k") or "1", f"{place}: split_k")
        cells["split_k"] = str(splits)
        problem = kind.from_cells(shape, place)
        if gfx in ARCHITECTURES:
            problem = problem.as_run(describe(gfx, cu_num))
        rows.append(Row(gfx, cu_num, problem, cells, place))
    return rows


def render_table(op: str, rows: Iterable[Row]) -> str:
    """Sorted by series and then along the axis, so that a git diff reads well."""
    kind = OPS[op]
    order = [*(name for name in kind.key_columns() if name != kind.axis), kind.axis]
    rows = sorted(rows, key=lambda row: (row.device_key, [getattr(row.problem, n) for n in order]))
    extra = {name for row in rows for name in row.cells} - set(RESULT_COLUMNS)
    return csvfile.render(table_columns(op) + sorted(extra), (row.record() for row in rows))


def update_table(
    results: Path, device: DeviceKey, op: str, kind: Kind, change: Callable[[list[Row]], list[Row]]
) -> None:
    """Rewrites one table from its current rows, while other writers wait."""
    import filelock

    path = table_path(results, device, op, kind)
    try:
        with filelock.FileLock(state_dir(results) / f"{path.parent.name}.{path.name}.lock"):
            before = read_table(path, op)
            after = change(list(before))
            if after != before:
                write_atomically(path, render_table(op, after))
    except OSError as error:
        raise unwritable(results, error) from None


def put_row(results: Path, kind: Kind, row: Row, own_columns: Iterable[str] = ()) -> None:
    """Replaces the row of this shape. Cells outside our columns and `own_columns` carry over."""
    ours = {*RESULT_COLUMNS, *own_columns}

    def change(rows: list[Row]) -> list[Row]:
        kept: list[Row] = []
        notes: dict[str, str] = {}
        for old in rows:
            if (old.device_key, old.problem.key) == (row.device_key, row.problem.key):
                notes |= {name: text for name, text in old.cells.items() if name not in ours}
            else:
                kept.append(old)
        return [*kept, replace(row, cells=notes | dict(row.cells))]

    update_table(results, row.device_key, row.problem.op, kind, change)
