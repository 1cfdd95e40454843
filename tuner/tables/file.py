"""Reads and replaces single rows of a table's CSV file, without parsing the file's other lines.

`store.Tables` keeps one `TableFile` for each table, and one for the table's history, which has the
results that were not chosen as rows.

A lookup wants a series: the rows that differ only along the op's axis, such as M for a GEMM. To
find a series quickly, the lines are indexed by their other sizes, such as N and K. A file is sorted
by `Row.identity`, which is the device, then the series, and then the size along the axis.
"""

import bisect
import contextlib
import functools
import itertools
import operator
import re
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
    column_names,
    gc_paused,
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
    holds_fractions,
    series_of,
    table_columns,
)

Sizes = tuple[int, ...]
"""A problem's required sizes other than the axis, such as `(N, K)`."""
_NO_SIZES: Sizes = ()
"""The `Sizes` of a line whose size cells cannot be read: a blank, a comment or a bad line."""

LINES_PER_WRITE = 10_000
"""A save joins this many old lines at a time, so that it never copies the whole file in memory."""
_DECIMAL_COMMA_CELL = re.compile(r";\d+,\d+(;|$)")  # such as `;10,012;`
_AFTER_EVERY_ROW = Identity("~", 0, "", (), 0, "", "")  # `~` sorts after any `gfx`


