"""Reads and replaces single rows of one of our CSV files, without parsing the others."""

import bisect
import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner import csvfile, values
from tuner.devices import ARCHITECTURES, describe
from tuner.errors import TuneError
from tuner.files import read_text, write_atomically
from tuner.grouping import grouped
from tuner.ops import OPS
from tuner.ops.problem import Problem, cell
from tuner.tables import migration
from tuner.tables.layout import HISTORY_FOLDER
from tuner.tables.reading import (
    OnFault,
    RowReader,
    ShapeReader,
    bad_line,
    bulk,
    column_names,
    line_reader,
    read_device,
)
from tuner.tables.row import (
    DEVICE_COLUMNS,
    OPTIONAL_COLUMNS,
    RESULT_COLUMNS,
    DeviceKey,
    Identity,
    Row,
    RowStatus,
    series_of,
    table_columns,
)

Sizes = tuple[int, ...]

LINES_PER_WRITE = 10_000


class TableFile:
    """Holds one file of a table or of its history. A file that does not exist has no rows.

    Opening it only groups its lines by their sizes, and a line becomes a row when it is asked for.
    One shape therefore costs little beside a large table, and a save leaves every other line as it
    was written, comments included.

    Args:
        name: The table's name, which is needed to convert rows that earlier releases wrote.
        on_fault: Is called for each bad line. Reading skips such a line, and saving keeps it.

    Raises:
        TuneError: The file as a whole cannot be read.
    """

    def __init__(self, path: Path, op: str, name: str, on_fault: OnFault) -> None:
        self.path, self.op, self._name = path, op, name
        self._on_fault = on_fault
        self._kind = OPS[op]
        # The sizes that tell series apart, such as N and K.
        self._size_columns = [
            column.name
            for column in self._kind.columns()
            if column.required and column.parse is values.size and column.name != self._kind.axis
        ]
        self._hash: int | None = None
        self.reload()

    def reload(self) -> None:
        """Reads the file again, and drops the parsed rows if its text has changed."""
        columns = table_columns(self.op)
        text = read_text(self.path) if self.path.exists() else csvfile.render(columns, [])
        if hash(text) == self._hash:
            return
        needed = (*DEVICE_COLUMNS, "kernelName")
        self._document = document = csvfile.Document(
            self.path, text, (*columns, *OPTIONAL_COLUMNS), set(needed).issubset, ", ".join(needed)
        )
        sheet = csvfile.Sheet(self.path, document.header, [], document.separator)
        self._read_line = line_reader(sheet, row_reader(sheet, self.op, self._name))
        self._hash = hash(text)
        self._parsed: dict[int, Row | None] = {}
        self._groups: dict[Sizes, list[int]] | None = None
        self._series: dict[Sizes, dict[tuple[Any, ...], list[Row]]] = {}

    def rows(self) -> list[Row]:
        return self._parse(range(self._document.start, len(self._document.lines)))

    def series(self, problem: Problem) -> list[Row]:
        """Returns the rows that differ from the problem only along its axis, in file order."""
        sizes = self.sizes_of(problem)
        if sizes not in self._series:
            self._series[sizes] = grouped(self.rows_with(sizes), lambda row: series_of(row.problem))
        return self._series[sizes].get(series_of(problem), [])

    def shape(self, device: DeviceKey, problem: Problem) -> list[Row]:
        """Returns every row of this one shape, and parses no other line."""
        lines = self._grouped_lines().get(self.sizes_of(problem), [])
        if not lines:
            return []
        document, size = self._document, problem.size
        place = self._place(problem.axis)
        cells = ((i, document.split(document.lines[i])[place : place + 1]) for i in lines)
        rows = self._parse(i for i, cell in cells if _sizes(*cell) in ((size,), ()))
        return [
            row
            for row in rows
            if row.device_key == device and series_of(row.problem) == series_of(problem)
        ]

    def sizes(self) -> list[Sizes]:
        """Returns each distinct value of `sizes_of` among the rows."""
        return list(self._grouped_lines())

    def sizes_of(self, problem: Problem) -> Sizes:
        """Returns the problem's required sizes other than its axis, such as N and K."""
        return tuple([getattr(problem, name) for name in self._size_columns])

    def rows_with(self, sizes: Sizes) -> list[Row]:
        return self._parse(self._grouped_lines().get(sizes, []))

    def save(self, removed: Iterable[Row], added: Iterable[Row]) -> None:
        """Writes the file without the `removed` rows, and with the `added` ones in sorted order.

        A file that is left with only its header is deleted. The caller must hold the table's lock.
        """
        document = self._document
        keyed = sorted(((row.identity, row) for row in added), key=operator.itemgetter(0))
        gone = {int(row.place.rpartition(":")[2]) - 1 for row in removed}
        header = self._header_for([row for _, row in keyed], gone)
        lines, separator = document.lines, document.separator
        body = range(document.start, len(lines) - (not lines[-1]))
        inserted: dict[int, list[str]] = defaultdict(list)
        place = 0
        for (identity, _), cells in zip(keyed, _cells(self._kind, keyed, header), strict=True):
            place = bisect.bisect_left(body, identity, place, key=self._identity_from)
            inserted[body.start + place].append(csvfile.render_line(cells, separator))
        dropped, rearranged = gone | document.absorbed, self._rearranger(header)
        if not keyed and body.start == 1 and dropped.issuperset(body):
            self.path.unlink(missing_ok=True)
            return

        def pieces() -> Iterator[str]:
            yield "\n".join([*lines[: body.start - 1], csvfile.render_line(header, separator), ""])
            start = body.start
            for end in sorted({*inserted, *dropped, *body[::LINES_PER_WRITE], body.stop}):
                yield "\n".join([*map(rearranged, range(start, end)), *inserted.get(end, ()), ""])
                start = end + (end in dropped)

        write_atomically(self.path, pieces())

    def _grouped_lines(self) -> dict[Sizes, list[int]]:
        if self._groups is None:
            self._groups = self._group_lines()
        return self._groups

    @bulk()
    def _group_lines(self) -> dict[Sizes, list[int]]:
        document = self._document
        places = list(map(self._place, self._size_columns))
        # The first column is picked twice, so that `itemgetter` always returns a tuple.
        pick, splits = operator.itemgetter(*places, places[0]), max(places) + 1
        separator, as_written = document.separator, defaultdict(list)
        for index, line in enumerate(document.lines[document.start :], document.start):
            cells = document.split(line) if '"' in line else line.split(separator, splits)
            as_written[pick(cells) if len(cells) >= splits else ()].append(index)
        groups: dict[Sizes, list[int]] = defaultdict(list)
        for texts, indexes in as_written.items():
            groups[_sizes(*texts[:-1])] += indexes
        self._parse(groups.pop((), []))  # each is blank, a comment or a fault
        return dict(groups)

    def _place(self, column: str) -> int:
        """Returns a column's index. A missing column lies past every cell, so each line fails."""
        header = self._document.header
        return header.index(column) if column in header else csvfile.MAX_COLUMNS

    def _parse(self, indexes: Iterable[int]) -> list[Row]:
        rows = []
        for index in indexes:
            try:
                if row := self._row(index):
                    rows.append(row)
            except TuneError as error:
                self._parsed[index] = None
                self._on_fault(bad_line(error, f"{self.path}:{index + 1}"))
        return rows

    def _row(self, index: int) -> Row | None:
        if index not in self._parsed:
            cells = self._document.cells(index)
            self._parsed[index] = self._read_line(index + 1, cells) if cells else None
        return self._parsed[index]

    def _identity_from(self, first: int) -> Identity:
        """Returns the identity of the first row on or below a line."""
        for index in range(first, len(self._document.lines)):
            with contextlib.suppress(TuneError):
                if row := self._row(index):
                    return row.identity
        # No row follows, so return an identity that sorts after all others.
        return Identity("~", 0, "", (), 0, "", "")

    def _header_for(self, added: list[Row], gone: set[int]) -> list[str]:
        """Returns the header for a save.

        New columns are added in sorted order, or at the end if the user has reordered the columns.
        An extra column is removed with the last row that filled it, unless it is the user's own and
        they have reordered the columns.
        """
        document, usual = self._document, table_columns(self.op)
        held = column_names(document.header)
        named = set().union(*(row.cells for row in added)).difference(usual)
        new = {name for name in named if any(row.cells.get(name) for row in added)}
        is_sorted = document.header == [*usual, *sorted(set(held).difference(usual))]
        may_leave = set(held).difference(usual) if is_sorted else set(OPTIONAL_COLUMNS)
        vacated: set[str] = set()
        for index in gone:
            vacated.update(itertools.compress(held, document.split(document.lines[index])))
        vacated = (vacated & may_leave) - new
        if "" in document.header:  # an unnamed column is known by its position
            vacated.clear()
        staying = (i for i in range(document.start, len(document.lines)) if i not in gone)
        for index in itertools.takewhile(lambda _: vacated, staying):
            cells = document.split(document.lines[index])
            vacated.difference_update(itertools.compress(held, cells))
        if is_sorted:
            return [*usual, *sorted({*held, *new}.difference(usual, vacated))]
        absent = (name for name in (*usual, *sorted(new)) if name not in held)
        return [name for name in (*document.header, *absent) if name not in vacated]

    def _rearranger(self, header: list[str]) -> Callable[[int], str]:
        """Returns a function from a line's index to its text, rearranged to fit the header."""
        document, separator = self._document, self._document.separator
        if header == document.header:
            return document.lines.__getitem__
        held, wanted = column_names(document.header), column_names(header)
        # Only the last few columns differ, so the unchanged start of a line is treated as one cell.
        kept = max(1, len(list(itertools.takewhile(bool, map(operator.eq, held, wanted)))))
        tail = held[kept:]
        places = (1 + tail.index(name) if name in tail else -1 for name in wanted[kept:])
        pick, width = operator.itemgetter(0, *places, -1), len(held) - 1

        def rearranged(index: int) -> str:
            line = document.lines[index]
            if line.count(separator) == width and '"' not in line and "#" not in line:
                return separator.join(pick([*line.rsplit(separator, len(tail)), ""])[:-1])
            with contextlib.suppress(TuneError):  # a line that is cut or too long stays as it is
                cells = dict(zip(held, document.cells(index), strict=False))
                if _last_result_column(held) in cells:
                    return csvfile.render_line([cells.get(n, "") for n in wanted], separator)
            return line

        return rearranged