class TableFile:
    """Holds one file of a table or of its history. A file that does not exist has no rows.

    A line is parsed into a `Row` only when a caller asks for that row. Reading one shape from a
    large table is therefore cheap, and a save leaves every other line as it was written, comments
    included.

    Args:
        name: The table's name, which is needed to convert rows that earlier releases wrote.
        on_fault: Is called for each bad line. Reading skips such a line, and saving keeps it.

    Raises:
        TuneError: The file as a whole cannot be read.
    """

    def __init__(self, path: Path, op: str, name: str, on_fault: OnFault) -> None:
        self.path, self.op, self._name = path, op, name
        self._on_fault = on_fault
        self._problem_type = problem_type = OPS[op]
        # These are the columns of `Sizes`. A column is a size if its parser is `values.size`.
        self._size_columns = [
            column.name
            for column in problem_type.columns()
            if column.required and column.parse is values.size and column.name != problem_type.axis
        ]
        self._text_hash: int | None = None
        self.reload()

    def reload(self) -> None:
        """Reads the file again, and drops the parsed rows if its text has changed."""
        columns = table_columns(self.op)
        text = read_text(self.path) if self.path.exists() else csvfile.render(columns, [])
        if hash(text) == self._text_hash:
            return
        required = (*DEVICE_COLUMNS, "kernelName")
        # A `Document` holds the file's `lines` as text. Those from the index `start` on are below
        # the header.
        self._document = document = csvfile.Document(
            self.path,
            text,
            known=(*columns, *OPTIONAL_COLUMNS),
            is_header=set(required).issubset,
            wanted=", ".join(required),
        )
        header_only = csvfile.Sheet(self.path, document.header, [], document.separator)
        self._read_line = line_reader(header_only, row_reader(header_only, self.op, self._name))
        self._text_hash = hash(text)
        # These three caches are filled on demand.
        self._row_by_line: dict[int, Row | None] = {}
        self._lines_by_sizes: dict[Sizes, list[int]] | None = None
        self._series_by_sizes: dict[Sizes, dict[tuple[Any, ...], list[Row]]] = {}

    def rows(self) -> list[Row]:
        return self._parse(range(self._document.start, len(self._document.lines)))

    def series(self, problem: Problem) -> list[Row]:
        """Returns the rows that differ from the problem only along its axis, in file order."""
        sizes = self.sizes_of(problem)
        if sizes not in self._series_by_sizes:
            rows = self.rows_with(sizes)  # these may still differ in their types and layouts
            self._series_by_sizes[sizes] = grouped(rows, lambda row: series_of(row.problem))
        return self._series_by_sizes[sizes].get(series_of(problem), [])

    def shape(self, device: DeviceKey, problem: Problem) -> list[Row]:
        """Returns every row of one shape. Lines that have other sizes are not parsed."""
        indexes = self._size_index().get(self.sizes_of(problem), [])
        if not indexes:
            return []
        document = self._document
        axis_position = self._column_position(problem.axis)
        # A line whose axis cannot be read is parsed too, so that its fault is reported.
        wanted_sizes = ((problem.size,), _NO_SIZES)
        matching = []
        for index in indexes:
            cells = document.split(document.lines[index])
            axis_cell = cells[axis_position : axis_position + 1]  # empty if the line is too short
            if _parse_sizes(*axis_cell) in wanted_sizes:
                matching.append(index)
        return [
            row
            for row in self._parse(matching)
            if row.device_key == device and series_of(row.problem) == series_of(problem)
        ]

    def sizes(self) -> list[Sizes]:
        """Returns the distinct `Sizes` of the file's rows, such as each pair of N and K."""
        return list(self._size_index())

    def sizes_of(self, problem: Problem) -> Sizes:
        """Returns the problem's required sizes other than its axis, such as N and K."""
        return tuple([getattr(problem, name) for name in self._size_columns])

    def rows_with(self, sizes: Sizes) -> list[Row]:
        return self._parse(self._size_index().get(sizes, []))

    def save(self, removed: Iterable[Row], added: Iterable[Row]) -> None:
        """Writes the file without the `removed` rows, and with the `added` rows in sorted order.

        A file that is left with only its header is deleted. The caller must hold the table's lock.
        """
        document = self._document
        lines, separator = document.lines, document.separator
        keyed_rows = sorted(((row.identity, row) for row in added), key=operator.itemgetter(0))
        removed_indexes = set(map(_line_index, removed))
        header = self._header_for([row for _, row in keyed_rows], removed_indexes)

        # `body` has the indexes of the lines below the header. A final newline leaves an empty last
        # entry in `lines`, which is not a line.
        line_count = len(lines) if lines[-1] else len(lines) - 1
        body = range(document.start, line_count)
        new_cells = _cells_to_write(self._problem_type, keyed_rows, header)
        # If the file has decimal commas, write them too. The spreadsheet that saved the file would
        # read our `10.012` as ten thousand.
        if separator == ";" and any(map(_DECIMAL_COMMA_CELL.search, lines)):
            new_cells = (_with_decimal_commas(header, cells) for cells in new_cells)

        identities = [identity for identity, _ in keyed_rows]
        inserted_before = self._insertions(identities, new_cells, body)

        # If a quoted cell spans several lines, `document` has moved the whole row into the last of
        # them. The emptied lines are `absorbed`, and must not be written as blank lines.
        dropped = removed_indexes | document.absorbed
        has_text_above_header = body.start != 1
        if not keyed_rows and not has_text_above_header and dropped.issuperset(body):
            self.path.unlink(missing_ok=True)
            return
        line_under_new_header = self._rearranger(header)

        def pieces() -> Iterator[str]:
            """Yields the new text of the file."""
            above_header = lines[: body.start - 1]
            yield "\n".join([*above_header, csvfile.render_line(header, separator), ""])
            # Each piece is a run of old lines, followed by the new lines that belong after the run.
            # A run ends at an insertion, at a dropped line, every `LINES_PER_WRITE` lines, and at
            # the end of the file.
            run_ends = {*inserted_before, *dropped, *body[::LINES_PER_WRITE], body.stop}
            start = body.start
            for end in sorted(run_ends):
                old_lines = map(line_under_new_header, range(start, end))
                yield "\n".join([*old_lines, *inserted_before.get(end, ()), ""])
                start = end + 1 if end in dropped else end

        write_atomically(self.path, pieces())

    def _insertions(
        self, identities: list[Identity], new_cells: Iterable[list[str]], body: range
    ) -> dict[int, list[str]]:
        """Maps the index of an old line to the new lines that belong just above it.

        `identities` and `new_cells` have an entry for each new row, in sorted order. Each place is
        found by a binary search, which parses only the lines that it visits.
        """
        separator = self._document.separator
        inserted_before: dict[int, list[str]] = defaultdict(list)
        offset = 0  # each search starts where the last one ended
        for identity, cells in zip(identities, new_cells, strict=True):
            offset = bisect.bisect_left(body, identity, offset, key=self._identity_from)
            inserted_before[body.start + offset].append(csvfile.render_line(cells, separator))
        return inserted_before

    def _size_index(self) -> dict[Sizes, list[int]]:
        if self._lines_by_sizes is None:
            self._lines_by_sizes = self._build_size_index()
        return self._lines_by_sizes

    @gc_paused()  # pauses the garbage collector
    def _build_size_index(self) -> dict[Sizes, list[int]]:
        """Returns the indexes of the lines for each `Sizes`, by reading only the size cells."""
        document, separator = self._document, self._document.separator
        positions = list(map(self._column_position, self._size_columns))
        cells_needed = max(positions) + 1
        # With a single position, `itemgetter` would not return a tuple. So the first size cell is
        # picked again at the end, and is cut off below.
        pick_size_cells = operator.itemgetter(*positions, positions[0])
        # Lines are first grouped by the cells' text, so that each distinct text is parsed once.
        by_text = defaultdict(list)
        for index, line in enumerate(document.lines[document.start :], document.start):
            cells = document.split(line) if '"' in line else line.split(separator, cells_needed)
            size_cells = pick_size_cells(cells) if len(cells) >= cells_needed else ()
            by_text[size_cells].append(index)
        by_sizes: dict[Sizes, list[int]] = defaultdict(list)
        for size_cells, indexes in by_text.items():
            without_repeat = size_cells[:-1]
            by_sizes[_parse_sizes(*without_repeat)] += indexes
        self._parse(by_sizes.pop(_NO_SIZES, []))  # only to report the bad lines
        return dict(by_sizes)

    def _column_position(self, column: str) -> int:
        """Returns a column's index in the header.

        A missing column gets an index past every cell, so that each line is reported as bad.
        """
        header = self._document.header
        return header.index(column) if column in header else csvfile.MAX_COLUMNS

    def _parse(self, indexes: Iterable[int]) -> list[Row]:
        """Returns the rows on the lines with these indexes, and reports each bad line once."""
        rows = []
        for index in indexes:
            try:
                if row := self._row(index):
                    rows.append(row)
            except TuneError as error:
                self._row_by_line[index] = None
                self._on_fault(bad_line(error, f"{self.path}:{index + 1}"))
        return rows

    def _row(self, index: int) -> Row | None:
        """Parses and caches one line. A blank line or a comment gives None."""
        if index not in self._row_by_line:
            cells = self._document.cells(index)
            self._row_by_line[index] = self._read_line(index + 1, cells) if cells else None
        return self._row_by_line[index]

    def _identity_from(self, first: int) -> Identity:
        """Returns the identity of the first readable row on the line `first` or below it."""
        for index in range(first, len(self._document.lines)):
            with contextlib.suppress(TuneError):
                if row := self._row(index):
                    return row.identity
        return _AFTER_EVERY_ROW

    def _header_for(self, added: list[Row], removed_indexes: set[int]) -> list[str]:
        """Returns the header that the file needs once rows are added and lines are removed.

        A header normally has the op's standard columns, and then the extra columns sorted by name.
        An extra column is dropped together with the last row that has a value in it.

        If the user has reordered the columns, that order is kept. New columns then go at the end,
        and only `OPTIONAL_COLUMNS` are ever dropped.
        """
        header, standard = self._document.header, table_columns(self.op)
        present = column_names(header)
        present_extras = set(present).difference(standard)
        added_extras = set().union(*(row.cells for row in added)).difference(standard)
        needed_extras = {name for name in added_extras if any(row.cells.get(name) for row in added)}
        has_normal_order = header == [*standard, *sorted(present_extras)]

        droppable = present_extras if has_normal_order else set(OPTIONAL_COLUMNS)
        emptied = self._emptied_columns(droppable - needed_extras, removed_indexes)
        if has_normal_order:
            return [*standard, *sorted((present_extras | needed_extras) - emptied)]
        missing = [name for name in (*standard, *sorted(needed_extras)) if name not in present]
        return [name for name in (*header, *missing) if name not in emptied]

    def _emptied_columns(self, droppable: set[str], removed_indexes: set[int]) -> set[str]:
        """Returns the `droppable` columns in which only the removed lines have values."""
        document = self._document
        # An unnamed column is known only by its position, which dropping a column could change.
        if "" in document.header:
            return set()

        def filled_columns(index: int) -> Iterator[str]:
            """Yields the columns in which this line's cell is not empty."""
            return itertools.compress(document.header, document.split(document.lines[index]))

        # Start with the columns that the removed lines fill, and strike out those still in use.
        emptied: set[str] = set()
        for index in removed_indexes:
            emptied.update(filled_columns(index))
        emptied &= droppable
        for index in range(document.start, len(document.lines)):
            if not emptied:
                break
            if index not in removed_indexes:
                emptied.difference_update(filled_columns(index))
        return emptied

    def _rearranger(self, header: list[str]) -> Callable[[int], str]:
        """Returns a function from a line's index to its text under the new `header`."""
        document, separator = self._document, self._document.separator
        if header == document.header:
            return document.lines.__getitem__
        old_columns, new_columns = column_names(document.header), column_names(header)
        separators_per_line = len(old_columns) - 1

        # Usually only the last few columns differ, so only a line's tail is split into cells.
        # Suppose that the header `a,b,c,e` becomes `a,b,c,d,e`. The line `1,2,3,5` gives the parts
        # ["1,2,3", "5", ""]: the unsplit head, the cells of the tail, and an empty cell for any new
        # column. The new line joins parts 0, 2 and 1, which gives `1,2,3,,5`.
        head_length = max(1, _common_prefix_length(old_columns, new_columns))
        old_tail, new_tail = old_columns[head_length:], new_columns[head_length:]
        head_part, empty_part = 0, len(old_tail) + 1
        tail_parts = [
            1 + old_tail.index(name) if name in old_tail else empty_part for name in new_tail
        ]
        # With a single index, `itemgetter` would not return a tuple. So one more part is picked at
        # the end, and is cut off again below.
        pick_parts = operator.itemgetter(head_part, *tail_parts, empty_part)

        def rearranged(index: int) -> str:
            line = document.lines[index]
            # A plain line has all its cells, and neither quotes nor a comment.
            if line.count(separator) == separators_per_line and '"' not in line and "#" not in line:
                parts = [*line.rsplit(separator, len(old_tail)), ""]
                return separator.join(pick_parts(parts)[:-1])
            # Any other line is parsed in full. A comment, or a line that is cut short or too long,
            # stays as it is.
            with contextlib.suppress(TuneError):
                cells = dict(zip(old_columns, document.cells(index), strict=False))
                if _last_result_column(old_columns) in cells:
                    new_cells = [cells.get(name, "") for name in new_columns]
                    return csvfile.render_line(new_cells, separator)
            return line

        return rearranged


def row_reader(sheet: csvfile.Sheet, op: str, name: str) -> RowReader:
    """Returns the function that makes a `Row` from a line of a table in `tune`'s own format.

    The function takes the line's cells by column, and its `place`, such as `gemm.csv:12`. `name` is
    the table's name, such as `dispatch` or `aiter`.
    """
    problem_type = OPS[op]
    problem_columns = [column.name for column in problem_type.columns()]
    shapes = ShapeReader(problem_columns, problem_type.axis, sheet.columns, problem_type.from_cells)

    is_history = sheet.path.parent.name == HISTORY_FOLDER
    has_status = is_history and "status" in sheet.columns
    parse_status = values.one_of(*(status for status in RowStatus if status.value))
    last_required = "status" if has_status else _last_result_column(sheet.columns)

    def read(cells: dict[str, str], place: str) -> Row:
        if last_required not in cells:
            # A short line is refused because its last cell may be cut too: 10.012 us may read as 1.
            text = f"the line ends before `{last_required}`"
            remedy = "complete the line or delete it"
            raise TuneError(text, code="cut line", place=place, remedy=remedy)
        if has_status and cells["status"]:
            values.read(parse_status, cells["status"], f"{place}: status")
        gfx, cu_num = read_device(cells.pop("gfx", ""), cells.pop("cu_num", ""), place)
        if cells.get("split_k") != "1":
            splits = values.read(values.size, cells.get("split_k") or "1", f"{place}: split_k")
            cells["split_k"] = str(splits)
        if "backend" in cells:
            cells["backend"] = cells["backend"].lower()
        problem = shapes.take(cells, place)  # removes the problem's cells from `cells`
        migration.upgrade_cells(cells, name)  # converts the cells of earlier releases
        if gfx in ARCHITECTURES:
            problem = problem.with_device_defaults(
                describe(gfx, cu_num)
            )  # fills in this device's defaults
        return Row(gfx, cu_num, problem, cells, place)

    return read