def row_reader(sheet: csvfile.Sheet, op: str, name: str) -> RowReader:
    """Returns the reader of the lines of one of our tables, whose name is `name`."""
    kind = OPS[op]
    shapes = ShapeReader(
        [column.name for column in kind.columns()], kind.axis, sheet.columns, kind.from_cells
    )

    is_history = sheet.path.parent.name == HISTORY_FOLDER
    has_status = is_history and "status" in sheet.columns
    parse_status = values.one_of(*filter(None, RowStatus))
    last = "status" if has_status else _last_result_column(sheet.columns)

    def read(cells: dict[str, str], place: str) -> Row:
        if last not in cells:
            # Its last cell may be cut too, as when 10.012 us has become 1.
            text, remedy = f"the line ends before `{last}`", "complete the line or delete it"
            raise TuneError(text, code="cut line", place=place, remedy=remedy)
        if has_status and cells["status"]:
            values.read(parse_status, cells["status"], f"{place}: status")
        gfx, cu_num = read_device(cells.pop("gfx", ""), cells.pop("cu_num", ""), place)
        if cells.get("split_k") != "1":
            splits = values.read(values.size, cells.get("split_k") or "1", f"{place}: split_k")
            cells["split_k"] = str(splits)
        if "backend" in cells:
            cells["backend"] = cells["backend"].lower()
        problem = shapes.take(cells, place)
        migration.upgrade_cells(cells, name)
        if gfx in ARCHITECTURES:
            problem = problem.as_run(describe(gfx, cu_num))
        return Row(gfx, cu_num, problem, cells, place)

    return read


def _last_result_column(columns: Sequence[str]) -> str:
    """Returns the last column that a complete line must have.

    Only the user's own columns and optional ones may follow it.
    """
    return next((name for name in reversed(columns) if name in RESULT_COLUMNS), "kernelName")


@functools.lru_cache(maxsize=2**16)
def _sizes(*texts: str) -> Sizes:
    """Parses cells as sizes. If any cell is not a size, the result is empty."""
    try:
        return tuple(map(values.size, texts))
    except ValueError:
        return ()


def _cells(
    kind: type[Problem], keyed: list[tuple[Identity, Row]], header: list[str]
) -> Iterator[list[str]]:
    """Yields each sorted row's cells in the header's order, formatting each series only once."""
    names, blanks = column_names(header), [""] * len(header)
    varying = [c.name for c in kind.columns() if c.name == kind.axis or not c.in_key]
    for _, members in itertools.groupby(keyed, key=lambda item: item[0][:4]):
        shape: dict[str, str] = {}
        for _, row in members:
            shape = shape or {"gfx": row.gfx, "cu_num": str(row.cu_num), **row.problem.cells()}
            for name in varying:
                shape[name] = cell(getattr(row.problem, name))
            yield list(map({**shape, **row.cells}.get, names, blanks))