def _last_result_column(columns: Sequence[str]) -> str:
    """Returns the last column that a complete line must have.

    Only optional columns, and columns that the user added, may come after that column.
    """
    for name in reversed(columns):
        if name in RESULT_COLUMNS:
            return name
    return "kernelName"


def _with_decimal_commas(header: Sequence[str], cells: Sequence[str]) -> list[str]:
    return [
        text.replace(".", ",") if holds_fractions(name) else text
        for name, text in zip(header, cells, strict=True)
    ]


def _line_index(row: Row) -> int:
    """Returns 11 for a row whose `place` is `gemm.csv:12`."""
    _, _, line_number = row.place.rpartition(":")
    return int(line_number) - 1


def _common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length


@functools.lru_cache(maxsize=2**16)
def _parse_sizes(*texts: str) -> Sizes:
    """Parses cells as sizes. If any cell is not a size, the result is `_NO_SIZES`."""
    try:
        return tuple(map(values.size, texts))
    except ValueError:
        return _NO_SIZES


def _cells_to_write(
    problem_type: type[Problem], keyed_rows: list[tuple[Identity, Row]], header: list[str]
) -> Iterator[list[str]]:
    """Yields the cells of each of the sorted rows, in the order of `header`.

    For speed, the cells that a whole series shares are formatted only for its first row. Each later
    row formats only the `varying_columns`: the axis, and the columns that are not in a row's key.
    """
    names, blanks = column_names(header), [""] * len(header)
    varying_columns = [
        column.name
        for column in problem_type.columns()
        if column.name == problem_type.axis or not column.in_key
    ]
    series_key = operator.attrgetter("gfx", "cu_num", "op", "series")
    previous_series = None
    shape_cells: dict[str, str] = {}
    for identity, row in keyed_rows:
        if series_key(identity) != previous_series:
            previous_series = series_key(identity)
            shape_cells = {"gfx": row.gfx, "cu_num": str(row.cu_num), **row.problem.cells()}
        for name in varying_columns:
            shape_cells[name] = cell(getattr(row.problem, name))
        cells = {**shape_cells, **row.cells}
        yield list(map(cells.get, names, blanks))  # a missing cell is written empty
